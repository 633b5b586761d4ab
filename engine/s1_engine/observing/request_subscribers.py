"""Who watches one request, and which rows of a step are whose. No torch."""

import functools
import math
import time
from collections import defaultdict
from concurrent.futures import Future

import numpy as np

from s1_engine.core.messages import Prediction, RecordKind, Request, Rows
from s1_engine.observing.batches import QuestionIds, RecordBatch, Span
from s1_engine.observing.records import Origin
from s1_engine.observing.subscribers import Subscriber
from s1_engine.scheduler.segments import Job, Piece, Segment

_BYTES_PER_ID = 256  # About what Python's objects around one id take, in a queued parcel.


class RequestSubscribers:
    def __init__(self, request: Request, job: Job, watchers: list[Subscriber]) -> None:
        self._request, self._job, self.watchers = request, job, watchers
        # Set for a text whose attention maps are wanted. It is worked out while the model runs.
        self.characters: Future[dict[str, np.ndarray]] | None = None

    @property
    def request_id(self) -> str:
        return self._request.id

    def wanting(self, kind: RecordKind) -> list[Subscriber]:
        return [watcher for watcher in self.watchers if kind in watcher.selection.kinds]

    def origin(self, step: int) -> Origin:
        return Origin(step, time.time_ns() // 1000, self._request.id)

    @functools.cached_property
    def id_bytes(self) -> int:
        """What a parcel keeps of the request."""
        ids = [self._request.id]
        for question in self._request.questions:
            ids += question.id, *(option.id for option in question.options)
        return len("".join(ids).encode()) + _BYTES_PER_ID * len(ids)

    def spans(self, pieces: list[Piece], rows: Rows) -> tuple[list[Span], list[int]]:
        """What each question has of these rows in a step, and the row of the step at each place."""
        spans: list[Span] = []
        step_rows: list[int] = []
        for piece in pieces:
            segment = piece.segment
            if rows is Rows.ANSWER:
                count = int(piece.gives_answer)
            else:
                count = piece.length if rows is Rows.ALL or segment.is_question else 0
            if count:
                end = segment.prompt_tokens - len(segment.tokens) + piece.start + piece.length
                places = slice(len(step_rows), len(step_rows) + count)
                spans += (Span(ids, range(end - count, end), places) for ids in self._ids[segment])
                step_rows += range(piece.first_row, piece.first_row + piece.length)[-count:]
        return spans, step_rows

    def map_spans(self, pieces: list[Piece]) -> list[Span]:
        """The screen of each question that a step answers. Their values lie one after another."""
        spans: list[Span] = []
        place = 0
        for question in (piece.segment for piece in pieces if piece.gives_answer):
            state, count = question.state, math.prod(question.state.screen_shape)
            first = state.prompt_tokens - len(state.tokens)
            extent = range(first, first + count), slice(place, place + count), state.screen_shape
            spans += (Span(ids, *extent) for ids in self._ids[question])
            place += count
        return spans

    def announce(self, prediction: Prediction, step: int) -> None:
        if watchers := self.wanting(RecordKind.DECISION):
            parcel = RecordBatch(RecordKind.DECISION, self.origin(step), self.id_bytes)
            parcel.body, parcel.is_ready = prediction, True
            for watcher in watchers:
                if watcher.admits(parcel):
                    watcher.add(parcel)

    @functools.cached_property
    def _ids(self) -> dict[Segment, list[QuestionIds]]:
        """Of the questions whose prompts hold each segment."""
        by_segment = defaultdict(list)
        for question, last in zip(self._request.questions, self._job.answer_segments, strict=True):
            ids = QuestionIds(question.id, [option.id for option in question.options])
            for segment in last.lineage():
                by_segment[segment].append(ids)
        return by_segment
