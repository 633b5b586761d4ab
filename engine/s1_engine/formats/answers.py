"""Turns one question's logits into its answer."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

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


def write_answer(
    answer: pb.Answer, format: "DecisionFormat", question: Question, readout: np.ndarray
) -> None:
    """Fills a blank answer where it lies in the response, since copying a map is slow."""
    values = readout.tolist()
    if not all(map(math.isfinite, values)):
        raise FloatingPointError("the model gave non-finite logits")
    answer.question_id, answer.type = question.id, question.type
    logits, written = {}, answer.logits
    by_element: dict[str, dict[str, float]] = {}
    for option, logit in zip(question.options, values, strict=True):
        logits[option.id] = written[option.id] = logit
        if option.element_id:
            by_element.setdefault(option.element_id, {})[option.id] = logit

    probabilities = _choose(answer, format, question, logits)
    if question.type == "noul":
        answer.noul = probabilities[1]
    elif question.type == "score":
        answer.score = math.fsum(level * p for level, p in enumerate(probabilities))
    for element_id, own in by_element.items():
        _choose(answer.elements.add(element_id=element_id), format, question, own)


def _choose(
    answer: pb.Answer | pb.ElementAnswer,
    format: "DecisionFormat",
    question: Question,
    logits: dict[str, float],
) -> list[float]:
    """Writes the fields that both kinds of answer have, and returns the probabilities."""
    probabilities, written = softmax(list(logits.values())), answer.probabilities
    for id, probability in zip(logits, probabilities, strict=True):
        written[id] = probability
    answer.choice = max(logits, key=logits.__getitem__)  # The earliest wins a tie.
    answer.confidence = format.confidence(question, probabilities) if len(logits) > 1 else 1.0
    return probabilities
