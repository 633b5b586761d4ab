"""The engine's start-up settings, and the limits that it enforces on requests.

Each field is also a flag of `s1 serve` and an `S1_` environment variable, and its docstring is the
flag's help. An integer is at least 1, unless its metadata gives another "min".
"""

import math
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from s1_engine.core.errors import LoadError

Modality = Literal["image", "text"]
DType = Literal["float32", "bfloat16"]
GraphMode = Literal["whole", "segmented"]

MODALITIES: tuple[Modality, ...] = get_args(Modality)


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """These choose what to load, and on which device."""

    model: str | Path = "cua-s1"
    """cua-s1, smolvlm (a small model for trying the server), a hub id[@revision] or a folder."""
    adapter: str | Path | None = None
    """A hub id or folder that holds one LoRA adapter, or text/ and multimodal/."""
    format: str | None = None
    """The decision format, such as chat or cua. By default, the one that the checkpoint names."""
    random_weights: bool = False
    """Draw seeded weights from the configuration files. The answers then mean nothing."""
    modality: Modality | None = None
    """Load and serve only this kind of screen. By default, all that the model takes."""
    device: str | None = None
    """cpu, cuda or cuda:N. By default, a GPU if there is one."""
    dtype: DType | None = None
    """By default, bfloat16 on a GPU and float32 on a CPU."""
    quantize: Literal["fp8"] | None = None
    """Run the decoder's matmuls in FP8: faster and smaller, but some answers change."""
    max_pixels: int | None = None
    """Scale larger images down to this area. By default, 2097152 or the model's own if less."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """A limit has the same name as a flag, in `GetServerInfo` and in error messages."""

    # gRPC sets the maximum of the first, and Pillow that of the second.
    max_message_bytes: int = field(default=32 << 20, metadata={"max": 2**31 - 1})
    """The size of one request."""
    max_sent_pixels: int = field(default=64_000_000, metadata={"max": 178_956_970})
    """The area of an image before it is scaled down."""
    max_text_bytes: int = 1 << 20
    """The size of all text in a request."""
    max_expanded_text_bytes: int = 4 << 20
    """The size of what a format makes of a small request, by repeating or indenting its text."""
    max_prompt_tokens: int | None = None
    """The length of one question's prompt. By default, the format's or 65536, if that fits."""
    max_request_tokens: int = 1 << 20
    """The tokens that one request would compute with an empty cache."""
    max_questions: int = 256
    """The questions in a request."""
    max_options: int | None = None
    """The options in a question. By default, the most that the decision format allows."""
    max_capture_bytes: int = 4 << 20  # A gRPC client accepts no more by default.
    """The size of a response that carries a capture."""
    max_queued_requests: int = 256
    """The requests that have arrived and are not yet answered. As many may be arriving."""
    max_queued_bytes: int = 1 << 30
    """The total size of the queued requests."""
    max_subscribers: int = 64
    """The open streams of telemetry records."""
    max_step_seconds: float | None = None
    """Exit if a step takes longer than this. By default, 60 on a GPU and 3600 on a CPU."""


@dataclass(frozen=True, kw_only=True)
class GraphBounds:
    """These bound the cache of CUDA graphs."""

    graph_max_shapes: int = 96
    """The most CUDA graph layouts to keep."""
    graph_max_memory_mib: int = 1024
    """The size of the memory pool that all graphs share."""
    graph_max_tokens: int = 4096
    """Run steps of more tokens than this eagerly."""
    graph_min_uses: int = 2
    """Capture a layout while serving once it has this many recent uses."""


@dataclass(frozen=True, kw_only=True)
class Settings(GraphBounds, Limits, ModelSettings):
    """Everything that configures an engine. A bad value raises `LoadError`."""

    calibration: str | Path | None = None
    """A file of temperatures that `s1 eval --save-calibration` has fitted for these weights."""
    graph: bool = True
    """Use CUDA graphs on a GPU."""
    graph_mode: GraphMode = "whole"
    """Capture a whole step, or leave its attention layers eager."""
    cache_mib: int = field(default=2048, metadata={"min": 0})
    """Device memory for caching screens between requests. 0 caches none."""
    telemetry: bool = True
    """Serve StreamRecords and requests' captures."""
    record_inputs: bool = False
    """Let watchers ask for every request's state, images, questions and options."""
    telemetry_ring_mib: int = 256
    """Device memory for records on their way to the host."""
    telemetry_queue_mib: int = 256
    """Host memory for each subscriber's unread records."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            _check(setting, getattr(self, setting.name))
        if self.record_inputs and not self.telemetry:
            raise LoadError("record_inputs needs telemetry, which is off")


def _check(setting: Field[Any], value: object) -> None:
    name, types = setting.name, (setting.type, *get_args(setting.type))
    choices = [choice for t in types if get_origin(t) is Literal for choice in get_args(t)]
    if choices and value not in (setting.default, *choices):
        raise LoadError(f"{name} must be {' or '.join(choices)}, not {value!r}")
    if value == "":  # An unset shell variable must not pass for "no adapter".
        raise LoadError(f"{name} is empty")
    if float in types and isinstance(value, int | float) and not 0 < value < math.inf:
        raise LoadError(f"{name} must be positive, not {value}")
    if type(value) is int and value < (minimum := setting.metadata.get("min", 1)):
        raise LoadError(f"{name} must be at least {minimum}, not {value}")
    if type(value) is int and value > (maximum := setting.metadata.get("max", 2**63 - 1)):
        raise LoadError(f"{name} must be at most {maximum}, not {value}")
