"""Takes from one step the records that its requests' audiences want. Runs on the engine thread.

Whatever fails in here costs records, never an answer.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from s1_engine.core.messages import Execution, RecordKind
from s1_engine.models.decoder import Decoder
from s1_engine.observing.batches import RecordBatch
from s1_engine.observing.observer import Observer, TapTables
from s1_engine.observing.records import Origin, StepReport
from s1_engine.observing.request_subscribers import RequestSubscribers
from s1_engine.observing.subscribers import Subscriber, fail_all
from s1_engine.observing.watched_request import WatchedRequest
from s1_engine.runner.decoder_passes import Pass
from s1_engine.scheduler.segments import Piece
from s1_telemetry import Reservation

_PARCELS_IN_RING = 8  # Larger ones are cut by layer, so that what fits still arrives.


class _Clock:
    """On a GPU its moments are events, which can be read only once the step has run."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._moments: list = []

    def note_time(self) -> None:
        if self._on_gpu:
            self._moments.append(torch.cuda.Event(enable_timing=True))
            self._moments[-1].record()
        else:
            self._moments.append(1000 * time.perf_counter())

    def spans_ms(self) -> list[float]:
        spans = itertools.pairwise(self._moments)
        return [a.elapsed_time(b) if self._on_gpu else b - a for a, b in spans]


class _StepParcel(RecordBatch):
    report: StepReport

    def __init__(
        self, origin: Origin, audiences: Sequence[RequestSubscribers], clock: _Clock
    ) -> None:
        super().__init__(RecordKind.STEP, origin, sum(audience.id_bytes for audience in audiences))
        self.request_ids = [audience.request_id for audience in audiences]
        self._clock = clock  # The vision tower's start and end, then the decoder's.

    def fill(self, data: np.ndarray) -> None:
        before, _, decoder_ms = self._clock.spans_ms()
        vision_ms = before if self.report.vision else 0.0
        self.body = self.report._replace(gpu_ms=vision_ms + decoder_ms, vision_ms=vision_ms)
        del self._clock


class WatchedStep:
    """While it is entered: the vision tower, `note_time`, `arm`, the decoder, and `finish`."""

    def __init__(
        self,
        observer: Observer,
        parts: list[tuple[RequestSubscribers, list[Piece]]],
        number: int,
        decoder: Decoder,
    ) -> None:
        self._observer, self._decoder = observer, decoder
        self._origins = {audience: audience.origin(number) for audience, _ in parts}
        max_bytes = observer.ring_bytes // _PARCELS_IN_RING
        self._requests = [
            WatchedRequest(audience, own, self._origins[audience], decoder, self._post, max_bytes)
            for audience, own in parts
        ]
        self._posted: list[tuple[RecordBatch, Reservation]] = []
        self._step_parcels: list[_StepParcel] = []
        self._clock = _Clock(decoder.embedding.is_cuda)
        self._is_timed = any(audience.wanting(RecordKind.STEP) for audience in self._origins)
        self._is_armed = self._is_finished = False

    def __enter__(self) -> Self:
        self.note_time()
        return self

    def note_time(self) -> None:
        if self._is_timed:
            self._clock.note_time()

    def arm(self, rows: int) -> None:
        """Call it after any graph capture, which must run with the taps off."""
        try:
            self._observer.begin_step()
            self._post_step_parcels()
            tables = TapTables.blank(len(self._decoder.layers), rows)
            for reader, request in enumerate(self._requests):
                request.aim(tables, reader)
            if tables.sites[:, 0].any():
                self._observer.arm(tables)
            self._is_armed = True
        except Exception as error:
            self._fail(error)
        self.note_time()

    def finish(self, finished: Pass, vision: list[Execution], execution: Execution) -> None:
        if not self._is_armed:
            return
        self.note_time()
        rows = sum(piece.length for piece in finished.step)
        for parcel in self._step_parcels:
            parcel.report = StepReport(rows, parcel.request_ids, execution, vision)
        try:
            if any(request.wants_skipped_rows for request in self._requests):
                self._decoder.run_skipped_rows(finished.buffers)
            for request in self._requests:
                request.finish(finished)
            self._is_finished = True
        except Exception as error:
            self._fail(error)

    def __exit__(self, *exception: object) -> None:
        self._observer.disarm()
        for parcel, reservation in self._posted:
            parcel.is_void = not self._is_finished
            reservation.publish()
        self._observer.recorder.allow_flush_step()
        self._requests.clear()  # They refer back to this, and hold device memory.

    def _post_step_parcels(self) -> None:
        """A watcher gets one record of the step, which names only the requests that it watches."""
        watched_by: dict[Subscriber, list[RequestSubscribers]] = defaultdict(list)
        for audience in self._origins:
            for watcher in audience.wanting(RecordKind.STEP):
                watched_by[watcher].append(audience)
        watching: dict[tuple[RequestSubscribers, ...], list[Subscriber]] = defaultdict(list)
        for watcher, own in watched_by.items():
            watching[tuple(own)].append(watcher)
        for audiences, watchers in watching.items():
            parcel = _StepParcel(self._origins[audiences[0]], audiences, self._clock)
            self._step_parcels.append(parcel)
            self._post(parcel, watchers, (0,))

    def _post(
        self, parcel: RecordBatch, watchers: Sequence[Subscriber], shape: tuple[int, ...]
    ) -> Tensor | None:
        if not (reservation := self._observer.post(parcel, watchers, shape)):
            return None
        self._posted.append((parcel, reservation))
        return reservation.tensor

    def _fail(self, error: Exception) -> None:
        fail_all({watcher for audience in self._origins for watcher in audience.watchers}, error)
