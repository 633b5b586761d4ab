"""What the engine is told at start-up, and the limits that it holds requests to."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from s1_engine.core.errors import LoadError

Modality = Literal["image", "text"]
DType = Literal["float32", "bfloat16"]
GraphMode = Literal["whole", "segmented"]

MODALITIES: tuple[Modality, ...] = get_args(Modality)
_LEAST = {"cache_mib": 0}
_MOST = {
    "max_message_bytes": 2**31 - 1,  # gRPC's own.
    "max_sent_pixels": 178_956_970,  # Pillow's own.
}


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Each has the same name as a flag, in `GetServerInfo` and in refusals."""

    max_message_bytes: int = 32 << 20
    max_sent_pixels: int = 64_000_000
    max_text_bytes: int = 1 << 20
    max_expanded_text_bytes: int = 4 << 20
    max_prompt_tokens: int = 65_536
    max_request_tokens: int = 1 << 20
    max_questions: int = 256
    max_options: int | None = None
    max_capture_bytes: int = 4 << 20  # What a gRPC client accepts by default.
    max_queued_requests: int = 256
    max_queued_bytes: int = 1 << 30
    max_subscribers: int = 64
    max_step_seconds: float | None = None  # None depends on the device.


@dataclass(frozen=True, kw_only=True)
class Settings(Limits):
    """One field for each model, cache, graph, telemetry and limit flag of `s1 serve`."""

    model: str | Path = "cua-s1"
    adapter: str | Path | None = None
    format: str | None = None  # None takes the one that the checkpoint names.
    random_weights: bool = False
    modality: Modality | None = None  # None serves both.
    device: str | None = None  # None takes a GPU if there is one.
    dtype: DType | None = None  # None is bfloat16 on a GPU and float32 on a CPU.
    max_pixels: int = 2_097_152
    cache_mib: int = 2048
    graph: bool = True
    graph_mode: GraphMode = "whole"
    graph_max_shapes: int = 64
    graph_max_memory_mib: int = 1024
    graph_max_tokens: int = 2048
    graph_min_uses: int = 2
    telemetry: bool = True
    telemetry_ring_mib: int = 256
    telemetry_queue_mib: int = 256

    def __post_init__(self) -> None:
        for name, choices in (
            ("modality", (None, *MODALITIES)),
            ("dtype", (None, *get_args(DType))),
            ("graph_mode", get_args(GraphMode)),
        ):
            if getattr(self, name) not in choices:
                listed = " or ".join(filter(None, choices))
                raise LoadError(f"{name} must be {listed}, not {getattr(self, name)!r}")
        for name, value in vars(self).items():
            if value == "":  # An unset shell variable must not pass for "no adapter".
                raise LoadError(f"{name} is empty")
            if type(value) is int and value < (least := _LEAST.get(name, 1)):
                raise LoadError(f"{name} must be at least {least}, not {value}")
            if type(value) is int and value > (most := _MOST.get(name, 2**63 - 1)):
                raise LoadError(f"{name} must be at most {most}, not {value}")
        if self.max_step_seconds is not None and not 0 < self.max_step_seconds < math.inf:
            raise LoadError(f"max_step_seconds must be positive, not {self.max_step_seconds}")

    @property
    def modalities(self) -> tuple[Modality, ...]:
        return (self.modality,) if self.modality else MODALITIES


@dataclass(frozen=True, kw_only=True)
class ServedLimits(Limits):
    """The limits as they hold for a loaded model on its device."""

    max_options: int
    max_step_seconds: float
    min_page_budget: int  # Depends on the length of the preambles.
