"""The checks on a request that hold in every format, and need neither decoding nor tokenizing."""

from collections.abc import Collection, Sequence, Sized
from typing import Any

from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import InvalidRequest, OverLimit
from s1_engine.core.messages import Option, Question, Request, Sparsity
from s1_engine.core.settings import Modality


def check_request(
    request: Request, limits: pb.Limits, modalities: Collection[Modality], takes_both: bool
) -> None:
    check_counts(request.questions, limits)
    if request.image and request.text and not takes_both:
        raise InvalidRequest("image, text", "both are set; send one of them")
    if not request.image and not request.text:
        raise InvalidRequest("image, text", "both are empty; send one of them")
    if request.rgb_size and not request.image:
        raise InvalidRequest("rgb_size", "is set, but image is not")
    if request.modality not in modalities:
        served = " and ".join(modalities)
        raise InvalidRequest(request.modality, f"this server was started for {served} only")
    if request.sparsity:
        _check_sparsity(request.sparsity, limits.min_page_budget)

    _check_ids("questions", request.questions)
    texts = [request.id, request.text, request.app, request.task_family]
    for index, question in enumerate(request.questions):
        _check_ids(f"questions[{index}].options", question.options)
        texts += question.texts()
    size = len("".join(texts).encode())
    if size > limits.max_text_bytes:
        fields, amount = "text, questions, request_id", f"{size} bytes of text in all"
        raise OverLimit(fields, amount, "max_text_bytes", limits.max_text_bytes)


def check_counts(questions: Sequence[Any], limits: pb.Limits) -> None:
    """Takes questions in any form that has `options`, so a transport can count before it copies."""
    _check_count("questions", questions, "max_questions", limits.max_questions)
    for index, question in enumerate(questions):
        field = f"questions[{index}].options"
        _check_count(field, question.options, "max_options", limits.max_options)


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
