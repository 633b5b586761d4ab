"""Start-up, from settings to a warm model runner. It runs on the engine thread."""

import dataclasses
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import LoadError
from s1_engine.core.messages import Question
from s1_engine.core.settings import Limits, Modality, Settings
from s1_engine.loading.calibration import read_calibration
from s1_engine.loading.checkpoint import Checkpoint
from s1_engine.loading.device import pick_device
from s1_engine.loading.fingerprint import calibrated, fingerprinting
from s1_engine.loading.memory import require_host_room
from s1_engine.loading.model import load_weights, weight_bytes, weights_names
from s1_engine.observing.ring_observer import RingObserver
from s1_engine.observing.telemetry import Telemetry
from s1_engine.runner.invariance import configure_blas
from s1_engine.runner.model_runner import Model, ModelRunner
from s1_engine.runner.observer import Observer
from s1_engine.runner.resizing import Resizer, resizer_for
from s1_engine.runner.sparse_attention import min_page_budget
from s1_engine.scheduler.segments import Segment
from s1_kernels.ops import KernelMismatch

logger = logging.getLogger(__name__)

_DEFAULT_MAX_PROMPT_TOKENS = 65_536
# For the 4B, the longest step takes a fraction of a second on a GPU, and many minutes on two cores.
_MAX_STEP_SECONDS = {"cuda": 60.0, "cpu": 3600.0}


class Route(NamedTuple):
    """Says what serves the requests of one modality."""

    model_name: str
    weights: str
    preamble: Segment | None


class Frontend:
    """The part of a model that is used on the host, before and after its steps."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, device_type: str) -> None:
        self.format = format = checkpoint.format
        self.temperatures: dict[str, float] = {}  # A calibration's are here, by question type.
        self.vision = checkpoint.vision
        self.resizer = Resizer(self.vision) if self.vision else None
        self.routes: dict[Modality, Route] = {}
        self.preambles: dict[Segment, str] = {}  # Maps each to the weights that compute it.
        for modality, weights in weights_names(checkpoint).items():
            [(ids, *_)] = format.tokenizer.encode([format.preamble(modality)])
            if preamble := Segment(ids) if ids else None:
                self.preambles[preamble] = weights
            self.routes[modality] = Route(checkpoint.names[modality], weights, preamble)

        if (max_options := settings.max_options or format.max_options) > format.max_options:
            most = f"{format.max_options} in the {checkpoint.format_name} format"
            raise LoadError(f"max_options must be at most {most}, not {max_options}")
        context = checkpoint.architecture.config.max_position_embeddings
        bounds = [*filter(None, (settings.max_prompt_tokens, format.max_prompt_tokens))]
        limits = {field.name: getattr(settings, field.name) for field in dataclasses.fields(Limits)}
        limits |= {
            "max_options": max_options,
            "max_prompt_tokens": min(context, *bounds or [_DEFAULT_MAX_PROMPT_TOKENS]),
            "max_step_seconds": settings.max_step_seconds or _MAX_STEP_SECONDS[device_type],
            "min_page_budget": min_page_budget(self.preambles),
            "max_images": format.max_images if self.vision else 0,
            "max_state_tokens": format.max_state_tokens,
        }
        self.limits = pb.Limits(max_pixels=checkpoint.max_pixels, **limits)

    def logits(self, question: Question, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Answers and lenses are both read through this."""
        return self.format.logits(question, outputs) / self.temperatures.get(question.type, 1)


class LoadedModel:
    def __init__(self, settings: Settings, telemetry: Telemetry) -> None:
        calibration = read_calibration(Path(settings.calibration)) if settings.calibration else None
        self._device, dtype = pick_device(settings)
        device_name = "CPU"
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            device_name = torch.cuda.get_device_name()
            configure_blas()
        torch.set_grad_enabled(False)  # This and the device hold for the calling thread alone.

        checkpoint, is_fp8 = Checkpoint(settings), settings.quantize == "fp8"
        if self._device.type == "cpu":
            require_host_room(weight_bytes(checkpoint, dtype, is_fp8), settings.cache_mib << 20)
        self.frontend = frontend = Frontend(checkpoint, settings, self._device.type)
        with fingerprinting(checkpoint, self._device, dtype) as fingerprint:
            decoders, tower = load_weights(checkpoint, self._device, dtype, is_fp8)
            self.fingerprint = fingerprint()
        if calibration:
            self._calibrate(calibration, f"{settings.calibration}")
        loaded, first = time.perf_counter(), next(iter(decoders.values()))
        self.shape = first.shape
        model = Model(
            decoders,
            tower,
            frontend.preambles,
            max_image_tokens=frontend.vision.max_image_tokens if frontend.vision else 0,
            max_prompt_tokens=frontend.limits.max_prompt_tokens,
            max_step_reads=frontend.format.max_step_reads,
        )
        observer = Observer()
        if settings.telemetry:
            observer = RingObserver(telemetry, model, settings.telemetry_ring_mib << 20)
        self.runner = ModelRunner(model, settings, observer)
        if (fitting := self.runner.kv_cache.max_prompt_tokens) < model.max_prompt_tokens:
            frontend.limits.max_prompt_tokens = fitting
            cause = f"the GPU's free memory does not hold {model.max_prompt_tokens:,}"
            logger.warning("prompts are limited to %s tokens, since %s", f"{fitting:,}", cause)
        try:
            self.runner.start()
        except KernelMismatch as error:
            raise LoadError(f"{error} on the {device_name}; try another Triton") from error
        if frontend.vision:
            frontend.resizer = resizer_for(frontend.vision, self._device)
        self._constant_info = pb.GetServerInfoResponse(
            models={str(modality): name for modality, name in checkpoint.names.items()},
            format=checkpoint.format_name,
            model_names=checkpoint.aliases,
            fingerprint=self.fingerprint,
            random_weights=settings.random_weights,
            device=str(self._device),
            device_name=device_name,
            dtype=self.shape.dtype,
            quantization=settings.quantize,
            calibration=calibration,
            layer_types=self.shape.layer_types,
            hidden_size=self.shape.width,
            limits=frontend.limits,
            pinned_products=self.runner.pinned_matmuls,
            warm_up_seconds=time.perf_counter() - loaded,
        )

    def _calibrate(self, calibration: pb.Calibration, file: str) -> None:
        if calibration.base_fingerprint != self.fingerprint:
            raise LoadError(
                f"{file} was fitted for other weights or settings: its fingerprint is "
                f"{calibration.base_fingerprint}, and this model's is {self.fingerprint}"
            )
        self.frontend.temperatures = dict(calibration.temperatures)
        self.fingerprint = calibrated(self.fingerprint, calibration.temperatures)

    def info(self, telemetry: pb.TelemetryInfo) -> pb.GetServerInfoResponse:
        """Any thread may call this, since protobuf holds the GIL while it copies a message."""
        on_gpu = self._device.type == "cuda"
        info = pb.GetServerInfoResponse(
            device_memory_bytes=torch.cuda.memory_reserved(self._device) if on_gpu else 0,
            graphs=self.runner.graphs.stats,
            cache=self.runner.kv_cache.manager.stats,
            steps={"by_rows": dict(self.runner.steps_by_rows), "rows": self.runner.computed_tokens},
            telemetry=telemetry,
        )
        info.MergeFrom(self._constant_info)
        return info
