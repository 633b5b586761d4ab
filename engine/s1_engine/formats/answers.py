"""Turns a question's letter logits into its answer."""

import math
from collections.abc import Sequence

from s1_engine.core.messages import Answer, Question


def softmax(logits: Sequence[float]) -> list[float]:
    peak = max(logits)
    weights = [math.exp(logit - peak) for logit in logits]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def answer(question: Question, letter_logits: Sequence[float]) -> Answer:
    ids = [option.id for option in question.options]
    logits = letter_logits[: len(ids)]
    if not all(map(math.isfinite, logits)):
        raise FloatingPointError("the model gave non-finite logits")
    probabilities = softmax(logits)
    entropy = -math.fsum(p * math.log(p) for p in probabilities if p)
    return Answer(
        question_id=question.id,
        choice=ids[logits.index(max(logits))],  # The earliest wins a tie.
        probabilities=dict(zip(ids, probabilities, strict=True)),
        logits=dict(zip(ids, logits, strict=True)),
        confidence=max(0.0, 1 - entropy / math.log(len(ids))) if len(ids) > 1 else 1.0,
    )
