"""Turns the head's outputs for one question into its answer."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from s1.v1 import decision_pb2 as pb
from s1_engine.core.messages import Question

if TYPE_CHECKING:
    from s1_engine.formats.base import DecisionFormat


def softmax(logits: Sequence[float]) -> list[float]:
    peak = max(logits)
    weights = [math.exp(logit - peak) for logit in logits]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def choice_confidence(probabilities: Sequence[float]) -> float:
    """Rescales the top probability so that even odds give 0, as TypeSafe does."""
    count = len(probabilities)
    return max(0.0, (count * max(probabilities) - 1) / (count - 1))


def score_confidence(probabilities: Sequence[float]) -> float:
    """Holds the spread around the likeliest level against that of even odds, as TypeSafe does."""
    count, likeliest = len(probabilities), probabilities.index(max(probabilities))
    spread = math.fsum(p * abs(level - likeliest) for level, p in enumerate(probabilities))
    even_spread = math.fsum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return max(0.0, 1 - spread / even_spread)


def answer(
    format: "DecisionFormat", question: Question, outputs: Sequence[np.ndarray]
) -> pb.Answer:
    values = format.logits(question, outputs).tolist()
    if not all(map(math.isfinite, values)):
        raise FloatingPointError("the model gave non-finite logits")
    logits = {option.id: value for option, value in zip(question.options, values, strict=True)}
    fields = _choose(format, question, logits)
    probabilities = list(fields["probabilities"].values())
    if question.type == "noul":
        fields["noul"] = probabilities[1]
    elif question.type == "score":
        fields["score"] = math.fsum(level * p for level, p in enumerate(probabilities))
    result = pb.Answer(question_id=question.id, type=question.type, logits=logits, **fields)

    by_element: dict[str, dict[str, float]] = {}
    for option in question.options:
        if option.element_id:
            by_element.setdefault(option.element_id, {})[option.id] = logits[option.id]
    for element_id, own in by_element.items():
        result.elements.add(element_id=element_id, **_choose(format, question, own))
    return result


def _choose(format: "DecisionFormat", question: Question, logits: dict[str, float]) -> Any:
    """Returns the fields that an answer and an element's answer have in common."""
    probabilities = softmax(list(logits.values()))
    return {
        "choice": max(logits, key=logits.__getitem__),  # The earliest wins a tie.
        "probabilities": dict(zip(logits, probabilities, strict=True)),
        "confidence": format.confidence(question, probabilities) if len(logits) > 1 else 1.0,
    }
