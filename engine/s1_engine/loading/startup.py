"""A loaded model with all that serves it. Built on the engine thread."""

import asyncio
import dataclasses
import gc
import time
from concurrent import futures

import torch

from s1_engine.core.errors import LoadError
from s1_engine.core.messages import EngineInfo, TelemetryStats
from s1_engine.core.settings import Limits, ServedLimits, Settings
from s1_engine.core.workers import Workers
from s1_engine.inputs.tokenizer import PlainTokenizer
from s1_engine.loading.checkpoint import open_checkpoint, pick_device
from s1_engine.loading.memory import require_host_room
from s1_engine.loading.model import load_model, weight_bytes
from s1_engine.observing.idle_gate import IdleGate
from s1_engine.observing.observer import Observer
from s1_engine.observing.telemetry import Hub
from s1_engine.preprocessing import Preprocessor
from s1_engine.runner.invariance import configure_blas
from s1_engine.runner.model_runner import ModelRunner
from s1_engine.runner.sparse_attention import min_page_budget
from s1_engine.runner.step_loop import StepLoop
from s1_engine.scheduler.segments import Segment
from s1_kernels.ops import KernelMismatch

# For the 4B, the longest step takes a fraction of a second on a GPU, and many minutes on two cores.
_MAX_STEP_SECONDS = {"cuda": 60.0, "cpu": 3600.0}


class Runtime:
    def __init__(
        self,
        settings: Settings,
        hub: Hub,
        lulls: IdleGate,
        workers: Workers,
        decoders: Workers,
        engine_thread: futures.Executor,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._hub = hub
        self._device, dtype = pick_device(settings)
        self._device_name = "CPU"
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            self._device_name = torch.cuda.get_device_name()
            configure_blas()
        torch.set_grad_enabled(False)  # Like the device, this holds for the calling thread alone.

        checkpoint = open_checkpoint(settings)
        if self._device.type == "cpu":
            require_host_room(weight_bytes(checkpoint, dtype), settings.cache_mib << 20)
        family = checkpoint.family
        tokenizer = PlainTokenizer(checkpoint.tokenizer.backend_tokenizer)
        letter_ids = tokenizer.single_ids(family.prompt.letters)
        longest = min(settings.max_prompt_tokens, family.text.max_position_embeddings)
        self.names, self._family = checkpoint.names, family.config.model_type
        preambles = {
            modality: Segment(tokenizer.encode([family.prompt.preamble(modality)])[0])
            for modality in settings.modalities
        }
        self.max_step_seconds = settings.max_step_seconds or _MAX_STEP_SECONDS[self._device.type]
        given = {field.name: getattr(settings, field.name) for field in dataclasses.fields(Limits)}
        given |= {"max_prompt_tokens": longest, "max_step_seconds": self.max_step_seconds}
        most = len(letter_ids)
        given["max_options"] = settings.max_options or most
        if given["max_options"] > most:
            raise LoadError(f"max_options must be at most {most}, not {settings.max_options}")
        self.limits = ServedLimits(**given, min_page_budget=min_page_budget(preambles.values()))
        self.jobs = Preprocessor(family, tokenizer, preambles, self.limits, workers, decoders)
        try:
            model = load_model(checkpoint, letter_ids, self._device, dtype)
            loaded = time.perf_counter()
            self.shape = next(iter(model.decoders.values())).shape
            self._observer = None
            if settings.telemetry:
                num_layers, ring_bytes = (
                    len(self.shape.layer_types),
                    settings.telemetry_ring_mib << 20,
                )
                self._observer = Observer(num_layers, self._device, ring_bytes, hub.fail)
            self.executor = ModelRunner(model, settings, preambles, longest, self._observer, lulls)
            self.executor.start()
            self.runner = StepLoop(self.executor, engine_thread, loop)
            self._warm_up_seconds = time.perf_counter() - loaded
        except KernelMismatch as error:
            raise LoadError(f"{error} on the {self._device_name}; try another Triton") from error

    def close(self) -> None:
        """Gives the device's memory back, to the next server in this process or to another."""
        self.runner.close()
        self.executor.graphs.close()
        if self._observer:
            self._observer.close()
        del self.runner, self.executor, self._observer
        gc.collect()  # Programs and the buffers' owners refer to each other.
        torch.cuda.empty_cache()

    def info(self) -> EngineInfo:
        observer, subscribers = self._observer, self._hub.subscribers
        on_gpu = self._device.type == "cuda"
        return EngineInfo(
            models=self.names,
            family=self._family,
            device=str(self._device),
            device_name=self._device_name,
            device_memory_bytes=torch.cuda.memory_reserved(self._device) if on_gpu else 0,
            shape=self.shape,
            limits=self.limits,
            pinned_products=self.executor.pinned_products,
            graphs=self.executor.graphs.stats(),
            warm_up_seconds=self._warm_up_seconds,
            cache=self.executor.pool.stats,
            steps_by_rows=dict(self.executor.steps_by_rows),
            telemetry=TelemetryStats(
                subscribers=len(subscribers),
                ring_bytes=observer.recorder.held_bytes if observer else 0,
                captured_bytes=observer.captured_bytes if observer else 0,
                queued_bytes=sum(watcher.queued_bytes for watcher in subscribers),
                records=self._hub.totals.records(),
                missed_records=self._hub.totals.missed(),
            ),
        )
