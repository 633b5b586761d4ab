from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PageScorer(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PAGE_SCORER_UNSPECIFIED: _ClassVar[PageScorer]
    PAGE_SCORER_MEAN_KEY: _ClassVar[PageScorer]
    PAGE_SCORER_QUEST: _ClassVar[PageScorer]

class ExecutionMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    EXECUTION_MODE_UNSPECIFIED: _ClassVar[ExecutionMode]
    EXECUTION_MODE_EAGER: _ClassVar[ExecutionMode]
    EXECUTION_MODE_SEGMENTED: _ClassVar[ExecutionMode]
    EXECUTION_MODE_WHOLE: _ClassVar[ExecutionMode]

class EagerReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    EAGER_REASON_UNSPECIFIED: _ClassVar[EagerReason]
    EAGER_REASON_DISABLED: _ClassVar[EagerReason]
    EAGER_REASON_NO_CUDA: _ClassVar[EagerReason]
    EAGER_REASON_TOO_MANY_TOKENS: _ClassVar[EagerReason]
    EAGER_REASON_TOO_FEW_USES: _ClassVar[EagerReason]
    EAGER_REASON_CACHE_FULL: _ClassVar[EagerReason]
    EAGER_REASON_MEMORY_BUDGET: _ClassVar[EagerReason]
    EAGER_REASON_CAPTURE_FAILED: _ClassVar[EagerReason]
    EAGER_REASON_GATE_FAILED: _ClassVar[EagerReason]
    EAGER_REASON_SPARSE_ATTENTION: _ClassVar[EagerReason]

class RecordKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RECORD_KIND_UNSPECIFIED: _ClassVar[RecordKind]
    RECORD_KIND_STEP: _ClassVar[RecordKind]
    RECORD_KIND_DECISION: _ClassVar[RecordKind]
    RECORD_KIND_HIDDEN_STATE: _ClassVar[RecordKind]
    RECORD_KIND_LAYER_STATS: _ClassVar[RecordKind]
    RECORD_KIND_LOGIT_LENS: _ClassVar[RecordKind]
    RECORD_KIND_GAP: _ClassVar[RecordKind]
    RECORD_KIND_ATTENTION_MAP: _ClassVar[RecordKind]
    RECORD_KIND_REQUEST: _ClassVar[RecordKind]

class Rows(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROWS_UNSPECIFIED: _ClassVar[Rows]
    ROWS_ANSWER: _ClassVar[Rows]
    ROWS_QUESTION: _ClassVar[Rows]
    ROWS_ALL: _ClassVar[Rows]

class LayerType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LAYER_TYPE_UNSPECIFIED: _ClassVar[LayerType]
    LAYER_TYPE_ATTENTION: _ClassVar[LayerType]
    LAYER_TYPE_DELTANET: _ClassVar[LayerType]

class GapReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    GAP_REASON_UNSPECIFIED: _ClassVar[GapReason]
    GAP_REASON_QUEUE_FULL: _ClassVar[GapReason]
    GAP_REASON_RING_FULL: _ClassVar[GapReason]
    GAP_REASON_STEP_FAILED: _ClassVar[GapReason]
    GAP_REASON_REPLICA_LOST: _ClassVar[GapReason]
    GAP_REASON_DISCONNECTED: _ClassVar[GapReason]
    GAP_REASON_TOO_LARGE: _ClassVar[GapReason]
PAGE_SCORER_UNSPECIFIED: PageScorer
PAGE_SCORER_MEAN_KEY: PageScorer
PAGE_SCORER_QUEST: PageScorer
EXECUTION_MODE_UNSPECIFIED: ExecutionMode
EXECUTION_MODE_EAGER: ExecutionMode
EXECUTION_MODE_SEGMENTED: ExecutionMode
EXECUTION_MODE_WHOLE: ExecutionMode
EAGER_REASON_UNSPECIFIED: EagerReason
EAGER_REASON_DISABLED: EagerReason
EAGER_REASON_NO_CUDA: EagerReason
EAGER_REASON_TOO_MANY_TOKENS: EagerReason
EAGER_REASON_TOO_FEW_USES: EagerReason
EAGER_REASON_CACHE_FULL: EagerReason
EAGER_REASON_MEMORY_BUDGET: EagerReason
EAGER_REASON_CAPTURE_FAILED: EagerReason
EAGER_REASON_GATE_FAILED: EagerReason
EAGER_REASON_SPARSE_ATTENTION: EagerReason
RECORD_KIND_UNSPECIFIED: RecordKind
RECORD_KIND_STEP: RecordKind
RECORD_KIND_DECISION: RecordKind
RECORD_KIND_HIDDEN_STATE: RecordKind
RECORD_KIND_LAYER_STATS: RecordKind
RECORD_KIND_LOGIT_LENS: RecordKind
RECORD_KIND_GAP: RecordKind
RECORD_KIND_ATTENTION_MAP: RecordKind
RECORD_KIND_REQUEST: RecordKind
ROWS_UNSPECIFIED: Rows
ROWS_ANSWER: Rows
ROWS_QUESTION: Rows
ROWS_ALL: Rows
LAYER_TYPE_UNSPECIFIED: LayerType
LAYER_TYPE_ATTENTION: LayerType
LAYER_TYPE_DELTANET: LayerType
GAP_REASON_UNSPECIFIED: GapReason
GAP_REASON_QUEUE_FULL: GapReason
GAP_REASON_RING_FULL: GapReason
GAP_REASON_STEP_FAILED: GapReason
GAP_REASON_REPLICA_LOST: GapReason
GAP_REASON_DISCONNECTED: GapReason
GAP_REASON_TOO_LARGE: GapReason

class PredictRequest(_message.Message):
    __slots__ = ("request_id", "image", "text", "questions", "app", "task_family", "skip_cache", "capture", "page_budget", "page_scorer", "dense_questions", "rgb_size", "images", "state_json", "tags")
    class TagsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    QUESTIONS_FIELD_NUMBER: _ClassVar[int]
    APP_FIELD_NUMBER: _ClassVar[int]
    TASK_FAMILY_FIELD_NUMBER: _ClassVar[int]
    SKIP_CACHE_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    PAGE_BUDGET_FIELD_NUMBER: _ClassVar[int]
    PAGE_SCORER_FIELD_NUMBER: _ClassVar[int]
    DENSE_QUESTIONS_FIELD_NUMBER: _ClassVar[int]
    RGB_SIZE_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    STATE_JSON_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    image: bytes
    text: str
    questions: _containers.RepeatedCompositeFieldContainer[Question]
    app: str
    task_family: str
    skip_cache: bool
    capture: Capture
    page_budget: int
    page_scorer: PageScorer
    dense_questions: bool
    rgb_size: ImageSize
    images: _containers.RepeatedCompositeFieldContainer[Image]
    state_json: str
    tags: _containers.ScalarMap[str, str]
    def __init__(self, request_id: _Optional[str] = ..., image: _Optional[bytes] = ..., text: _Optional[str] = ..., questions: _Optional[_Iterable[_Union[Question, _Mapping]]] = ..., app: _Optional[str] = ..., task_family: _Optional[str] = ..., skip_cache: _Optional[bool] = ..., capture: _Optional[_Union[Capture, _Mapping]] = ..., page_budget: _Optional[int] = ..., page_scorer: _Optional[_Union[PageScorer, str]] = ..., dense_questions: _Optional[bool] = ..., rgb_size: _Optional[_Union[ImageSize, _Mapping]] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ..., state_json: _Optional[str] = ..., tags: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("data", "rgb_size", "reference")
    DATA_FIELD_NUMBER: _ClassVar[int]
    RGB_SIZE_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    rgb_size: ImageSize
    reference: str
    def __init__(self, data: _Optional[bytes] = ..., rgb_size: _Optional[_Union[ImageSize, _Mapping]] = ..., reference: _Optional[str] = ...) -> None: ...

class SparseAttention(_message.Message):
    __slots__ = ("page_budget", "page_scorer", "dense_questions", "exact_page_budget")
    PAGE_BUDGET_FIELD_NUMBER: _ClassVar[int]
    PAGE_SCORER_FIELD_NUMBER: _ClassVar[int]
    DENSE_QUESTIONS_FIELD_NUMBER: _ClassVar[int]
    EXACT_PAGE_BUDGET_FIELD_NUMBER: _ClassVar[int]
    page_budget: int
    page_scorer: PageScorer
    dense_questions: bool
    exact_page_budget: int
    def __init__(self, page_budget: _Optional[int] = ..., page_scorer: _Optional[_Union[PageScorer, str]] = ..., dense_questions: _Optional[bool] = ..., exact_page_budget: _Optional[int] = ...) -> None: ...

class Question(_message.Message):
    __slots__ = ("id", "goal", "options", "type", "goal_json")
    ID_FIELD_NUMBER: _ClassVar[int]
    GOAL_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    GOAL_JSON_FIELD_NUMBER: _ClassVar[int]
    id: str
    goal: str
    options: _containers.RepeatedCompositeFieldContainer[Option]
    type: str
    goal_json: str
    def __init__(self, id: _Optional[str] = ..., goal: _Optional[str] = ..., options: _Optional[_Iterable[_Union[Option, _Mapping]]] = ..., type: _Optional[str] = ..., goal_json: _Optional[str] = ...) -> None: ...

class Option(_message.Message):
    __slots__ = ("id", "label", "role", "action", "entity_id", "element_id", "label_json")
    ID_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    ENTITY_ID_FIELD_NUMBER: _ClassVar[int]
    ELEMENT_ID_FIELD_NUMBER: _ClassVar[int]
    LABEL_JSON_FIELD_NUMBER: _ClassVar[int]
    id: str
    label: str
    role: str
    action: str
    entity_id: str
    element_id: str
    label_json: str
    def __init__(self, id: _Optional[str] = ..., label: _Optional[str] = ..., role: _Optional[str] = ..., action: _Optional[str] = ..., entity_id: _Optional[str] = ..., element_id: _Optional[str] = ..., label_json: _Optional[str] = ...) -> None: ...

class PredictResponse(_message.Message):
    __slots__ = ("request_id", "model", "answers", "usage", "image_sent", "image_seen", "timing", "executions", "records", "sparse_attention", "replica", "fingerprint", "quantization")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    IMAGE_SENT_FIELD_NUMBER: _ClassVar[int]
    IMAGE_SEEN_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    EXECUTIONS_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    SPARSE_ATTENTION_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    model: str
    answers: _containers.RepeatedCompositeFieldContainer[Answer]
    usage: Usage
    image_sent: ImageSize
    image_seen: ImageSize
    timing: Timing
    executions: _containers.RepeatedCompositeFieldContainer[Execution]
    records: _containers.RepeatedCompositeFieldContainer[Record]
    sparse_attention: SparseAttention
    replica: str
    fingerprint: str
    quantization: str
    def __init__(self, request_id: _Optional[str] = ..., model: _Optional[str] = ..., answers: _Optional[_Iterable[_Union[Answer, _Mapping]]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., image_sent: _Optional[_Union[ImageSize, _Mapping]] = ..., image_seen: _Optional[_Union[ImageSize, _Mapping]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., executions: _Optional[_Iterable[_Union[Execution, _Mapping]]] = ..., records: _Optional[_Iterable[_Union[Record, _Mapping]]] = ..., sparse_attention: _Optional[_Union[SparseAttention, _Mapping]] = ..., replica: _Optional[str] = ..., fingerprint: _Optional[str] = ..., quantization: _Optional[str] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("question_id", "choice", "probabilities", "logits", "confidence", "type", "noul", "score", "elements")
    class ProbabilitiesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class LogitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    QUESTION_ID_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCE_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    NOUL_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    question_id: str
    choice: str
    probabilities: _containers.ScalarMap[str, float]
    logits: _containers.ScalarMap[str, float]
    confidence: float
    type: str
    noul: float
    score: float
    elements: _containers.RepeatedCompositeFieldContainer[ElementAnswer]
    def __init__(self, question_id: _Optional[str] = ..., choice: _Optional[str] = ..., probabilities: _Optional[_Mapping[str, float]] = ..., logits: _Optional[_Mapping[str, float]] = ..., confidence: _Optional[float] = ..., type: _Optional[str] = ..., noul: _Optional[float] = ..., score: _Optional[float] = ..., elements: _Optional[_Iterable[_Union[ElementAnswer, _Mapping]]] = ...) -> None: ...

class ElementAnswer(_message.Message):
    __slots__ = ("element_id", "choice", "probabilities", "confidence")
    class ProbabilitiesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ELEMENT_ID_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCE_FIELD_NUMBER: _ClassVar[int]
    element_id: str
    choice: str
    probabilities: _containers.ScalarMap[str, float]
    confidence: float
    def __init__(self, element_id: _Optional[str] = ..., choice: _Optional[str] = ..., probabilities: _Optional[_Mapping[str, float]] = ..., confidence: _Optional[float] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("prompt_tokens", "computed_tokens", "input_tokens")
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    prompt_tokens: int
    computed_tokens: int
    input_tokens: int
    def __init__(self, prompt_tokens: _Optional[int] = ..., computed_tokens: _Optional[int] = ..., input_tokens: _Optional[int] = ...) -> None: ...

class ImageSize(_message.Message):
    __slots__ = ("width", "height")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    width: int
    height: int
    def __init__(self, width: _Optional[int] = ..., height: _Optional[int] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("prepare_ms", "queue_ms", "model_ms", "total_ms")
    PREPARE_MS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_MS_FIELD_NUMBER: _ClassVar[int]
    MODEL_MS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_MS_FIELD_NUMBER: _ClassVar[int]
    prepare_ms: float
    queue_ms: float
    model_ms: float
    total_ms: float
    def __init__(self, prepare_ms: _Optional[float] = ..., queue_ms: _Optional[float] = ..., model_ms: _Optional[float] = ..., total_ms: _Optional[float] = ...) -> None: ...

class Execution(_message.Message):
    __slots__ = ("layout", "mode", "eager_reason")
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    EAGER_REASON_FIELD_NUMBER: _ClassVar[int]
    layout: str
    mode: ExecutionMode
    eager_reason: EagerReason
    def __init__(self, layout: _Optional[str] = ..., mode: _Optional[_Union[ExecutionMode, str]] = ..., eager_reason: _Optional[_Union[EagerReason, str]] = ...) -> None: ...

class GetServerInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ("models", "random_weights", "device", "device_name", "dtype", "limits", "graphs", "pinned_products", "layer_types", "hidden_size", "telemetry", "cache", "warm_up_seconds", "queue", "device_memory_bytes", "replicas", "format", "model_names", "steps", "fingerprint", "quantization", "calibration")
    class ModelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ReplicasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: GetServerInfoResponse
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[GetServerInfoResponse, _Mapping]] = ...) -> None: ...
    MODELS_FIELD_NUMBER: _ClassVar[int]
    RANDOM_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    GRAPHS_FIELD_NUMBER: _ClassVar[int]
    PINNED_PRODUCTS_FIELD_NUMBER: _ClassVar[int]
    LAYER_TYPES_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    TELEMETRY_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    WARM_UP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    MODEL_NAMES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    CALIBRATION_FIELD_NUMBER: _ClassVar[int]
    models: _containers.ScalarMap[str, str]
    random_weights: bool
    device: str
    device_name: str
    dtype: str
    limits: Limits
    graphs: GraphInfo
    pinned_products: _containers.RepeatedScalarFieldContainer[str]
    layer_types: _containers.RepeatedScalarFieldContainer[LayerType]
    hidden_size: int
    telemetry: TelemetryInfo
    cache: CacheInfo
    warm_up_seconds: float
    queue: QueueInfo
    device_memory_bytes: int
    replicas: _containers.MessageMap[str, GetServerInfoResponse]
    format: str
    model_names: _containers.RepeatedScalarFieldContainer[str]
    steps: StepInfo
    fingerprint: str
    quantization: str
    calibration: Calibration
    def __init__(self, models: _Optional[_Mapping[str, str]] = ..., random_weights: _Optional[bool] = ..., device: _Optional[str] = ..., device_name: _Optional[str] = ..., dtype: _Optional[str] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., graphs: _Optional[_Union[GraphInfo, _Mapping]] = ..., pinned_products: _Optional[_Iterable[str]] = ..., layer_types: _Optional[_Iterable[_Union[LayerType, str]]] = ..., hidden_size: _Optional[int] = ..., telemetry: _Optional[_Union[TelemetryInfo, _Mapping]] = ..., cache: _Optional[_Union[CacheInfo, _Mapping]] = ..., warm_up_seconds: _Optional[float] = ..., queue: _Optional[_Union[QueueInfo, _Mapping]] = ..., device_memory_bytes: _Optional[int] = ..., replicas: _Optional[_Mapping[str, GetServerInfoResponse]] = ..., format: _Optional[str] = ..., model_names: _Optional[_Iterable[str]] = ..., steps: _Optional[_Union[StepInfo, _Mapping]] = ..., fingerprint: _Optional[str] = ..., quantization: _Optional[str] = ..., calibration: _Optional[_Union[Calibration, _Mapping]] = ...) -> None: ...

class Calibration(_message.Message):
    __slots__ = ("base_fingerprint", "temperatures")
    class TemperaturesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    BASE_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURES_FIELD_NUMBER: _ClassVar[int]
    base_fingerprint: str
    temperatures: _containers.ScalarMap[str, float]
    def __init__(self, base_fingerprint: _Optional[str] = ..., temperatures: _Optional[_Mapping[str, float]] = ...) -> None: ...

class StepInfo(_message.Message):
    __slots__ = ("rows", "by_rows")
    class ByRowsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    ROWS_FIELD_NUMBER: _ClassVar[int]
    BY_ROWS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    by_rows: _containers.ScalarMap[int, int]
    def __init__(self, rows: _Optional[int] = ..., by_rows: _Optional[_Mapping[int, int]] = ...) -> None: ...

class QueueInfo(_message.Message):
    __slots__ = ("requests", "bytes", "refusals")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    requests: int
    bytes: int
    refusals: int
    def __init__(self, requests: _Optional[int] = ..., bytes: _Optional[int] = ..., refusals: _Optional[int] = ...) -> None: ...

class CacheInfo(_message.Message):
    __slots__ = ("max_mib", "states", "bytes", "hits", "misses", "evictions", "prefix_hits")
    MAX_MIB_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    HITS_FIELD_NUMBER: _ClassVar[int]
    MISSES_FIELD_NUMBER: _ClassVar[int]
    EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    PREFIX_HITS_FIELD_NUMBER: _ClassVar[int]
    max_mib: int
    states: int
    bytes: int
    hits: int
    misses: int
    evictions: int
    prefix_hits: int
    def __init__(self, max_mib: _Optional[int] = ..., states: _Optional[int] = ..., bytes: _Optional[int] = ..., hits: _Optional[int] = ..., misses: _Optional[int] = ..., evictions: _Optional[int] = ..., prefix_hits: _Optional[int] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_message_bytes", "max_questions", "max_options", "max_prompt_tokens", "max_text_bytes", "max_sent_pixels", "max_pixels", "max_queued_requests", "max_expanded_text_bytes", "max_capture_bytes", "min_page_budget", "max_request_tokens", "max_queued_bytes", "max_subscribers", "max_step_seconds", "max_images", "max_state_tokens")
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUESTIONS_FIELD_NUMBER: _ClassVar[int]
    MAX_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    MAX_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_TEXT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_SENT_PIXELS_FIELD_NUMBER: _ClassVar[int]
    MAX_PIXELS_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUED_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    MAX_EXPANDED_TEXT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_CAPTURE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MIN_PAGE_BUDGET_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUEST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_SUBSCRIBERS_FIELD_NUMBER: _ClassVar[int]
    MAX_STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MAX_IMAGES_FIELD_NUMBER: _ClassVar[int]
    MAX_STATE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    max_message_bytes: int
    max_questions: int
    max_options: int
    max_prompt_tokens: int
    max_text_bytes: int
    max_sent_pixels: int
    max_pixels: int
    max_queued_requests: int
    max_expanded_text_bytes: int
    max_capture_bytes: int
    min_page_budget: int
    max_request_tokens: int
    max_queued_bytes: int
    max_subscribers: int
    max_step_seconds: float
    max_images: int
    max_state_tokens: int
    def __init__(self, max_message_bytes: _Optional[int] = ..., max_questions: _Optional[int] = ..., max_options: _Optional[int] = ..., max_prompt_tokens: _Optional[int] = ..., max_text_bytes: _Optional[int] = ..., max_sent_pixels: _Optional[int] = ..., max_pixels: _Optional[int] = ..., max_queued_requests: _Optional[int] = ..., max_expanded_text_bytes: _Optional[int] = ..., max_capture_bytes: _Optional[int] = ..., min_page_budget: _Optional[int] = ..., max_request_tokens: _Optional[int] = ..., max_queued_bytes: _Optional[int] = ..., max_subscribers: _Optional[int] = ..., max_step_seconds: _Optional[float] = ..., max_images: _Optional[int] = ..., max_state_tokens: _Optional[int] = ...) -> None: ...

class GraphInfo(_message.Message):
    __slots__ = ("mode", "max_shapes", "max_memory_mib", "max_tokens", "min_uses", "layouts", "memory_bytes", "captures", "capture_seconds", "evictions", "gate_failures", "replays", "eager_runs")
    class EagerRunsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    MODE_FIELD_NUMBER: _ClassVar[int]
    MAX_SHAPES_FIELD_NUMBER: _ClassVar[int]
    MAX_MEMORY_MIB_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_USES_FIELD_NUMBER: _ClassVar[int]
    LAYOUTS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    CAPTURES_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    GATE_FAILURES_FIELD_NUMBER: _ClassVar[int]
    REPLAYS_FIELD_NUMBER: _ClassVar[int]
    EAGER_RUNS_FIELD_NUMBER: _ClassVar[int]
    mode: ExecutionMode
    max_shapes: int
    max_memory_mib: int
    max_tokens: int
    min_uses: int
    layouts: _containers.RepeatedScalarFieldContainer[str]
    memory_bytes: int
    captures: int
    capture_seconds: float
    evictions: int
    gate_failures: int
    replays: int
    eager_runs: _containers.ScalarMap[str, int]
    def __init__(self, mode: _Optional[_Union[ExecutionMode, str]] = ..., max_shapes: _Optional[int] = ..., max_memory_mib: _Optional[int] = ..., max_tokens: _Optional[int] = ..., min_uses: _Optional[int] = ..., layouts: _Optional[_Iterable[str]] = ..., memory_bytes: _Optional[int] = ..., captures: _Optional[int] = ..., capture_seconds: _Optional[float] = ..., evictions: _Optional[int] = ..., gate_failures: _Optional[int] = ..., replays: _Optional[int] = ..., eager_runs: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Capture(_message.Message):
    __slots__ = ("kinds", "layers", "rows")
    KINDS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    kinds: _containers.RepeatedScalarFieldContainer[RecordKind]
    layers: _containers.RepeatedScalarFieldContainer[int]
    rows: Rows
    def __init__(self, kinds: _Optional[_Iterable[_Union[RecordKind, str]]] = ..., layers: _Optional[_Iterable[int]] = ..., rows: _Optional[_Union[Rows, str]] = ...) -> None: ...

class StreamRecordsRequest(_message.Message):
    __slots__ = ("kinds", "layers", "rows", "request_id_prefix", "sample_rate")
    KINDS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_PREFIX_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_RATE_FIELD_NUMBER: _ClassVar[int]
    kinds: _containers.RepeatedScalarFieldContainer[RecordKind]
    layers: _containers.RepeatedScalarFieldContainer[int]
    rows: Rows
    request_id_prefix: str
    sample_rate: float
    def __init__(self, kinds: _Optional[_Iterable[_Union[RecordKind, str]]] = ..., layers: _Optional[_Iterable[int]] = ..., rows: _Optional[_Union[Rows, str]] = ..., request_id_prefix: _Optional[str] = ..., sample_rate: _Optional[float] = ...) -> None: ...

class StreamRecordsResponse(_message.Message):
    __slots__ = ("records",)
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    records: _containers.RepeatedCompositeFieldContainer[Record]
    def __init__(self, records: _Optional[_Iterable[_Union[Record, _Mapping]]] = ...) -> None: ...

class Record(_message.Message):
    __slots__ = ("sequence", "step", "kind", "request_id", "question_id", "layer", "token_start", "token_end", "unix_micros", "tensor", "step_report", "decision", "layer_stats", "logit_lens", "gap", "request", "char_starts", "char_ends", "replica", "prompt_index", "image_index", "fingerprint", "tags")
    class TagsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    QUESTION_ID_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    TOKEN_START_FIELD_NUMBER: _ClassVar[int]
    TOKEN_END_FIELD_NUMBER: _ClassVar[int]
    UNIX_MICROS_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    STEP_REPORT_FIELD_NUMBER: _ClassVar[int]
    DECISION_FIELD_NUMBER: _ClassVar[int]
    LAYER_STATS_FIELD_NUMBER: _ClassVar[int]
    LOGIT_LENS_FIELD_NUMBER: _ClassVar[int]
    GAP_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    CHAR_STARTS_FIELD_NUMBER: _ClassVar[int]
    CHAR_ENDS_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    PROMPT_INDEX_FIELD_NUMBER: _ClassVar[int]
    IMAGE_INDEX_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    step: int
    kind: RecordKind
    request_id: str
    question_id: str
    layer: int
    token_start: int
    token_end: int
    unix_micros: int
    tensor: Tensor
    step_report: StepReport
    decision: Decision
    layer_stats: LayerStats
    logit_lens: LogitLens
    gap: Gap
    request: PredictRequest
    char_starts: _containers.RepeatedScalarFieldContainer[int]
    char_ends: _containers.RepeatedScalarFieldContainer[int]
    replica: str
    prompt_index: int
    image_index: int
    fingerprint: str
    tags: _containers.ScalarMap[str, str]
    def __init__(self, sequence: _Optional[int] = ..., step: _Optional[int] = ..., kind: _Optional[_Union[RecordKind, str]] = ..., request_id: _Optional[str] = ..., question_id: _Optional[str] = ..., layer: _Optional[int] = ..., token_start: _Optional[int] = ..., token_end: _Optional[int] = ..., unix_micros: _Optional[int] = ..., tensor: _Optional[_Union[Tensor, _Mapping]] = ..., step_report: _Optional[_Union[StepReport, _Mapping]] = ..., decision: _Optional[_Union[Decision, _Mapping]] = ..., layer_stats: _Optional[_Union[LayerStats, _Mapping]] = ..., logit_lens: _Optional[_Union[LogitLens, _Mapping]] = ..., gap: _Optional[_Union[Gap, _Mapping]] = ..., request: _Optional[_Union[PredictRequest, _Mapping]] = ..., char_starts: _Optional[_Iterable[int]] = ..., char_ends: _Optional[_Iterable[int]] = ..., replica: _Optional[str] = ..., prompt_index: _Optional[int] = ..., image_index: _Optional[int] = ..., fingerprint: _Optional[str] = ..., tags: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data", "offset", "total_bytes")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    offset: int
    total_bytes: int
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., offset: _Optional[int] = ..., total_bytes: _Optional[int] = ...) -> None: ...

class StepReport(_message.Message):
    __slots__ = ("rows", "request_ids", "execution", "vision", "gpu_ms", "vision_ms")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    VISION_FIELD_NUMBER: _ClassVar[int]
    GPU_MS_FIELD_NUMBER: _ClassVar[int]
    VISION_MS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    request_ids: _containers.RepeatedScalarFieldContainer[str]
    execution: Execution
    vision: _containers.RepeatedCompositeFieldContainer[Execution]
    gpu_ms: float
    vision_ms: float
    def __init__(self, rows: _Optional[int] = ..., request_ids: _Optional[_Iterable[str]] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., vision: _Optional[_Iterable[_Union[Execution, _Mapping]]] = ..., gpu_ms: _Optional[float] = ..., vision_ms: _Optional[float] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ("answers", "model", "usage", "timing", "sparse_attention", "fingerprint", "quantization")
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    SPARSE_ATTENTION_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[Answer]
    model: str
    usage: Usage
    timing: Timing
    sparse_attention: SparseAttention
    fingerprint: str
    quantization: str
    def __init__(self, answers: _Optional[_Iterable[_Union[Answer, _Mapping]]] = ..., model: _Optional[str] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., sparse_attention: _Optional[_Union[SparseAttention, _Mapping]] = ..., fingerprint: _Optional[str] = ..., quantization: _Optional[str] = ...) -> None: ...

class LayerStats(_message.Message):
    __slots__ = ("layer_type", "norm", "max_abs", "non_finite")
    LAYER_TYPE_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    MAX_ABS_FIELD_NUMBER: _ClassVar[int]
    NON_FINITE_FIELD_NUMBER: _ClassVar[int]
    layer_type: LayerType
    norm: float
    max_abs: float
    non_finite: int
    def __init__(self, layer_type: _Optional[_Union[LayerType, str]] = ..., norm: _Optional[float] = ..., max_abs: _Optional[float] = ..., non_finite: _Optional[int] = ...) -> None: ...

class LogitLens(_message.Message):
    __slots__ = ("probabilities",)
    class ProbabilitiesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    probabilities: _containers.ScalarMap[str, float]
    def __init__(self, probabilities: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Gap(_message.Message):
    __slots__ = ("missed", "missed_by_kind", "first_step", "last_step", "reasons")
    class MissedByKindEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    MISSED_FIELD_NUMBER: _ClassVar[int]
    MISSED_BY_KIND_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    LAST_STEP_FIELD_NUMBER: _ClassVar[int]
    REASONS_FIELD_NUMBER: _ClassVar[int]
    missed: int
    missed_by_kind: _containers.ScalarMap[str, int]
    first_step: int
    last_step: int
    reasons: _containers.RepeatedScalarFieldContainer[GapReason]
    def __init__(self, missed: _Optional[int] = ..., missed_by_kind: _Optional[_Mapping[str, int]] = ..., first_step: _Optional[int] = ..., last_step: _Optional[int] = ..., reasons: _Optional[_Iterable[_Union[GapReason, str]]] = ...) -> None: ...

class TelemetryInfo(_message.Message):
    __slots__ = ("enabled", "ring_mib", "queue_mib", "subscribers", "ring_bytes", "captured_bytes", "queued_bytes", "records", "missed_records", "record_inputs")
    class RecordsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class MissedRecordsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ENABLED_FIELD_NUMBER: _ClassVar[int]
    RING_MIB_FIELD_NUMBER: _ClassVar[int]
    QUEUE_MIB_FIELD_NUMBER: _ClassVar[int]
    SUBSCRIBERS_FIELD_NUMBER: _ClassVar[int]
    RING_BYTES_FIELD_NUMBER: _ClassVar[int]
    CAPTURED_BYTES_FIELD_NUMBER: _ClassVar[int]
    QUEUED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    MISSED_RECORDS_FIELD_NUMBER: _ClassVar[int]
    RECORD_INPUTS_FIELD_NUMBER: _ClassVar[int]
    enabled: bool
    ring_mib: int
    queue_mib: int
    subscribers: int
    ring_bytes: int
    captured_bytes: int
    queued_bytes: int
    records: _containers.ScalarMap[str, int]
    missed_records: _containers.ScalarMap[str, int]
    record_inputs: bool
    def __init__(self, enabled: _Optional[bool] = ..., ring_mib: _Optional[int] = ..., queue_mib: _Optional[int] = ..., subscribers: _Optional[int] = ..., ring_bytes: _Optional[int] = ..., captured_bytes: _Optional[int] = ..., queued_bytes: _Optional[int] = ..., records: _Optional[_Mapping[str, int]] = ..., missed_records: _Optional[_Mapping[str, int]] = ..., record_inputs: _Optional[bool] = ...) -> None: ...
