"""What the engine takes and returns. `protos/s1/v1/decision.proto` documents the fields."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from s1_engine.settings import Limits, Modality


@dataclass(frozen=True)
class Option:
    id: str
    label: str = ""
    role: str = ""
    action: str = ""
    entity_id: str = ""


@dataclass(frozen=True)
class Question:
    id: str
    goal: str
    options: tuple[Option, ...]


@dataclass(frozen=True)
class Request:
    questions: tuple[Question, ...]
    image: bytes = b""
    text: str = ""
    app: str = ""
    task_family: str = ""
    id: str = ""

    @property
    def modality(self) -> Modality:
        return "image" if self.image else "text"


class Size(NamedTuple):
    width: int
    height: int


class EagerReason(StrEnum):
    DISABLED = auto()
    NO_CUDA = auto()
    TOO_MANY_TOKENS = auto()
    TOO_FEW_USES = auto()
    CACHE_FULL = auto()
    MEMORY_BUDGET = auto()
    CAPTURE_FAILED = auto()
    GATE_FAILED = auto()


@dataclass(frozen=True)
class Execution:
    layout: str
    mode: str  # "eager", or a GraphMode
    eager_reason: EagerReason | None


@dataclass(frozen=True)
class Answer:
    question_id: str
    choice: str
    probabilities: dict[str, float]
    logits: dict[str, float]
    confidence: float


@dataclass(frozen=True)
class Prediction:
    model: str
    answers: list[Answer]
    prompt_tokens: int
    computed_tokens: int
    image_sent: Size | None
    image_seen: Size | None
    executions: list[Execution]
    prepare_ms: float
    queue_ms: float
    model_ms: float


@dataclass(frozen=True)
class GraphStats:
    layouts: tuple[str, ...]
    memory_bytes: int
    captures: int
    capture_seconds: float
    evictions: int
    gate_failures: int
    replays: int
    eager_runs: dict[str, int]


@dataclass(frozen=True)
class EngineInfo:
    models: dict[Modality, str]
    device: str
    device_name: str
    dtype: str
    limits: Limits
    pinned_products: list[str]
    graphs: GraphStats
