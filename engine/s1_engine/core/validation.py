"""The checks on a request that need neither decoding nor tokenizing."""

from collections.abc import Collection, Sequence, Sized
from typing import Any

from s1_engine.core.errors import InvalidRequest, OverLimit
from s1_engine.core.messages import Option, Question, Request
from s1_engine.core.settings import Modality, ServedLimits


def check_counts(questions: Sequence[Any], limits: ServedLimits) -> None:
    """Takes questions in any form that has `options`, so a transport can call it first."""
    _check_count("questions", questions, "max_questions", limits.max_questions)
    for index, question in enumerate(questions):
        field = f"questions[{index}].options"
        _check_count(field, question.options, "max_options", limits.max_options)


def validate(request: Request, limits: ServedLimits, modalities: Collection[Modality]) -> None:
    """For a request that has passed `check_counts`."""
    if request.image and request.text:
        raise InvalidRequest("image, text", "both are set; send one of them")
    if not request.image and not request.text:
        raise InvalidRequest("image, text", "both are empty; send one of them")
    if request.rgb_size and not request.image:
        raise InvalidRequest("rgb_size", "is set, but image is not")
    if request.modality not in modalities:
        served = " and ".join(modalities)
        raise InvalidRequest(request.modality, f"this server was started for {served} only")
    if request.sparsity and (budget := request.sparsity.page_budget) < limits.min_page_budget:
        raise InvalidRequest(
            "page_budget",
            f"is {budget}; it must be at least {limits.min_page_budget}, "
            "for the first and the nearest pages",
        )

    _check_ids("questions", request.questions)
    texts = [request.id, request.text, request.app, request.task_family]
    for index, question in enumerate(request.questions):
        _check_ids(f"questions[{index}].options", question.options)
        texts += [question.id, question.goal]
        for option in question.options:
            texts += option
    size = len("".join(texts).encode())
    if size > limits.max_text_bytes:
        fields, amount = "text, questions, request_id", f"{size} bytes of text in all"
        raise OverLimit(fields, amount, "max_text_bytes", limits.max_text_bytes)
    # A small request can spell out to huge prompts, since each repeats these fields.
    copies = len({q.goal for q in request.questions} if request.text else request.questions)
    expanded = copies * len((request.text + request.app + request.task_family).encode())
    if expanded > limits.max_expanded_text_bytes:
        raise OverLimit(
            "text, app, task_family",
            f"come to {expanded} bytes in the {copies} prompts that do not share them",
            "max_expanded_text_bytes",
            limits.max_expanded_text_bytes,
        )


def _check_count(field: str, items: Sized, name: str, limit: int) -> None:
    if not items:
        raise InvalidRequest(field, "is empty; at least one is needed")
    if len(items) > limit:
        raise OverLimit(field, f"has {len(items)} entries", name, limit)


def _check_ids(field: str, items: Sequence[Question | Option]) -> None:
    first_use: dict[str, int] = {}
    for index, item in enumerate(items):
        if not item.id:
            raise InvalidRequest(f"{field}[{index}].id", "is empty")
        if (first := first_use.setdefault(item.id, index)) != index:
            raise InvalidRequest(f"{field}[{index}].id", f"repeats the id of {field}[{first}]")
