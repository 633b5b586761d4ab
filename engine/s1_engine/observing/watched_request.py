"""Takes one request's records of layers from one step. It runs on the engine thread."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from s1.v1 import decision_pb2 as pb
from s1_engine.models.decoder import Decoder
from s1_engine.observing.attention_maps import AttentionMaps
from s1_engine.observing.batches import LayerBatch, Readout, RecordBatch, Span
from s1_engine.observing.request_subscribers import RequestSubscribers
from s1_engine.observing.subscribers import Subscriber
from s1_engine.runner.decoder_passes import Pass
from s1_engine.scheduler.segments import Piece, Segment
from s1_kernels.tables import (
    NO_PLACE,
    PLACE_FIELDS,
    ROW_SETS,
    SITE_FIELDS,
    RowStatistics,
    TapOutputs,
)

_FP32_BYTES = torch.float32.itemsize
_OFFSETS_BYTES = 2 * torch.int32.itemsize  # A token of a text has a start and an end.


class TapTables(NamedTuple):
    sites: np.ndarray  # [layers, SITE_FIELDS]
    places: np.ndarray  # [rows, PLACE_FIELDS]

    @classmethod
    def blank(cls, num_layers: int, rows: int) -> "TapTables":
        sites = np.zeros((num_layers, SITE_FIELDS), np.int64)
        return cls(sites, np.full((rows, PLACE_FIELDS), NO_PLACE, np.int32))


class StepContext(NamedTuple):
    decoder: Decoder
    readout: Readout
    max_batch_bytes: int
    # Queues a batch for subscribers, and returns the bytes of this shape that will fill it.
    post: Callable[[RecordBatch, Sequence[Subscriber], tuple[int, ...]], Tensor | None]


class WatchedRequest:
    def __init__(
        self, watching: RequestSubscribers, pieces: list[Piece], blank: pb.Record, step: StepContext
    ) -> None:
        self.watching, self.blank, self._pieces, self._step = watching, blank, pieces, step
        self._shape = step.decoder.shape
        self._lens_layers: list[int] = []
        self._lens_inputs: Tensor | None = None  # fp32 [lens layers, reads, width]
        self._lens_segments: dict[Segment, slice] = {}  # These places are theirs in the targets.
        self._lens_targets: list[tuple[list[int], Tensor]] = []
        self.wants_skipped_rows = False

    def aim_taps(self, tables: TapTables, reader: int) -> None:
        """Reserves room for all that is wanted of the request's rows, and points the taps at it.

        Small records go first, so that large ones cannot crowd them out of the ring.
        """
        for row_set, rows in enumerate((pb.ROWS_ANSWER, pb.ROWS_QUESTION, pb.ROWS_ALL)):
            targets = self._reserve_lenses() if rows == pb.ROWS_ANSWER else []
            if not targets and not any(s.selection.rows == rows for s in self.watching.subscribers):
                continue
            spans, step_rows = self.watching.spans(self._pieces, rows)
            for kind, output, row_bytes in (
                (
                    pb.RECORD_KIND_LAYER_STATS,
                    "statistics",
                    _FP32_BYTES * len(RowStatistics._fields),
                ),
                (pb.RECORD_KIND_HIDDEN_STATE, "rounded", self._shape.row_bytes),
            ):
                reserved = self._reserve(kind, rows, spans, (len(step_rows), row_bytes))
                targets += ((output, *each) for each in reserved)
            tables.places[step_rows, row_set] = np.arange(len(step_rows))
            tables.places[step_rows, ROW_SETS] = reader
            first_column = 1 + (reader * ROW_SETS + row_set) * len(TapOutputs._fields)
            for output, layers, target in targets:
                start, stride = target.data_ptr(), target.stride(0) * target.itemsize
                column = first_column + TapOutputs._fields.index(output)
                tables.sites[layers, column] = start + stride * np.arange(len(layers))
                tables.sites[layers, 0] = 1
                is_last = layers[-1] == len(self._shape.layer_types) - 1
                self.wants_skipped_rows |= is_last and rows != pb.ROWS_ANSWER

    def finish(self, done: Pass) -> None:
        """Computes lenses and attention maps. The host's work for them hides behind the pass."""
        if self._lens_inputs is not None:
            self._finish_lenses(self._step.decoder.lens(self._lens_inputs))
        if self.watching.wanting(pb.RECORD_KIND_ATTENTION_MAP):
            spans = self.watching.map_spans(self._pieces)
            extent = spans[-1].places[0].stop if spans else 0, _FP32_BYTES
            if reserved := list(
                self._reserve(pb.RECORD_KIND_ATTENTION_MAP, pb.ROWS_ANSWER, spans, extent)
            ):
                maps = AttentionMaps(done, self._pieces)
                for layers, target in reserved:
                    for layer, values in zip(layers, target.view(torch.float32), strict=True):
                        maps.compute(layer, values.flatten())

    def _reserve_lenses(self) -> list[tuple[str, list[int], Tensor]]:
        """A question's lens belongs to the step that computes the last of its segments."""
        watching, decoder = self.watching, self._step.decoder
        subscribers = watching.wanting(pb.RECORD_KIND_LOGIT_LENS)
        if not subscribers or not (num_reads := sum(len(piece.reads) for piece in self._pieces)):
            return []
        ending = {piece.segment for piece in self._pieces if piece.ends_question}
        spans, places, num_places = [], self._lens_segments, 0
        for question, own in zip(watching.request.questions, watching.by_question, strict=True):
            if ending.intersection(own) and watching.is_finished(own):
                for segment in (segment for segment in own if segment not in places):
                    places[segment] = slice(
                        num_places, num_places := num_places + len(segment.reads)
                    )
                tokens = range(own[-1].prompt_tokens - 1, own[-1].prompt_tokens)
                spans.append(
                    Span(question.id, tokens, [places[each] for each in own], (), question)
                )
        extent = num_places, _FP32_BYTES * decoder.head.num_outputs
        self._lens_targets += self._reserve(
            pb.RECORD_KIND_LOGIT_LENS, pb.ROWS_ANSWER, spans, extent
        )
        if not self._lens_targets and all(map(watching.is_finished, watching.by_question)):
            return []  # No subscriber has room, and no later step will need these rows.
        self._lens_layers = sorted(
            set().union(
                *(each.selection.layers_by_kind[pb.RECORD_KIND_LOGIT_LENS] for each in subscribers)
            )
        )
        shape = len(self._lens_layers), num_reads, self._shape.width
        self._lens_inputs = decoder.embedding.new_empty(shape, dtype=torch.float32)
        return [("exact", self._lens_layers, self._lens_inputs)]

    def _finish_lenses(self, outputs: Tensor) -> None:
        waiting, pieces = self.watching.lens_outputs, [p for p in self._pieces if p.reads]
        for piece, own in zip(
            pieces, outputs.split([len(p.reads) for p in pieces], 1), strict=True
        ):
            earlier = waiting.get(piece.segment)
            waiting[piece.segment] = own if earlier is None else torch.cat([earlier, own], dim=1)
        if self._lens_targets:
            finished = torch.cat([waiting[segment] for segment in self._lens_segments], dim=1)
            for layers, target in self._lens_targets:
                own = finished.narrow(0, self._lens_layers.index(layers[0]), len(layers))
                target.view(torch.float32).copy_(own, non_blocking=True)
        self.watching.forget_finished_lenses()

    def _reserve(
        self,
        kind: pb.RecordKind,
        rows: pb.Rows,
        spans: list[Span],
        extent: tuple[int, int],
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Posts batches, and yields the layers and bytes [layers, *extent] of those that fit."""
        if not spans:
            return
        characters = self.watching.characters if kind == pb.RECORD_KIND_ATTENTION_MAP else None
        other_bytes = self.watching.kept_bytes(kind) + _OFFSETS_BYTES * extent[0] * bool(characters)
        record, readout = pb.Record(kind=kind), self._step.readout
        record.MergeFrom(self.blank)
        max_layers = max(1, self._step.max_batch_bytes // math.prod(extent))
        for subscribers, wanted in self._layer_groups(kind, rows):
            for first in range(0, len(wanted), max_layers):
                layers = wanted[first : first + max_layers]
                nbytes = len(layers) * math.prod(extent) + other_bytes
                batch = LayerBatch(record, nbytes, layers, spans, self._shape, readout, characters)
                target = self._step.post(batch, subscribers, (len(layers), *extent))
                if target is not None:
                    yield layers, target

    def _layer_groups(
        self, kind: pb.RecordKind, rows: pb.Rows
    ) -> Iterator[tuple[list[Subscriber], list[int]]]:
        """Yields each run of wanted layers that exactly the same subscribers want."""
        layers_of = {
            subscriber: subscriber.selection.layers_by_kind[kind]
            for subscriber in self.watching.wanting(kind)
            if subscriber.selection.rows_of(kind) == rows
        }
        wanting = {
            layer: [subscriber for subscriber, layers in layers_of.items() if layer in layers]
            for layer in sorted(set().union(*layers_of.values()))
        }
        for subscribers, layers in itertools.groupby(wanting, wanting.__getitem__):
            yield subscribers, list(layers)
