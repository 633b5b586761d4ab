"""Reserves one request's records of layers in one step. Runs on the engine thread."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from s1_engine.core.messages import RecordKind, Rows
from s1_engine.models.decoder import Decoder
from s1_engine.observing.attention_maps import AttentionMaps
from s1_engine.observing.batches import LayerBatch, RecordBatch, Span
from s1_engine.observing.observer import TapTables
from s1_engine.observing.records import Origin
from s1_engine.observing.request_subscribers import RequestSubscribers
from s1_engine.observing.subscribers import Subscriber
from s1_engine.runner.decoder_passes import Pass
from s1_engine.scheduler.segments import Piece
from s1_kernels.tables import ROW_SETS, RowStatistics, TapOutputs

# Each kind's output of the tap, smallest first, so that a large one cannot crowd out the others.
_OUTPUT_OF = {
    RecordKind.LOGIT_LENS: TapOutputs._fields.index("exact"),
    RecordKind.LAYER_STATS: TapOutputs._fields.index("statistics"),
    RecordKind.HIDDEN_STATE: TapOutputs._fields.index("rounded"),
}
_FP32_BYTES = torch.float32.itemsize
_OFFSETS_BYTES = 2 * torch.int32.itemsize  # Of one token in a text.

# Queues a parcel for some watchers, and gives the bytes of this shape that it will be filled from.
Post = Callable[[RecordBatch, Sequence[Subscriber], tuple[int, ...]], Tensor | None]


class _Demand(NamedTuple):
    """A run of layers that exactly these watchers want, of one kind and for the same rows."""

    kind: RecordKind
    watchers: tuple[Subscriber, ...]
    layers: list[int]


class WatchedRequest:
    def __init__(
        self,
        audience: RequestSubscribers,
        pieces: list[Piece],
        origin: Origin,
        decoder: Decoder,
        post: Post,
        max_parcel_bytes: int,
    ) -> None:
        self._audience, self._pieces, self._origin = audience, pieces, origin
        self._decoder, self._post, self._max_parcel_bytes = decoder, post, max_parcel_bytes
        self._lenses: list[tuple[Tensor, Tensor]] = []  # Tapped rows, and where their logits go.
        self.wants_skipped_rows = False

    def aim(self, tables: TapTables, reader: int) -> None:
        """Points the taps of its rows at room for all that is wanted of them."""
        for rows in Rows:
            self._aim(tables, reader, rows)

    def finish(self, finished: Pass) -> None:
        for hidden, logits in self._lenses:
            self._decoder.lens(hidden.flatten(0, 1), logits.flatten(0, 1))
        self._map_attention(finished)

    def _aim(self, tables: TapTables, reader: int, rows: Rows) -> None:
        if not (demands := [d for kind in _OUTPUT_OF for d in self._demands(kind, rows)]):
            return
        spans, step_rows = self._audience.spans(self._pieces, rows)
        tables.places[step_rows, rows] = np.arange(len(step_rows))
        tables.places[step_rows, ROW_SETS] = reader
        shape = self._decoder.shape
        for demand in demands:
            for layers, target in self._reserve(demand, spans):
                if demand.kind is RecordKind.LOGIT_LENS:  # The ring gets only the logits.
                    logits = target.view(torch.float32)
                    target = self._decoder.letter_head.new_empty(*logits.shape[:2], shape.width)
                    self._lenses.append((target, logits))
                start, stride = target.data_ptr(), target.stride(0) * target.itemsize
                row_set = reader * ROW_SETS + rows
                column = 1 + row_set * len(TapOutputs._fields) + _OUTPUT_OF[demand.kind]
                tables.sites[layers, column] = start + stride * np.arange(len(layers))
                tables.sites[layers, 0] = 1
                is_last = layers[-1] == len(shape.layer_types) - 1
                self.wants_skipped_rows |= is_last and rows is not Rows.ANSWER

    def _map_attention(self, finished: Pass) -> None:
        """Needs no tap, so all of its work on the host is hidden behind the pass."""
        if not (demands := list(self._demands(RecordKind.ATTENTION_MAP, Rows.ANSWER))):
            return
        spans = self._audience.map_spans(self._pieces)
        if reserved := [part for demand in demands for part in self._reserve(demand, spans)]:
            maps = AttentionMaps(finished, self._pieces, self._decoder.kv_heads)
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
        max_layers = max(1, self._max_parcel_bytes // math.prod(in_a_layer))
        for first in range(0, len(demand.layers), max_layers):
            layers = demand.layers[first : first + max_layers]
            extents = len(layers), *in_a_layer
            parcel = LayerBatch(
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
