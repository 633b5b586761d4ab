"""Who watches one request, and which rows of a step belong to which of its questions."""

import functools
import math
import time
from collections import defaultdict
from concurrent.futures import Future
from typing import TYPE_CHECKING

import numpy as np

from s1.v1 import decision_pb2 as pb
from s1_engine.core.messages import Request
from s1_engine.observing.batches import Readout, RecordBatch, Span
from s1_engine.observing.subscribers import Subscriber
from s1_engine.scheduler.segments import Job, Piece, Segment

if TYPE_CHECKING:
    from s1_engine.observing.lenses import Lenses

_BYTES_PER_STRING = 256  # Python's objects around one string take about this much in a queue.


def map_region(state: Segment) -> tuple[range, tuple[int, ...]]:
    """Returns the tokens of a state that an attention map covers, and the map's shape."""
    start, image = state.images[0] if state.images else (0, None)
    shape = image.grid[::-1] if image else (len(state.tokens),)
    return range(start, start + math.prod(shape)), shape


class RequestSubscribers:
    def __init__(
        self, request: Request, job: Job, subscribers: list[Subscriber], readout: Readout
    ) -> None:
        self.request, self.subscribers, self.readout = request, subscribers, readout
        self._by_question = job.by_question  # The job refers to this object, so it is not kept.
        # A worker finds these for a text whose attention maps are wanted, while the model runs.
        self.characters: Future[dict[str, np.ndarray]] | None = None
        self.lenses: Lenses | None = None  # The first step that needs it makes it.

    def wanting(self, kind: pb.RecordKind) -> list[Subscriber]:
        return [each for each in self.subscribers if kind in each.selection.layers_by_kind]

    def blank_record(self, step: int) -> pb.Record:
        return pb.Record(step=step, unix_micros=time.time_ns() // 1000, request_id=self.request.id)

    def kept_bytes(self, kind: pb.RecordKind) -> int:
        """Estimates what a queued batch keeps of the request. A lens keeps whole questions."""
        return self._id_bytes + (self._question_bytes if kind == pb.RECORD_KIND_LOGIT_LENS else 0)

    def spans(self, pieces: list[Piece], rows: pb.Rows) -> tuple[list[Span], list[int]]:
        """Returns each question's share of these rows, and the row of the step at each place."""
        spans: list[Span] = []
        step_rows: list[int] = []
        for piece in pieces:
            segment = piece.segment
            if rows == pb.ROWS_ANSWER:
                extents = [(index, 1) for index in piece.reads]
            else:
                extents = [(0, piece.length)] if rows == pb.ROWS_ALL or segment.is_question else []
            for index, count in extents:
                first = segment.prompt_tokens - len(segment.tokens) + piece.start + index
                tokens = range(first, first + count)
                places = slice(len(step_rows), len(step_rows) + count)
                spans += (Span(id, tokens, [places]) for id in self._ids[segment])
                step_rows += range(piece.first_row + index, piece.first_row + index + count)
        return spans, step_rows

    def map_spans(self, pieces: list[Piece]) -> list[Span]:
        """Returns the attention map of each question segment that ends, one after another."""
        spans: list[Span] = []
        place = 0
        for segment in (piece.segment for piece in pieces if piece.ends_question):
            region, shape = map_region(segment.state)
            first = segment.state.prompt_tokens - len(segment.state.tokens) + region.start
            tokens, places = range(first, first + len(region)), slice(place, place + len(region))
            spans += (Span(id, tokens, [places], shape) for id in self._ids[segment])
            place += len(region)
        return spans

    def announce(self, decision: pb.Decision, step: int) -> None:
        if subscribers := self.wanting(pb.RECORD_KIND_DECISION):
            record = pb.Record(kind=pb.RECORD_KIND_DECISION, decision=decision)
            record.MergeFrom(self.blank_record(step))
            batch = RecordBatch(record, self._id_bytes, is_ready=True)
            for subscriber in subscribers:
                if subscriber.admits(batch):
                    subscriber.add(batch)

    @functools.cached_property
    def _id_bytes(self) -> int:
        ids = [self.request.id]
        for question in self.request.questions:
            ids += question.id, *(option.id for option in question.options)
        return len("".join(ids).encode()) + _BYTES_PER_STRING * len(ids)

    @functools.cached_property
    def _question_bytes(self) -> int:
        return sum(len("".join(question.texts())) for question in self.request.questions)

    @functools.cached_property
    def _ids(self) -> dict[Segment, list[str]]:
        """Maps each segment to the ids of the questions whose prompts hold it."""
        by_segment = defaultdict(list)
        for question, own in zip(self.request.questions, self._by_question, strict=True):
            for segment in {own[0].state, *own}:
                by_segment[segment].append(question.id)
        return by_segment
