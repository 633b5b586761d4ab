"""The checks on a request that hold in every format, and need neither decoding nor tokenizing."""

from collections.abc import Collection, Mapping, Sequence, Sized
from typing import Any

from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import InvalidRequest, OverLimit
from s1_engine.core.messages import (
    NOUL_SIDES,
    QUESTION_TYPES,
    Option,
    Question,
    Request,
    Sparsity,
)
from s1_engine.core.settings import Modality

MAX_LEVELS = 10  # This is the System One API's limit, and no model was trained on more.
MAX_ID_BYTES = 256  # Each record of a request repeats its id and a question's.
MAX_TAGS = 16  # It repeats these too.
UNKNOWN_TYPE = 'must be "choice", "noul" or "score"'


def check_request(request: Request, limits: pb.Limits, modalities: Collection[Modality]) -> None:
    check_counts(request.questions, limits)
    if not request.images and not request.text:
        raise InvalidRequest("image, text", "both are empty; send one of them")
    if request.modality not in modalities:
        field = request.images[0].field if request.images else request.text_field
        raise InvalidRequest(field, f"this server was started for {' and '.join(modalities)} only")
    check_image_count(len(request.images), limits)
    for image in request.images:
        if not image.data:
            raise InvalidRequest(image.field, "is empty")
    if request.sparsity:
        _check_sparsity(request.sparsity, limits.min_page_budget)
    _check_id_size("request_id", request.id)
    check_tags(request.tags)
    _check_ids("questions", request.questions)
    for index, question in enumerate(request.questions):
        _check_question(f"questions[{index}]", question)


def check_text_size(request: Request, limits: pb.Limits) -> None:
    texts = [request.id, request.text, request.app, request.task_family]
    texts += (image.reference for image in request.images)
    for question in request.questions:
        texts += question.texts()
    if (size := len("".join(texts).encode())) > limits.max_text_bytes:
        fields = f"{request.text_field}, questions, request_id"
        amount = f"{size} bytes of text in all"
        raise OverLimit(fields, amount, "max_text_bytes", limits.max_text_bytes)


def check_counts(questions: Sequence[Any], limits: pb.Limits) -> None:
    """Takes the protocol's questions too, so that a transport can count before it copies."""
    check_count("questions", questions, "max_questions", limits.max_questions)
    for index, question in enumerate(questions):
        if question.options or question.type in ("", "choice", "score"):
            field = f"questions[{index}].options"
            check_count(field, question.options, "max_options", limits.max_options)


def check_image_count(count: int, limits: pb.Limits, field: str = "images") -> None:
    if count and not limits.max_images:
        raise InvalidRequest(field, "this server was started for text only, and takes no images")
    if count > limits.max_images:
        raise OverLimit(field, f"the state has {count} images", "max_images", limits.max_images)


def check_tags(tags: Mapping[str, str]) -> None:
    if len(tags) > MAX_TAGS:
        raise OverLimit("tags", f"has {len(tags)} entries", "max_tags", MAX_TAGS)
    for name, value in tags.items():
        if not name or max(len(name.encode()), len(value.encode())) > MAX_ID_BYTES:
            cause = f"a name must have 1 to {MAX_ID_BYTES} bytes, and a value up to {MAX_ID_BYTES}"
            raise InvalidRequest("tags", cause)


def _check_question(field: str, question: Question) -> None:
    options = question.options
    _check_id_size(f"{field}.id", question.id)
    if question.type not in QUESTION_TYPES:
        raise InvalidRequest(f"{field}.type", UNKNOWN_TYPE)
    if question.type == "noul":
        if tuple(option.id for option in options) != NOUL_SIDES:
            raise InvalidRequest(f"{field}.options", 'of a noul may only be "true" and "false"')
        if not (question.goal or any(option.label for option in options)):
            raise InvalidRequest(f"{field}.goal", "is empty, and neither side is described")
    _check_ids(f"{field}.options", options)
    if question.type == "score":
        check_count(f"{field}.options", options, "max_levels", MAX_LEVELS)
    if question.type != "choice" and any(option.element_id for option in options):
        raise InvalidRequest(f"{field}.options", "have an element_id, which is for a choice only")


def _check_sparsity(sparsity: Sparsity, least: int) -> None:
    budget, scorer, _ = sparsity
    if scorer not in pb.PageScorer.values():
        raise InvalidRequest("page_scorer", f"{scorer} is not a scorer")
    if not budget:
        field = "page_scorer" if scorer else "dense_questions"
        raise InvalidRequest(field, "is set, but page_budget is not")
    if budget < least:
        cause = f"is {budget}; it must be at least {least}, for the first and the nearest pages"
        raise InvalidRequest("page_budget", cause)


def check_count(field: str, items: Sized, name: str, limit: int) -> None:
    if not items:
        raise InvalidRequest(field, "is empty; at least one is needed")
    if len(items) > limit:
        raise OverLimit(field, f"has {len(items)} entries", name, limit)


def _check_id_size(field: str, id: str) -> None:
    if (size := len(id.encode())) > MAX_ID_BYTES:
        raise InvalidRequest(field, f"has {size} bytes; an id may have {MAX_ID_BYTES}")


def _check_ids(field: str, items: Sequence[Question | Option]) -> None:
    first_use: dict[str, int] = {}
    for index, item in enumerate(items):
        if not item.id:
            raise InvalidRequest(f"{field}[{index}].id", "is empty")
        if (first := first_use.setdefault(item.id, index)) != index:
            raise InvalidRequest(f"{field}[{index}].id", f"repeats the id of {field}[{first}]")
