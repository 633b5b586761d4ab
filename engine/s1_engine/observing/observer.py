"""Owns the ring and the taps' tables. The engine thread uses it; the drain thread calls back."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from s1_engine.observing.batches import RecordBatch
from s1_engine.observing.records import GapReason
from s1_engine.observing.subscribers import Subscriber
from s1_engine.runner.staging import Staging
from s1_engine.scheduler.shapes import MAX_STEP_ROWS
from s1_kernels.tables import NO_PLACE, PLACE_FIELDS, SITE_FIELDS, Tap
from s1_telemetry import DrainError, Record, Recorder, Reservation


class TapTables(NamedTuple):
    sites: np.ndarray  # [layers, SITE_FIELDS]
    places: np.ndarray  # [rows, PLACE_FIELDS]

    @classmethod
    def blank(cls, num_layers: int, rows: int) -> "TapTables":
        sites = np.zeros((num_layers, SITE_FIELDS), np.int64)
        return cls(sites, np.full((rows, PLACE_FIELDS), NO_PLACE, np.int32))


class Observer:
    def __init__(
        self,
        num_layers: int,
        device: torch.device,
        ring_bytes: int,
        on_failure: Callable[[DrainError], None],
    ) -> None:
        self.captured_bytes = 0
        self._device, self.ring_bytes, self._on_failure = device, ring_bytes, on_failure
        largest = TapTables.blank(num_layers, MAX_STEP_ROWS)
        self._staging = Staging(largest, device)
        self._sites, places = self._staging.views(largest)
        self.taps = [Tap(site, places) for site in self._sites]
        self.recorder = self._new_recorder()

    def begin_step(self) -> None:
        if self.recorder.error:  # Its watchers have been told, and later ones get a fresh start.
            self.close()
            self.recorder = self._new_recorder()
        self.recorder.begin_step()

    def post(
        self, parcel: RecordBatch, watchers: Sequence[Subscriber], shape: tuple[int, ...]
    ) -> Reservation | None:
        """Reserves `shape` bytes for a parcel and queues it, unless no watcher can have it."""
        if not (takers := [watcher for watcher in watchers if watcher.admits(parcel)]):
            return None
        wait = any(watcher.is_lossless for watcher in takers)
        reservation = self.recorder.reserve(shape, torch.uint8, (parcel, takers), wait=wait)
        for watcher in takers:
            if reservation:
                watcher.add(parcel)
            else:
                watcher.miss(parcel, GapReason.RING_FULL)
        if error := self.recorder.error:  # `on_failure` may have looked before they were waiting.
            raise error
        self.captured_bytes += reservation.tensor.nbytes if reservation else 0
        return reservation

    def arm(self, tables: TapTables) -> None:
        self._staging.upload(tables)

    def disarm(self) -> None:
        self._sites.zero_()

    def close(self) -> None:
        with contextlib.suppress(DrainError):  # `on_failure` has had it.
            self.recorder.close()

    def _new_recorder(self) -> Recorder:
        return Recorder(
            _deliver,
            drain_policy="step_gated",
            ring_bytes=self.ring_bytes,
            device=self._device,
            on_failure=self._on_failure,
        )


def _deliver(record: Record) -> None:
    parcel, takers = record.metadata

    def release() -> None:
        parcel.is_ready = True
        for watcher in takers:
            watcher.wake()

    if not parcel.is_void:
        parcel.fill(record.tensor.numpy())
    parcel.when_whole(release)
