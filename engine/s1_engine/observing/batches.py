"""What waits in a subscriber's queue. Subscribers share a batch, which becomes records when read.

A batch is queued when its step is scheduled, so that order and losses are settled by then.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from s1_engine.core.faults import log_fault
from s1_engine.core.messages import ModelShape, Prediction, Question, RecordKind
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

# This is the decision format's way from the head's outputs to a question's logits.
Readout = Callable[[Question, Sequence[np.ndarray]], np.ndarray]


class Span(NamedTuple):
    """Consecutive tokens of one question's prompt, and their places in a batch's data."""

    question_id: str
    tokens: range
    places: slice
    map_shape: tuple[int, ...] = ()


class LensSpan(NamedTuple):
    """A question, the last token that it reads, and the places of each of its segments' reads."""

    question: Question
    tokens: range
    places: list[slice]

    @property
    def question_id(self) -> str:
        return self.question.id


class RecordBatch:
    """Stands for one record, whose body may come later."""

    count = 1
    body: StepReport | Prediction

    def __init__(self, kind: RecordKind, origin: Origin, nbytes: int) -> None:
        self.kind, self.origin = kind, origin
        self.nbytes = nbytes  # It keeps about this much in memory.
        self.is_ready = False
        self.is_void = False  # This is set if its step fails.

    def fill(self, data: np.ndarray) -> None:
        """The drain thread calls this with the ring's bytes, once the step has run."""

    def when_whole(self, release: Callable[[], None]) -> None:
        """Calls `release` once nothing is lacking. It comes after `fill`, and never waits."""
        release()

    def records(self, first_sequence: int) -> Iterator[Records]:
        yield Record(first_sequence, self.kind, self.origin, self.body)


class GapBatch(RecordBatch):
    """Stands for batches that a subscriber missed one after another."""

    def __init__(self, first: RecordBatch, reason: GapReason) -> None:
        super().__init__(RecordKind.GAP, first.origin._replace(request_id=""), 0)
        self.is_ready, self.count = True, 0
        self._missed: Counter[RecordKind] = Counter()
        self._reasons: set[GapReason] = set()
        self._first_step = self._last_step = first.origin.step
        self.extend(first, reason)

    def extend(self, batch: RecordBatch, reason: GapReason) -> None:
        self.count += batch.count
        self._missed[batch.kind] += batch.count
        self._reasons.add(reason)
        # A decision can come after the next request's first step.
        self._first_step = min(self._first_step, batch.origin.step)
        self._last_step = max(self._last_step, batch.origin.step)

    def records(self, first_sequence: int) -> Iterator[Records]:
        gap = Gap(self._missed, self._first_step, self._last_step, self._reasons)
        yield Record(first_sequence, self.kind, self.origin, gap)


class LayerBatch(RecordBatch):
    """Stands for a record of each of some spans in each of some layers."""

    def __init__(
        self,
        kind: RecordKind,
        origin: Origin,
        nbytes: int,
        *,
        layers: list[int],
        spans: Sequence[Span | LensSpan],
        shape: ModelShape,
        readout: Readout,
        characters: Future[dict[str, np.ndarray]] | None,
    ) -> None:
        """`characters` is for the attention maps of a text, and gives offsets by question id."""
        super().__init__(kind, origin, nbytes)
        self.count = len(layers) * len(spans)
        self._layers, self._spans, self._shape, self._readout = layers, spans, shape, readout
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
                questions = (span.question_id for span in self._spans)
                self._characters = {question: done.result()[question] for question in questions}
            release()

        coming, self._coming_characters = self._coming_characters, None
        if coming:
            coming.add_done_callback(keep_own)
        else:
            release()

    def records(self, first_sequence: int) -> Iterator[Records]:
        for number, span in enumerate(self._spans):
            sequence = first_sequence + number * len(self._layers)
            body = self._lenses(span) if isinstance(span, LensSpan) else self._body(span)
            yield LayerRecords(
                sequence, self.kind, self.origin, body, span.question_id, span.tokens, self._layers
            )

    def _body(self, span: Span) -> LayerBody:
        data, shape = self._data[:, span.places], self._shape
        if self.kind is RecordKind.ATTENTION_MAP:
            characters = self._characters.get(span.question_id)
            return Tensors("float32", span.map_shape, data.reshape(len(data), -1), characters)
        if self.kind is RecordKind.HIDDEN_STATE:
            return Tensors(shape.dtype, (data.shape[1], shape.width), data.reshape(len(data), -1))
        values = data.view(np.float32).astype(float)
        squares, _, non_finite = values.sum(1).T
        return LayerStats(
            [shape.layer_types[layer] for layer in self._layers],
            np.sqrt(squares).tolist(),
            values[:, :, 1].max(1).tolist(),
            non_finite.astype(int).tolist(),
        )

    def _lenses(self, span: LensSpan) -> LogitLenses:
        outputs = [self._data[:, places].view(np.float32).astype(float) for places in span.places]
        with np.errstate(invalid="ignore"):  # A broken layer's lens is NaN, and should be seen.
            logits = self._readout(span.question, outputs)
            weights = np.exp(logits - logits.max(1, keepdims=True))
        option_ids = [option.id for option in span.question.options]
        return LogitLenses(option_ids, (weights / weights.sum(1, keepdims=True)).tolist())
