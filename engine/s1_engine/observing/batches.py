"""What waits in a watcher's queue. Watchers share a parcel, and it becomes records only when read.

A parcel is queued when its step is planned, so that order and losses are settled by then.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from s1_engine.core.faults import log_fault
from s1_engine.core.messages import ModelShape, Prediction, RecordKind
from s1_engine.observing.records import (
    Gap,
    GapReason,
    LayerBody,
    LayerRecords,
    LayerStats,
    LogitLenses,
    Origin,
    Record,
    Records,
    StepReport,
    Tensors,
)

logger = logging.getLogger(__name__)


class QuestionIds(NamedTuple):
    question: str
    options: list[str]


class Span(NamedTuple):
    """Consecutive tokens of one question's prompt, and their places in a parcel's data."""

    ids: QuestionIds
    tokens: range
    places: slice
    shape: tuple[int, ...] = ()  # Of an attention map.


class RecordBatch:
    """One record, whose body may come later."""

    count = 1
    body: StepReport | Prediction

    def __init__(self, kind: RecordKind, origin: Origin, nbytes: int) -> None:
        self.kind, self.origin = kind, origin
        self.nbytes = nbytes  # About what it keeps in memory.
        self.is_ready = False
        self.is_void = False  # Its step failed.

    def fill(self, data: np.ndarray) -> None:
        """The drain thread calls it with the ring's bytes, once the step has run."""

    def when_whole(self, release: Callable[[], None]) -> None:
        """Calls `release` once it lacks nothing. Comes after `fill`, and never waits."""
        release()

    def records(self, first_sequence: int) -> Iterator[Records]:
        yield Record(first_sequence, self.kind, self.origin, self.body)


class GapBatch(RecordBatch):
    """Stands for parcels that a watcher missed one after another."""

    def __init__(self, first: RecordBatch, reason: GapReason) -> None:
        super().__init__(RecordKind.GAP, first.origin._replace(request_id=""), 0)
        self.is_ready, self.count = True, 0
        self._missed: Counter[RecordKind] = Counter()
        self._reasons: set[GapReason] = set()
        self._first_step = self._last_step = first.origin.step
        self.extend(first, reason)

    def extend(self, parcel: RecordBatch, reason: GapReason) -> None:
        self.count += parcel.count
        self._missed[parcel.kind] += parcel.count
        self._reasons.add(reason)
        # A decision can come after the next request's first step.
        self._first_step = min(self._first_step, parcel.origin.step)
        self._last_step = max(self._last_step, parcel.origin.step)

    def records(self, first_sequence: int) -> Iterator[Records]:
        gap = Gap(self._missed, self._first_step, self._last_step, self._reasons)
        yield Record(first_sequence, self.kind, self.origin, gap)


class LayerBatch(RecordBatch):
    """A record for each of some spans in each of some layers."""

    def __init__(
        self,
        kind: RecordKind,
        origin: Origin,
        nbytes: int,
        *,
        layers: list[int],
        spans: list[Span],
        shape: ModelShape,
        characters: Future[dict[str, np.ndarray]] | None,
    ) -> None:
        """`characters` is for the attention maps of a text, and gives offsets by question id."""
        super().__init__(kind, origin, nbytes)
        self.count = len(layers) * len(spans)
        self._layers, self._spans, self._shape = layers, spans, shape
        self._coming_characters = characters
        self._characters: dict[str, np.ndarray] = {}

    def fill(self, data: np.ndarray) -> None:
        self._data = data  # uint8 [layers, places, bytes]

    def when_whole(self, release: Callable[[], None]) -> None:
        def keep_own(done: Future[dict[str, np.ndarray]]) -> None:
            if error := done.exception():
                log_fault(logger, "attention maps are lost, for want of offsets", error)
                self.is_void = True
            else:
                questions = (span.ids.question for span in self._spans)
                self._characters = {question: done.result()[question] for question in questions}
            release()

        coming, self._coming_characters = self._coming_characters, None
        if coming:
            coming.add_done_callback(keep_own)
        else:
            release()

    def records(self, first_sequence: int) -> Iterator[Records]:
        for number, span in enumerate(self._spans):
            sequence, body = first_sequence + number * len(self._layers), self._body(span)
            yield LayerRecords(
                sequence, self.kind, self.origin, body, span.ids.question, span.tokens, self._layers
            )

    def _body(self, span: Span) -> LayerBody:
        data, ids, shape = self._data[:, span.places], span.ids, self._shape
        if self.kind is RecordKind.ATTENTION_MAP:
            characters = self._characters.get(ids.question)
            return Tensors("float32", span.shape, data.reshape(len(data), -1), characters)
        if self.kind is RecordKind.HIDDEN_STATE:
            return Tensors(shape.dtype, (data.shape[1], shape.width), data.reshape(len(data), -1))
        values = data.view(np.float32).astype(float)
        if self.kind is RecordKind.LAYER_STATS:
            squares, _, non_finite = values.sum(1).T
            return LayerStats(
                [shape.layer_types[layer] for layer in self._layers],
                np.sqrt(squares).tolist(),
                values[:, :, 1].max(1).tolist(),
                non_finite.astype(int).tolist(),
            )
        logits = values[:, 0, : len(ids.options)]
        with np.errstate(invalid="ignore"):  # A broken layer's lens is NaN, and should be seen.
            weights = np.exp(logits - logits.max(1, keepdims=True))
        return LogitLenses(ids.options, (weights / weights.sum(1, keepdims=True)).tolist())
