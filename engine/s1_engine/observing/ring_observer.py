"""The runner's view of telemetry."""

import contextlib

from s1_engine.models.decoder import Decoder
from s1_engine.observing.attention_maps import AttentionMaps
from s1_engine.observing.ring import Ring
from s1_engine.observing.telemetry import Telemetry
from s1_engine.observing.watched_step import WatchedStep
from s1_engine.runner.decoder_passes import Pass
from s1_engine.runner.observer import Observer, StepHooks
from s1_engine.scheduler.scheduler import Batch


class RingObserver(Observer):
    def __init__(self, telemetry: Telemetry, decoder: Decoder, ring_bytes: int) -> None:
        self._idle_gate = telemetry.idle_gate
        self._ring = Ring(telemetry, len(decoder.layers), decoder.embedding.device, ring_bytes)
        self.taps = self._ring.taps

    def warm_up(self, done: Pass) -> None:
        done.decoder.lens(done.buffers.read_stream.residual)
        if layers := done.decoder.shape.attention_layers:
            maps = AttentionMaps(done, done.step)
            maps.compute(min(layers), done.buffers.outputs.new_empty(maps.num_values))

    def step(self, batch: Batch, number: int, decoder: Decoder) -> StepHooks:
        if watched := [scheduled for scheduled in batch.jobs if scheduled.job.subscribers]:
            return WatchedStep(self._ring, watched, number, decoder)
        return StepHooks()

    def awaiting_device(self) -> contextlib.AbstractContextManager[None]:
        return self._idle_gate.awaiting_device()

    def close(self) -> None:
        self._ring.close()
