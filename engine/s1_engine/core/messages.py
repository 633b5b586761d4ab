"""What the engine takes and returns. `protos/s1/v1/decision.proto` documents the fields."""

import functools
from dataclasses import dataclass
from enum import IntEnum, StrEnum, auto
from typing import NamedTuple

from s1_engine.core.settings import Modality, ServedLimits


class Option(NamedTuple):
    id: str
    label: str = ""
    role: str = ""
    action: str = ""
    entity_id: str = ""


class Question(NamedTuple):
    id: str
    goal: str
    options: tuple[Option, ...]


class RecordKind(StrEnum):
    STEP = auto()
    DECISION = auto()
    HIDDEN_STATE = auto()
    LAYER_STATS = auto()
    LOGIT_LENS = auto()
    ATTENTION_MAP = auto()
    GAP = auto()


class Rows(IntEnum):
    """Each value is also the index of a set of rows in the taps' tables."""

    ANSWER = 0
    QUESTION = 1
    ALL = 2


@dataclass(frozen=True)
class Selection:
    """Says which records a subscriber wants of a request."""

    kinds: frozenset[RecordKind]
    layers: frozenset[int]
    rows: Rows

    @property
    def has_state_rows(self) -> bool:
        by_row = {RecordKind.HIDDEN_STATE, RecordKind.LAYER_STATS}
        return self.rows is Rows.ALL and bool(self.kinds & by_row)

    def rows_of(self, kind: RecordKind) -> Rows:
        is_about_answer = kind in (RecordKind.LOGIT_LENS, RecordKind.ATTENTION_MAP)
        return Rows.ANSWER if is_about_answer else self.rows

    def layers_of(self, kind: RecordKind, shape: "ModelShape") -> frozenset[int]:
        is_map = kind is RecordKind.ATTENTION_MAP
        return self.layers & shape.attention_layers if is_map else self.layers


class Subscription(NamedTuple):
    selection: Selection
    request_id_prefix: str
    sample_rate: float


class PageScorer(StrEnum):
    MEAN_KEY = auto()
    QUEST = auto()


class Sparsity(NamedTuple):
    page_budget: int
    page_scorer: PageScorer
    dense_questions: bool = False


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True)
class Request:
    questions: tuple[Question, ...]
    image: bytes = b""
    text: str = ""
    app: str = ""
    task_family: str = ""
    id: str = ""
    capture: Selection | None = None
    sparsity: Sparsity | None = None
    skip_cache: bool = False
    rgb_size: Size | None = None
    tenant: str = ""  # Tenants share no cached work.

    @property
    def modality(self) -> Modality:
        return "image" if self.image else "text"


class EagerReason(StrEnum):
    DISABLED = auto()
    NO_CUDA = auto()
    TOO_MANY_TOKENS = auto()
    TOO_FEW_USES = auto()
    CACHE_FULL = auto()
    MEMORY_BUDGET = auto()
    CAPTURE_FAILED = auto()
    GATE_FAILED = auto()
    SPARSE_ATTENTION = auto()


@dataclass(frozen=True)
class Execution:
    layout: str
    mode: str  # This is "eager" or a GraphMode.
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
    request_id: str
    model: str
    answers: list[Answer]
    prompt_tokens: int
    computed_tokens: int
    image_sent: Size | None
    image_seen: Size | None
    executions: list[Execution]
    sparsity: Sparsity | None  # It is None if no page was left out.
    exact_page_budget: int
    prepare_ms: float
    queue_ms: float
    model_ms: float
    total_ms: float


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


class CacheStats(NamedTuple):
    states: int
    bytes: int
    hits: int
    misses: int
    evictions: int


class LayerType(StrEnum):
    ATTENTION = auto()
    DELTANET = auto()


@dataclass(frozen=True)
class ModelShape:
    layer_types: tuple[LayerType, ...]
    width: int
    dtype: str
    row_bytes: int  # The size of one token's hidden state.

    @functools.cached_property
    def attention_layers(self) -> frozenset[int]:
        types = enumerate(self.layer_types)
        return frozenset(layer for layer, kind in types if kind is LayerType.ATTENTION)


@dataclass(frozen=True)
class TelemetryStats:
    subscribers: int
    ring_bytes: int
    captured_bytes: int
    queued_bytes: int
    records: dict[str, int]  # The key is the kind.
    missed_records: dict[str, int]  # The key is the reason.


@dataclass(frozen=True)
class EngineInfo:
    models: dict[Modality, str]
    format: str
    alias: str  # A request may name any model of this format so.
    device: str
    device_name: str
    device_memory_bytes: int
    shape: ModelShape
    limits: ServedLimits
    pinned_products: list[str]
    graphs: GraphStats
    cache: CacheStats
    steps_by_rows: dict[int, int]
    telemetry: TelemetryStats
    warm_up_seconds: float
