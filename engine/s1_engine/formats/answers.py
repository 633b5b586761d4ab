"""Turns the head's outputs for one question into its answer."""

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


def answer(
    format: "DecisionFormat", question: Question, outputs: Sequence[np.ndarray]
) -> pb.Answer:
    ids, logits = [o.id for o in question.options], format.logits(question, outputs).tolist()
    if not all(map(math.isfinite, logits)):
        raise FloatingPointError("the model gave non-finite logits")
    probabilities = softmax(logits)
    return pb.Answer(
        question_id=question.id,
        choice=ids[logits.index(max(logits))],  # The earliest wins a tie.
        probabilities=dict(zip(ids, probabilities, strict=True)),
        logits=dict(zip(ids, logits, strict=True)),
        confidence=format.confidence(probabilities),
    )
