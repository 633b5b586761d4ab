"""Checks what a subscriber asks for against the model."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import InvalidRequest, OverLimit, TelemetryOff
from s1_engine.core.messages import ModelShape, Question, Request
from s1_engine.core.settings import Settings
from s1_engine.scheduler.segments import Job, Segment
from s1_engine.scheduler.shapes import MAX_SEGMENTS, STEP_ROWS
from s1_kernels.tables import PAGE

_DEFAULT_KINDS = frozenset({pb.RECORD_KIND_STEP, pb.RECORD_KIND_DECISION})
_NOT_OF_A_STEP = frozenset({pb.RECORD_KIND_REQUEST, pb.RECORD_KIND_DECISION, pb.RECORD_KIND_GAP})
_BY_ROW = frozenset({pb.RECORD_KIND_HIDDEN_STATE, pb.RECORD_KIND_LAYER_STATS})
# These bound what a record, a tag and an option's entry take on the wire beside their texts.
_RECORD_BYTES = 160
_TAG_BYTES = 10
_OPTION_BYTES = 24
_EXECUTION_BYTES = 20


class Selection(NamedTuple):
    """Says which records a subscriber wants, with the defaults filled in."""

    layers_by_kind: dict[pb.RecordKind, frozenset[int]]
    rows: pb.Rows
    id_prefix: str = ""
    sample_rate: float = 1.0

    @property
    def needs_ring(self) -> bool:
        return not self.layers_by_kind.keys() <= _NOT_OF_A_STEP

    @property
    def needs_taps(self) -> bool:
        """A pass keeps its answer rows anyway, but the taps must be aimed at any others."""
        return self.rows != pb.ROWS_ANSWER and not _BY_ROW.isdisjoint(self.layers_by_kind)

    @property
    def has_state_rows(self) -> bool:
        return self.rows == pb.ROWS_ALL and self.needs_taps

    def rows_of(self, kind: pb.RecordKind) -> pb.Rows:
        return self.rows if kind in _BY_ROW else pb.ROWS_ANSWER


def resolve(
    wanted: pb.Capture | pb.StreamRecordsRequest, layer_types: Sequence[int], settings: Settings
) -> Selection:
    if not settings.telemetry:
        raise TelemetryOff("this server was started with --no-telemetry")
    prefix = "capture." if isinstance(wanted, pb.Capture) else ""
    kinds, layers = frozenset(wanted.kinds) or _DEFAULT_KINDS, frozenset(wanted.layers)
    if unknown := kinds - set(pb.RecordKind.values()[1:]):
        raise InvalidRequest(f"{prefix}kinds", f"{min(unknown)} is not a kind of record")
    if pb.RECORD_KIND_REQUEST in kinds:
        if isinstance(wanted, pb.Capture):
            raise InvalidRequest("capture.kinds", "request is a kind for streams only")
        if not settings.record_inputs:
            raise TelemetryOff("this server was started without --record-inputs")
    if wanted.rows not in pb.Rows.values():
        raise InvalidRequest(f"{prefix}rows", f"{wanted.rows} is not a choice of rows")
    all_layers = frozenset(range(len(layer_types)))
    if missing := layers - all_layers:
        cause = f"there is no layer {min(missing)}; this model has 0 to {max(all_layers)}"
        raise InvalidRequest(f"{prefix}layers", cause)
    by_kind = dict.fromkeys(kinds, layers or all_layers)
    if pb.RECORD_KIND_ATTENTION_MAP in kinds:
        with_maps = frozenset(n for n in all_layers if layer_types[n] == pb.LAYER_TYPE_ATTENTION)
        if without := layers - with_maps:
            raise InvalidRequest(
                f"{prefix}layers",
                f"layer {min(without)} is a DeltaNet layer, which has no attention map; "
                f"this model's attention layers are {sorted(with_maps)}",
            )
        by_kind[pb.RECORD_KIND_ATTENTION_MAP] = layers or with_maps
    rows = wanted.rows or pb.ROWS_ANSWER
    if isinstance(wanted, pb.Capture):
        return Selection(by_kind, rows)
    if not 0 < (rate := wanted.sample_rate if wanted.HasField("sample_rate") else 1) <= 1:
        raise InvalidRequest("sample_rate", f"is {rate}; it must be above 0, up to 1")
    return Selection(by_kind, rows, wanted.request_id_prefix, rate)


def check_capture_fits(
    selection: Selection, request: Request, job: Job, shape: ModelShape, limit: int
) -> None:
    size = most_response_bytes(selection, request, job, shape)
    if size > limit:
        raise OverLimit(
            "capture",
            f"would make a response of about {size} bytes, which StreamRecords would split",
            "max_capture_bytes",
            limit,
        )


def most_response_bytes(selection: Selection, request: Request, job: Job, shape: ModelShape) -> int:
    record = _RECORD_BYTES + len(request.id.encode())
    record += sum(_TAG_BYTES + len((name + tag).encode()) for name, tag in request.tags.items())
    answers = 8 * record  # A response holds these once: the model's name, usage and timing.
    in_one_layer: Counter[pb.RecordKind] = Counter()
    # A token has a value in an attention map, and in a text two offsets as varints.
    map_bytes = 4 + 2 * -(-len(request.text).bit_length() // 7)
    for question, own in zip(request.questions, job.by_question, strict=True):
        about, options = record + len(question.id.encode()), _option_bytes(question)
        answers += about + 3 * options + _element_bytes(question)
        maps = max(1, len(request.images)) * about + len(own[0].state.tokens) * map_bytes
        pieces, rows = _extent(own, selection.rows)
        by_kind = {
            pb.RECORD_KIND_HIDDEN_STATE: pieces * about + rows * shape.row_bytes,
            pb.RECORD_KIND_LAYER_STATS: pieces * about,
            pb.RECORD_KIND_LOGIT_LENS: about + options,
            pb.RECORD_KIND_ATTENTION_MAP: len(own) * maps,
        }
        in_one_layer.update(by_kind)
    steps = sum(map(_most_pieces, job.segments)) * 2 * record
    steps += MAX_SEGMENTS * _EXECUTION_BYTES  # A step's record names other requests' images too.
    copies = 1 + (pb.RECORD_KIND_DECISION in selection.layers_by_kind)
    records = sum(len(layers) * in_one_layer[k] for k, layers in selection.layers_by_kind.items())
    return copies * answers + steps + records


def _option_bytes(question: Question) -> int:
    return sum(_OPTION_BYTES + len(option.id.encode()) for option in question.options)


def _element_bytes(question: Question) -> int:
    """An option may be an element's only one, and so be named as its choice too."""
    names = (2 * option.id + option.element_id for option in question.options if option.element_id)
    return sum(2 * _OPTION_BYTES + len(name.encode()) for name in names)


def _extent(question: list[Segment], rows: pb.Rows) -> tuple[int, int]:
    """Returns the most records that these rows of a question make in a layer, and their rows."""
    if rows == pb.ROWS_ANSWER:
        return (num_reads := sum(len(segment.reads) for segment in question)), num_reads
    segments = [question[0].state, *question] if rows == pb.ROWS_ALL else question
    return sum(map(_most_pieces, segments)), sum(len(segment.tokens) for segment in segments)


def _most_pieces(segment: Segment) -> int:
    """A step that ends for its budget of reads has at least one page and one read."""
    cut_for_reads = min(len(segment.reads[1:]), len(segment.tokens) // PAGE)
    return 2 + len(segment.tokens) // (STEP_ROWS - PAGE) + cut_for_reads
