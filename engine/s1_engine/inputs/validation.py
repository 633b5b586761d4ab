"""The checks on a request that need neither decoding nor tokenizing."""

from collections.abc import Collection, Sequence, Sized
from typing import Any

from s1_engine.errors import InvalidRequest
from s1_engine.messages import Option, Question, Request
from s1_engine.settings import Limits, Modality


def check_counts(questions: Sequence[Any], limits: Limits) -> None:
    """Takes questions in any form that has `options`, so a transport can call it first."""
    _check_count("questions", questions, limits.max_questions)
    for index, question in enumerate(questions):
        _check_count(f"questions[{index}].options", question.options, limits.max_options)


def validate(request: Request, limits: Limits, modalities: Collection[Modality]) -> None:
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
        raise InvalidRequest(
            "text, questions, request_id",
            f"{size} bytes of text in all; the limit is {limits.max_text_bytes}",
        )
    # A small request can spell out to huge prompts, since each repeats these fields.
    copies = len({q.goal for q in request.questions} if request.text else request.questions)
    expanded = copies * len((request.text + request.app + request.task_family).encode())
    if expanded > limits.max_expanded_text_bytes:
        raise InvalidRequest(
            "text, app, task_family",
            f"come to {expanded} bytes in the {copies} prompts that do not share them; "
            f"the limit is {limits.max_expanded_text_bytes}",
        )


def _check_count(field: str, items: Sized, limit: int) -> None:
    if not items:
        raise InvalidRequest(field, "is empty; at least one is needed")
    if len(items) > limit:
        raise InvalidRequest(field, f"has {len(items)} entries; the limit is {limit}")


def _check_ids(field: str, items: Sequence[Question | Option]) -> None:
    first_use: dict[str, int] = {}
    for index, item in enumerate(items):
        if not item.id:
            raise InvalidRequest(f"{field}[{index}].id", "is empty")
        if (first := first_use.setdefault(item.id, index)) != index:
            raise InvalidRequest(f"{field}[{index}].id", f"repeats the id of {field}[{first}]")
