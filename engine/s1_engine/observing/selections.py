"""Checks what a subscriber asks for against the model."""

import dataclasses
from collections import Counter

from s1_engine.core.errors import InvalidRequest, OverLimit
from s1_engine.core.messages import ModelShape, Question, RecordKind, Request, Rows, Selection
from s1_engine.scheduler.segments import Job, Segment
from s1_engine.scheduler.shapes import MAX_SEGMENTS, STEP_ROWS
from s1_kernels.tables import PAGE

_DEFAULT_KINDS = frozenset({RecordKind.STEP, RecordKind.DECISION})
# Upper bounds on what a record, and an option's entry in it, take on the wire beside their ids.
_RECORD_BYTES = 112
_OPTION_BYTES = 24
_EXECUTION_BYTES = 20


def resolve(selection: Selection, shape: ModelShape, prefix: str = "") -> Selection:
    """Fills in the defaults. `prefix` goes before the name of a field at fault."""
    layers = frozenset(range(len(shape.layer_types)))
    if unknown := selection.layers - layers:
        raise InvalidRequest(
            f"{prefix}layers",
            f"there is no layer {min(unknown)}; this model has 0 to {len(layers) - 1}",
        )
    without_maps = selection.layers - shape.attention_layers
    if without_maps and RecordKind.ATTENTION_MAP in selection.kinds:
        raise InvalidRequest(
            f"{prefix}layers",
            f"layer {min(without_maps)} is a DeltaNet layer, which has no attention map; "
            f"this model's attention layers are {sorted(shape.attention_layers)}",
        )
    return dataclasses.replace(
        selection, kinds=selection.kinds or _DEFAULT_KINDS, layers=selection.layers or layers
    )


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
    answers = 8 * record  # A response holds these once: the model's name, usage and timing.
    in_one_layer: Counter[RecordKind] = Counter()
    # A token has a value in an attention map, and in a text two offsets as varints.
    map_bytes = 4 + 2 * -(-len(request.text).bit_length() // 7)
    for question, own in zip(request.questions, job.by_question, strict=True):
        about, options = record + len(question.id.encode()), _option_bytes(question)
        answers += about + 3 * options
        pieces, rows = _extent(own, selection.rows)
        by_kind = {
            RecordKind.HIDDEN_STATE: pieces * about + rows * shape.row_bytes,
            RecordKind.LAYER_STATS: pieces * about,
            RecordKind.LOGIT_LENS: about + options,
            RecordKind.ATTENTION_MAP: len(own) * (about + len(own[0].state.tokens) * map_bytes),
        }
        in_one_layer.update(by_kind)
    steps = sum(map(_most_pieces, job.segments)) * 2 * record
    steps += MAX_SEGMENTS * _EXECUTION_BYTES  # A step's record names other requests' images too.
    copies = 1 + (RecordKind.DECISION in selection.kinds)
    records = sum(len(selection.layers_of(k, shape)) * in_one_layer[k] for k in selection.kinds)
    return copies * answers + steps + records


def _option_bytes(question: Question) -> int:
    return sum(_OPTION_BYTES + len(option.id.encode()) for option in question.options)


def _extent(question: list[Segment], rows: Rows) -> tuple[int, int]:
    """Returns the most records that these rows of a question make in a layer, and their rows."""
    if rows is Rows.ANSWER:
        return (num_reads := sum(len(segment.reads) for segment in question)), num_reads
    segments = [question[0].state, *question] if rows is Rows.ALL else question
    return sum(map(_most_pieces, segments)), sum(len(segment.tokens) for segment in segments)


def _most_pieces(segment: Segment) -> int:
    """A step that ends for its budget of reads has at least one page and one read."""
    cut_for_reads = min(len(segment.reads[1:]), len(segment.tokens) // PAGE)
    return 2 + len(segment.tokens) // (STEP_ROWS - PAGE) + cut_for_reads
