"""Owns the record ring and the taps' tables. Only the engine thread uses it."""

import contextlib
from collections.abc import Sequence

import torch

from s1.v1 import decision_pb2 as pb
from s1_engine.observing.batches import RecordBatch
from s1_engine.observing.subscribers import Subscriber
from s1_engine.observing.telemetry import Telemetry
from s1_engine.observing.watched_request import TapTables
from s1_engine.runner.staging import Staging
from s1_engine.scheduler.shapes import MAX_STEP_ROWS
from s1_kernels.tables import Tap
from s1_telemetry import DrainError, Record, Recorder, Reservation


class Ring:
    def __init__(
        self, telemetry: Telemetry, num_layers: int, device: torch.device, nbytes: int
    ) -> None:
        self._telemetry, self._device, self.nbytes = telemetry, device, nbytes
        largest = TapTables.blank(num_layers, MAX_STEP_ROWS)
        self._staging = Staging(largest, device)
        self._sites, places = self._staging.views(largest)
        self.taps = [Tap(site, places) for site in self._sites]
        self.recorder = self._new_recorder()

    def begin_step(self) -> None:
        if self.recorder.error:  # Its subscribers have been told, and later ones get a new start.
            self.close()
            self.recorder = self._new_recorder()
        self.recorder.begin_step()

    def post(
        self, batch: RecordBatch, subscribers: Sequence[Subscriber], shape: tuple[int, ...]
    ) -> Reservation | None:
        """Reserves `shape` bytes for a batch and queues it, unless no subscriber can take it."""
        if not (takers := [subscriber for subscriber in subscribers if subscriber.admits(batch)]):
            return None
        wait = any(subscriber.is_lossless for subscriber in takers)
        reservation = self.recorder.reserve(shape, torch.uint8, (batch, takers), wait=wait)
        for subscriber in takers:
            if reservation:
                subscriber.add(batch)
            else:
                subscriber.miss(batch, pb.GAP_REASON_RING_FULL)
        if error := self.recorder.error:  # The failure may have come before they were waiting.
            raise error
        totals = self._telemetry.totals
        totals.captured_bytes += reservation.tensor.nbytes if reservation else 0
        totals.ring_bytes = self.recorder.held_bytes
        return reservation

    def arm(self, tables: TapTables) -> None:
        self._staging.upload(tables)

    def disarm(self) -> None:
        self._sites.zero_()

    def close(self) -> None:
        with contextlib.suppress(DrainError):  # The subscribers have been told of it.
            self.recorder.close()
        self._telemetry.totals.ring_bytes = 0

    def _new_recorder(self) -> Recorder:
        return Recorder(
            _deliver,
            drain_policy="step_gated",
            ring_bytes=self.nbytes,
            device=self._device,
            on_failure=self._telemetry.fail,
        )


def _deliver(record: Record) -> None:
    batch, takers = record.metadata

    def release() -> None:
        batch.is_ready = True
        for subscriber in takers:
            subscriber.wake()

    if batch.is_void:
        release()
    else:
        batch.fill(record.tensor.numpy(), release)
