"""Who watches one request, and which rows of a step belong to which of its questions."""

import functools
import sys
import time
from collections import defaultdict
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from s1.v1 import decision_pb2 as pb
from s1_engine.core.messages import Request
from s1_engine.observing.batches import DecisionBatch, Readout, RecordBatch, RequestBatch, Span
from s1_engine.observing.subscribers import Subscriber
from s1_engine.scheduler.segments import Job, Piece, Segment

if TYPE_CHECKING:
    from s1_engine.observing.lenses import Lenses

_BYTES_PER_STRING = 256  # Python's objects around one string take about this much in a queue.


class Stamp(NamedTuple):
    step: int
    unix_micros: int

    @classmethod
    def now(cls, step: int) -> "Stamp":
        return cls(step, time.time_ns() // 1000)


def map_regions(state: Segment) -> list[tuple[range, tuple[int, ...]]]:
    """Lists the tokens that each attention map of a state covers, and the map's shape."""
    by_image = [(range(at, at + image.num_tokens), image.grid[::-1]) for at, image in state.images]
    return list(by_image) or [(range(len(state.tokens)), (len(state.tokens),))]


class RequestSubscribers:
    def __init__(
        self,
        request: Request,
        job: Job,
        subscribers: list[Subscriber],
        readout: Readout,
        fingerprint: str,
    ) -> None:
        self.request, self.subscribers, self.readout = request, subscribers, readout
        self._common = pb.Record(request_id=request.id, tags=request.tags, fingerprint=fingerprint)
        self.needs_ring = any(each.selection.needs_ring for each in subscribers)
        self.needs_taps = any(each.selection.needs_taps for each in subscribers)
        self.has_capture = any(each.is_lossless for each in subscribers)
        self._by_question = job.by_question  # The job refers to this object, so it is not kept.
        # A worker finds these for a text whose attention maps are wanted, while the model runs.
        self.characters: Future[dict[str, np.ndarray]] | None = None
        self.lenses: Lenses | None = None  # The first step that needs it makes it.

    def wanting(self, kind: pb.RecordKind) -> list[Subscriber]:
        return [each for each in self.subscribers if kind in each.selection.layers_by_kind]

    def blank_record(self, kind: pb.RecordKind, stamp: Stamp) -> pb.Record:
        record = pb.Record(kind=kind, step=stamp.step, unix_micros=stamp.unix_micros)
        record.MergeFrom(self._common)
        return record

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
                owners = self._owners[segment]
                spans += (Span(id, tokens, [places], prompt_index=n) for id, n in owners)
                step_rows += range(piece.first_row + index, piece.first_row + index + count)
        return spans, step_rows

    def map_spans(self, pieces: list[Piece]) -> list[Span]:
        """Returns the attention maps of each question segment that ends, one after another."""
        spans: list[Span] = []
        numbers: list[int | None] = [image.number for image in self.request.images]
        place = 0
        for segment in (piece.segment for piece in pieces if piece.ends_question):
            before = segment.state.prompt_tokens - len(segment.state.tokens)
            for image, (region, shape) in zip(
                numbers or [None], map_regions(segment.state), strict=True
            ):
                tokens = range(before + region.start, before + region.stop)
                places = [slice(place, place := place + len(region))]
                owners = self._owners[segment]
                spans += (Span(id, tokens, places, shape, None, n, image) for id, n in owners)
        return spans

    def announce(self, sent: Request, response: pb.PredictResponse | None, step: int) -> None:
        """Posts a request's last records. Callers may reuse an id, so their stamp pairs them."""
        stamp = Stamp.now(step)
        if self.wanting(kind := pb.RECORD_KIND_REQUEST):
            contents = sent.text, sent.app, sent.task_family, *(each.data for each in sent.images)
            nbytes = self._id_bytes + self._question_bytes + sum(map(sys.getsizeof, contents))
            self._post(RequestBatch(self.blank_record(kind, stamp), nbytes, sent, is_ready=True))
        if response and self.wanting(kind := pb.RECORD_KIND_DECISION):
            record, data = self.blank_record(kind, stamp), response.SerializeToString()
            self._post(DecisionBatch(record, self._id_bytes, data, is_ready=True))

    def _post(self, batch: RecordBatch) -> None:
        for subscriber in self.wanting(batch.record.kind):
            if subscriber.admits(batch):
                subscriber.add(batch)

    @functools.cached_property
    def _id_bytes(self) -> int:
        ids = [self.request.id, *self.request.tags, *self.request.tags.values()]
        for question in self.request.questions:
            ids += question.id, *(option.id for option in question.options)
        return len("".join(ids).encode()) + _BYTES_PER_STRING * len(ids)

    @functools.cached_property
    def _question_bytes(self) -> int:
        return sum(len("".join(question.texts())) for question in self.request.questions)

    @functools.cached_property
    def _owners(self) -> dict[Segment, list[tuple[str, int]]]:
        """Maps each segment to the ids of the questions that hold it, and its prompt in each."""
        by_segment = defaultdict(list)
        for question, own in zip(self.request.questions, self._by_question, strict=True):
            for prompt, segment in [(0, own[0].state), *enumerate(own)]:
                by_segment[segment].append((question.id, prompt))
        return by_segment
