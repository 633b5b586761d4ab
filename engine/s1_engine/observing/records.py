"""What a subscriber receives. `protos/s1/v1/decision.proto` documents the fields."""

from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np

from s1_engine.core.messages import Execution, LayerType, Prediction, RecordKind


class StepReport(NamedTuple):
    rows: int
    request_ids: list[str]
    execution: Execution
    vision: list[Execution]
    gpu_ms: float = 0.0
    vision_ms: float = 0.0


class GapReason(StrEnum):
    QUEUE_FULL = auto()
    RING_FULL = auto()
    STEP_FAILED = auto()


class Gap(NamedTuple):
    missed_by_kind: dict[RecordKind, int]
    first_step: int
    last_step: int
    reasons: set[GapReason]


class Origin(NamedTuple):
    step: int
    unix_micros: int
    request_id: str


class Record(NamedTuple):
    sequence: int
    kind: RecordKind
    origin: Origin
    body: StepReport | Prediction | Gap


class Tensors(NamedTuple):
    """Hidden states or attention maps."""

    dtype: str
    shape: tuple[int, ...]  # Each layer's tensor has this shape.
    data: np.ndarray  # uint8 [layers, bytes]
    characters: np.ndarray | None = None  # [tokens, 2], for the attention map of a text


class LayerStats(NamedTuple):
    layer_types: list[LayerType]
    norms: list[float]
    max_abs: list[float]
    non_finite: list[int]


class LogitLenses(NamedTuple):
    option_ids: list[str]
    probabilities: list[list[float]]  # [layers, options]


LayerBody = Tensors | LayerStats | LogitLenses


class LayerRecords(NamedTuple):
    """Holds a record for each layer in columns, since an object for each is slow to send."""

    sequence: int  # This is the first record's number.
    kind: RecordKind
    origin: Origin
    body: LayerBody
    question_id: str
    tokens: range
    layers: list[int]


Records = Record | LayerRecords
