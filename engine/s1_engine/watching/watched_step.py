"""Takes from one step the records that its audience wants. Runs on the engine thread.

Whatever fails in here costs records, never the answer.
"""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from s1_engine.messages import Execution, RecordKind, Rows
from s1_engine.models.decoder import Decoder
from s1_engine.steps.decoder_passes import Pass
from s1_engine.steps.scheduler import Step
from s1_engine.watching.attention_maps import AttentionMaps
from s1_engine.watching.audience import Audience
from s1_engine.watching.observer import Observer, TapTables
from s1_engine.watching.parcels import LayerParcel, Parcel, Span
from s1_engine.watching.records import Origin, StepReport
from s1_engine.watching.watchers import Watcher, fail_all
from s1_kernels.tables import RowStatistics, TapOutputs
from s1_telemetry import Reservation

# Each kind's output of the tap, smallest first, so that a large one cannot crowd out the others.
_OUTPUT_OF = {
    RecordKind.LOGIT_LENS: TapOutputs._fields.index("exact"),
    RecordKind.LAYER_STATS: TapOutputs._fields.index("statistics"),
    RecordKind.HIDDEN_STATE: TapOutputs._fields.index("rounded"),
}
_FP32_BYTES = torch.float32.itemsize
_OFFSETS_BYTES = 2 * torch.int32.itemsize  # Of one token in a text.
_PARCELS_IN_RING = 8  # Larger ones are cut by layer, so that what fits still arrives.


class _Demand(NamedTuple):
    """A run of layers that exactly these watchers want, of one kind and for the same rows."""

    kind: RecordKind
    watchers: tuple[Watcher, ...]
    layers: list[int]


class _StepParcel(Parcel):
    """Its times are the device's, so they can be read only once the step has run."""

    report: StepReport

    def __init__(self, origin: Origin, on_gpu: bool) -> None:
        super().__init__(RecordKind.STEP, origin, nbytes=0)
        self._on_gpu = on_gpu
        self._moments: list = []  # The vision tower's start and end, then the decoder's.

    def note_time(self) -> None:
        if self._on_gpu:
            self._moments.append(torch.cuda.Event(enable_timing=True))
            self._moments[-1].record()
        else:
            self._moments.append(1000 * time.perf_counter())

    def fill(self, data: np.ndarray) -> None:
        spans = itertools.pairwise(self._moments)
        before, _, decoder_ms = (a.elapsed_time(b) if self._on_gpu else b - a for a, b in spans)
        vision_ms = before if self.report.vision else 0.0
        self.body = self.report._replace(gpu_ms=vision_ms + decoder_ms, vision_ms=vision_ms)
        self._moments.clear()


class WatchedStep:
    """While it is entered: the vision tower, `note_time`, `arm`, the decoder, and `finish`."""

    def __init__(
        self,
        observer: Observer,
        audience: Audience,
        step: Step,
        number: int,
        decoder: Decoder,
    ) -> None:
        self._observer, self._audience = observer, audience
        self._step, self._decoder = step, decoder
        self._origin = audience.origin(number)
        self._posted: list[tuple[Parcel, Reservation]] = []
        self._lenses: list[tuple[Tensor, Tensor]] = []  # Tapped rows, and where their logits go.
        self._timed: _StepParcel | None = None
        self._wants_skipped_rows = self._is_armed = self._is_finished = False

    def __enter__(self) -> Self:
        if self._audience.wanting(RecordKind.STEP):
            self._timed = _StepParcel(self._origin, self._decoder.embedding.is_cuda)
        self.note_time()
        return self

    def note_time(self) -> None:
        if self._timed:
            self._timed.note_time()

    def arm(self, rows: int) -> None:
        """Call it after any graph capture, which must run with the taps off."""
        try:
            self._observer.begin_step()
            if self._timed:
                self._timed.nbytes = self._audience.id_bytes
                self._post(self._timed, self._audience.wanting(RecordKind.STEP), (0,))
            tables = TapTables.blank(len(self._decoder.layers), rows)
            for chosen in Rows:
                self._aim(tables, chosen)
            if tables.sites.any():
                self._observer.arm(tables)
            self._is_armed = True
        except Exception as error:
            fail_all(self._audience.watchers, error)
        self.note_time()

    def finish(self, finished: Pass, vision: list[Execution], execution: Execution) -> None:
        if not self._is_armed:
            return
        self.note_time()
        if self._timed:
            rows, requests = sum(piece.length for piece in self._step), [self._origin.request_id]
            self._timed.report = StepReport(rows, requests, execution, vision)
        try:
            if self._wants_skipped_rows:
                self._decoder.run_skipped_rows(finished.buffers)
            for hidden, logits in self._lenses:
                self._decoder.lens(hidden.flatten(0, 1), logits.flatten(0, 1))
            self._map_attention(finished)
            self._is_finished = True
        except Exception as error:
            fail_all(self._audience.watchers, error)

    def __exit__(self, *exception: object) -> None:
        self._observer.disarm()
        for parcel, reservation in self._posted:
            parcel.is_void = not self._is_finished
            reservation.publish()
        self._observer.recorder.allow_flush_step()

    def _aim(self, tables: TapTables, rows: Rows) -> None:
        """Points the taps of one set of rows at room for all that is wanted of them."""
        if not (demands := [d for kind in _OUTPUT_OF for d in self._demands(kind, rows)]):
            return
        spans, step_rows = self._audience.spans(self._step, rows)
        tables.places[step_rows, rows] = np.arange(len(step_rows))
        shape = self._decoder.shape
        for demand in demands:
            for layers, target in self._reserve(demand, spans):
                if demand.kind is RecordKind.LOGIT_LENS:  # The ring gets only the logits.
                    logits = target.view(torch.float32)
                    target = self._decoder.letter_head.new_empty(*logits.shape[:2], shape.width)
                    self._lenses.append((target, logits))
                start, stride = target.data_ptr(), target.stride(0) * target.itemsize
                column = 1 + rows * len(TapOutputs._fields) + _OUTPUT_OF[demand.kind]
                tables.sites[layers, column] = start + stride * np.arange(len(layers))
                tables.sites[layers, 0] = 1
                is_last = layers[-1] == len(shape.layer_types) - 1
                self._wants_skipped_rows |= is_last and rows is not Rows.ANSWER

    def _map_attention(self, finished: Pass) -> None:
        """Needs no tap, so all of its work on the host is hidden behind the pass."""
        if not (demands := list(self._demands(RecordKind.ATTENTION_MAP, Rows.ANSWER))):
            return
        spans = self._audience.map_spans(self._step)
        if reserved := [part for demand in demands for part in self._reserve(demand, spans)]:
            maps = AttentionMaps(finished, self._decoder.kv_heads)
            for layers, target in reserved:
                for layer, values in zip(layers, target.view(torch.float32), strict=True):
                    maps.compute(layer, values.flatten())

    def _demands(self, kind: RecordKind, rows: Rows) -> Iterator[_Demand]:
        layers_of = {
            watcher: watcher.selection.layers_of(kind, self._decoder.shape)
            for watcher in self._audience.wanting(kind)
            if watcher.selection.rows_of(kind) is rows
        }
        wanting = {
            layer: tuple(watcher for watcher, layers in layers_of.items() if layer in layers)
            for layer in sorted(set().union(*layers_of.values()))
        }
        for group, layers in itertools.groupby(wanting, wanting.__getitem__):
            yield _Demand(kind, group, list(layers))

    def _reserve(self, demand: _Demand, spans: list[Span]) -> Iterator[tuple[list[int], Tensor]]:
        """Posts a demand's parcels. Gives the layers and the bytes of each that found room."""
        if not spans:
            return
        kind, shape = demand.kind, self._decoder.shape
        in_a_layer = spans[-1].places.stop, self._row_bytes(kind)
        characters = self._audience.characters if kind is RecordKind.ATTENTION_MAP else None
        beside_data = self._audience.id_bytes + (
            _OFFSETS_BYTES * in_a_layer[0] if characters else 0
        )
        max_layers = max(1, self._observer.ring_bytes // _PARCELS_IN_RING // math.prod(in_a_layer))
        for first in range(0, len(demand.layers), max_layers):
            layers = demand.layers[first : first + max_layers]
            extents = len(layers), *in_a_layer
            parcel = LayerParcel(
                kind,
                self._origin,
                math.prod(extents) + beside_data,
                layers=layers,
                spans=spans,
                shape=shape,
                characters=characters,
            )
            if (target := self._post(parcel, demand.watchers, extents)) is not None:
                yield layers, target

    def _row_bytes(self, kind: RecordKind) -> int:
        if kind is RecordKind.HIDDEN_STATE:
            return self._decoder.shape.row_bytes
        if kind is RecordKind.ATTENTION_MAP:
            return _FP32_BYTES
        is_lens = kind is RecordKind.LOGIT_LENS
        return _FP32_BYTES * len(self._decoder.letter_head if is_lens else RowStatistics._fields)

    def _post(
        self, parcel: Parcel, watchers: Sequence[Watcher], shape: tuple[int, ...]
    ) -> Tensor | None:
        if not (reservation := self._observer.post(parcel, watchers, shape)):
            return None
        self._posted.append((parcel, reservation))
        return reservation.tensor
