"""What waits in a subscriber's queue. Subscribers share a batch, which becomes records when read.

A batch is queued as its step is launched, so that order and losses are settled by then.
"""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from s1.enums import short_name
from s1.v1 import decision_pb2 as pb
from s1_engine.core.faults import log_fault
from s1_engine.core.messages import ModelShape, Question, Request

logger = logging.getLogger(__name__)

# gRPC's clients end a stream at a message of 4 MiB, and a request or its decision could be larger.
MAX_RECORD_BYTES = 3 << 20

# This turns the head's outputs into a question's logits, as for its answer.
Readout = Callable[[Question, Sequence[np.ndarray]], np.ndarray]
# This appends a blank record to a message. Filling it in place spares a copy of each tensor.
AddRecord = Callable[[], pb.Record]
_Begin = Callable[[int], pb.Record]  # This adds the record of the layer at an index of the batch.


class Span(NamedTuple):
    """Consecutive tokens of one question's prompt, and their places in a batch's data."""

    question_id: str
    tokens: range
    places: list[slice]  # A lens has the reads of each segment, and any other record one slice.
    map_shape: tuple[int, ...] = ()
    question: Question | None = None  # Only a lens needs it.
    prompt_index: int = 0
    image_index: int | None = None


@dataclass(eq=False)
class RecordBatch:
    """Stands for one record, whose body may come later."""

    record: pb.Record
    nbytes: int  # It keeps about this much in memory.
    is_ready: bool = field(default=False, kw_only=True)
    is_void: bool = field(default=False, kw_only=True)  # This is set if its step fails.

    @property
    def count(self) -> int:
        return 1

    @property
    def unsplit_bytes(self) -> int:
        """Bounds the part of each record that cannot be split over several messages."""
        return self.record.ByteSize()

    def fill(self, data: np.ndarray, release: Callable[[], None]) -> None:
        """Takes the ring's bytes on the drain thread, and calls `release` once it can be read."""
        release()

    def write(self, sequence: int, add: AddRecord, max_data_bytes: int) -> Iterator[pb.Record]:
        """Yields each record once it is complete. A larger tensor is split over several."""
        (record := add()).CopyFrom(self.record)
        record.sequence = sequence
        yield record


@dataclass(eq=False)
class DecisionBatch(RecordBatch):
    """Is queued while its response waits, so it picks the response's fields only when read."""

    response: bytes

    @property
    def unsplit_bytes(self) -> int:
        return len(self.response)

    def write(self, sequence: int, add: AddRecord, max_data_bytes: int) -> Iterator[pb.Record]:
        known = pb.Decision.DESCRIPTOR.fields_by_name
        fields = pb.PredictResponse.FromString(self.response).ListFields()
        shared = {f.name: value for f, value in fields if f.name in known}
        (record := add()).CopyFrom(self.record)
        record.MergeFrom(pb.Record(sequence=sequence, decision=shared))
        yield record


@dataclass(eq=False)
class RequestBatch(RecordBatch):
    """Shares the request's images and texts, and copies them only when read."""

    request: Request

    def write(self, sequence: int, add: AddRecord, max_data_bytes: int) -> Iterator[pb.Record]:
        def begin() -> pb.Record:
            (record := add()).CopyFrom(self.record)
            record.sequence = sequence
            return record

        data = self.request.message().SerializeToString()
        if len(data) <= MAX_RECORD_BYTES:
            (record := begin()).request.ParseFromString(data)
            yield record
            return
        for record in _split_tensor(np.frombuffer(data, np.uint8), max_data_bytes, begin):
            record.tensor.dtype, record.tensor.shape[:] = "uint8", [len(data)]
            yield record


class GapBatch(RecordBatch):
    """Stands for batches that a subscriber missed one after another."""

    def __init__(self, first: RecordBatch, reason: pb.GapReason) -> None:
        step, time = first.record.step, first.record.unix_micros
        gap = pb.Gap(first_step=step, last_step=step)
        record = pb.Record(kind=pb.RECORD_KIND_GAP, step=step, unix_micros=time, gap=gap)
        record.fingerprint = first.record.fingerprint
        super().__init__(record, 0, is_ready=True)
        self.extend(first, reason)

    @property
    def count(self) -> int:
        return self.record.gap.missed

    def extend(self, batch: RecordBatch, reason: pb.GapReason) -> None:
        gap = self.record.gap
        gap.missed += batch.count
        gap.missed_by_kind[short_name(pb.RecordKind, batch.record.kind)] += batch.count
        gap.reasons[:] = sorted({*gap.reasons, reason})
        # A decision can come after the next request's first step.
        gap.first_step = min(gap.first_step, batch.record.step)
        gap.last_step = max(gap.last_step, batch.record.step)


@dataclass(eq=False)
class LayerBatch(RecordBatch):
    """Stands for a record of each of some spans in each of some layers."""

    layers: list[int]
    spans: list[Span]
    shape: ModelShape
    readout: Readout
    # For the attention maps of a text, a worker finds each question's character offsets.
    coming_characters: Future[dict[str, np.ndarray]] | None
    _characters: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.layers) * len(self.spans)

    def fill(self, data: np.ndarray, release: Callable[[], None]) -> None:
        def keep_own(done: Future[dict[str, np.ndarray]]) -> None:
            if error := done.exception():
                log_fault(logger, "attention maps are lost, for want of offsets", error)
                self.is_void = True
            else:
                self._characters = {s.question_id: done.result()[s.question_id] for s in self.spans}
            release()

        self._data = data  # uint8 [layers, places, bytes]
        coming, self.coming_characters = self.coming_characters, None
        if coming:
            coming.add_done_callback(keep_own)
        else:
            release()

    def write(self, sequence: int, add: AddRecord, max_data_bytes: int) -> Iterator[pb.Record]:
        for number, span in enumerate(self.spans):
            yield from self._write(span, sequence + number * len(self.layers), add, max_data_bytes)

    def _write(self, span: Span, first: int, add: AddRecord, max_bytes: int) -> Iterator[pb.Record]:
        common = pb.Record(token_start=span.tokens.start, token_end=span.tokens.stop)
        common.MergeFrom(self.record)
        common.question_id, common.prompt_index = span.question_id, span.prompt_index
        if span.image_index is not None:
            common.image_index = span.image_index

        def begin(index: int) -> pb.Record:
            (record := add()).CopyFrom(common)
            record.sequence, record.layer = first + index, self.layers[index]
            return record

        data = [self._data[:, places] for places in span.places]
        if span.question:
            return self._write_lenses(span.question, data, begin)
        if common.kind == pb.RECORD_KIND_LAYER_STATS:
            return self._write_statistics(data[0], begin)
        if (characters := self._characters.get(span.question_id)) is not None:
            common.char_starts[:], common.char_ends[:] = characters.T.tolist()
        common.tensor.dtype = "float32" if span.map_shape else self.shape.dtype
        common.tensor.shape[:] = span.map_shape or (len(span.tokens), self.shape.width)
        return self._write_tensors(data[0].reshape(len(self.layers), -1), max_bytes, begin)

    def _write_lenses(
        self, question: Question, data: list[np.ndarray], begin: _Begin
    ) -> Iterator[pb.Record]:
        with np.errstate(invalid="ignore"):  # A broken layer's lens is NaN, and should be seen.
            logits = self.readout(question, [each.view(np.float32).astype(float) for each in data])
            weights = np.exp(logits - logits.max(1, keepdims=True))
        for index, row in enumerate((weights / weights.sum(1, keepdims=True)).tolist()):
            probabilities = (record := begin(index)).logit_lens.probabilities
            for option, probability in zip(question.options, row, strict=True):
                probabilities[option.id] = probability
            yield record

    def _write_statistics(self, data: np.ndarray, begin: _Begin) -> Iterator[pb.Record]:
        by_row = data.view(np.float32).astype(float)  # [layers, rows, RowStatistics]
        maxima = by_row[:, :, 1].max(1).tolist()
        for index, (squares, _, non_finite) in enumerate(by_row.sum(1).tolist()):
            stats = (record := begin(index)).layer_stats
            stats.layer_type = self.shape.layer_types[record.layer]
            stats.norm, stats.max_abs = squares**0.5, maxima[index]
            stats.non_finite = int(non_finite)
            yield record

    def _write_tensors(
        self, data: np.ndarray, max_bytes: int, begin: _Begin
    ) -> Iterator[pb.Record]:
        for index, layer in enumerate(data):
            yield from _split_tensor(layer, max_bytes, functools.partial(begin, index))


def _split_tensor(
    data: np.ndarray, max_bytes: int, begin: Callable[[], pb.Record]
) -> Iterator[pb.Record]:
    for offset in range(0, len(data), max_bytes):
        tensor = (record := begin()).tensor
        tensor.data = data[offset : offset + max_bytes].tobytes()
        tensor.offset, tensor.total_bytes = offset, len(data)
        yield record
