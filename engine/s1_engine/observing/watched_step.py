"""Takes from one step the records that its requests' subscribers want, on the engine thread.

Whatever fails in here costs records, never an answer.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch

from s1.v1 import decision_pb2 as pb
from s1_engine.models.decoder import Decoder
from s1_engine.observing.batches import RecordBatch
from s1_engine.observing.ring import Ring, TapTables
from s1_engine.observing.subscribers import Subscriber, fail_all
from s1_engine.observing.watched_request import WatchedRequest
from s1_engine.runner.decoder_passes import Pass
from s1_engine.runner.observer import StepHooks
from s1_engine.scheduler.scheduler import ScheduledJob


class _Clock:
    """Notes times. On a GPU they are events, which can be read only once the step has run."""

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


class _StepBatch(RecordBatch):
    def __init__(self, requests: Sequence[WatchedRequest], clock: _Clock) -> None:
        report = pb.StepReport(request_ids=[request.blank.request_id for request in requests])
        record = pb.Record(kind=pb.RECORD_KIND_STEP, step_report=report)
        record.MergeFrom(requests[0].blank)
        super().__init__(record, sum(each.watching.kept_bytes(record.kind) for each in requests))
        self._clock = clock  # It has the vision tower's start and end, and then the decoder's.

    def fill(self, data: np.ndarray, release: Callable[[], None]) -> None:
        report, (before, _, decoder_ms) = self.record.step_report, self._clock.spans_ms()
        report.vision_ms = before if report.vision else 0.0
        report.gpu_ms = report.vision_ms + decoder_ms
        del self._clock
        release()


class WatchedStep(StepHooks):
    def __init__(self, ring: Ring, jobs: list[ScheduledJob], number: int, decoder: Decoder) -> None:
        self._ring, self._decoder = ring, decoder
        self._requests = [WatchedRequest(scheduled, number, decoder, ring) for scheduled in jobs]
        self._step_batches: list[_StepBatch] = []
        self._clock = _Clock(decoder.embedding.is_cuda)
        self._is_timed = any(each.watching.wanting(pb.RECORD_KIND_STEP) for each in self._requests)
        self._is_armed = self._is_finished = False
        self._note_time()

    def after_vision(self) -> None:
        self._note_time()

    def before_decoder(self, rows: int) -> None:
        try:
            self._ring.begin_step()
            self._post_step_batches()
            tables = TapTables.blank(len(self._decoder.layers), rows)
            for reader, request in enumerate(self._requests):
                request.aim_taps(tables, reader)
            if tables.sites[:, 0].any():
                self._ring.arm(tables)
            self._is_armed = True
        except Exception as error:
            self._fail(error)
        self._note_time()

    def after_decoder(
        self, done: Pass, vision: list[pb.Execution], execution: pb.Execution
    ) -> None:
        if not self._is_armed:
            return
        self._note_time()
        rows = sum(piece.length for piece in done.step)
        for batch in self._step_batches:
            batch.record.step_report.MergeFrom(
                pb.StepReport(rows=rows, execution=execution, vision=vision)
            )
        try:
            if any(request.wants_skipped_rows for request in self._requests):
                self._decoder.run_skipped_rows(done.buffers)
            for request in self._requests:
                request.finish(done)
            self._is_finished = True
        except Exception as error:
            self._fail(error)

    def __exit__(self, *exception: object) -> None:
        self._ring.end_step(has_failed=not self._is_finished)

    def _note_time(self) -> None:
        if self._is_timed:
            self._clock.note_time()

    def _post_step_batches(self) -> None:
        """A subscriber gets one record of the step, naming only the requests that it watches."""
        watched_by: dict[Subscriber, list[WatchedRequest]] = defaultdict(list)
        for request in self._requests:
            for subscriber in request.watching.wanting(pb.RECORD_KIND_STEP):
                watched_by[subscriber].append(request)
        watching: dict[tuple[WatchedRequest, ...], list[Subscriber]] = defaultdict(list)
        for subscriber, own in watched_by.items():
            watching[tuple(own)].append(subscriber)
        for requests, subscribers in watching.items():
            self._step_batches.append(batch := _StepBatch(requests, self._clock))
            self._ring.post(batch, subscribers, (0,))

    def _fail(self, error: Exception) -> None:
        fail_all(
            {each for request in self._requests for each in request.watching.subscribers}, error
        )
