"""Fits a temperature to the answers of one type of question, and cross-validates it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.model_selection import GroupKFold

from s1_server.cli.eval.asking import Outcome
from s1_server.cli.eval.metrics import Bin, Losses, as_arrays, losses, reliability

FOLDS, MIN_ROWS = 5, 10
_LEAST, _MOST = 0.01, 100


@dataclass(frozen=True)
class Fit:
    """`after` and `reliability` give each row the temperature of the folds that it is not in."""

    temperature: float
    answers: int
    before: Losses
    after: Losses
    reliability: list[Bin]

    @property
    def is_highest(self) -> bool:
        return math.isclose(self.temperature, _MOST, rel_tol=1e-3)

    @property
    def helps(self) -> bool:
        return self.after.log_loss < self.before.log_loss


def fit(outcomes: Sequence[Outcome], served: float) -> Fit | None:
    """The result takes the place of the temperature that these answers were `served` with."""
    (logits, labels), rows = as_arrays(outcomes), [outcome.row for outcome in outcomes]
    logits *= served
    if len(set(rows)) < MIN_ROWS or not (temperature := _likeliest(logits, labels)):
        return None
    held_out = np.empty_like(logits)
    # The answers of one example share a state, so they share a fold.
    for train, test in GroupKFold(FOLDS, shuffle=True, random_state=0).split(logits, groups=rows):
        own = _likeliest(logits[train], labels[train]) or served
        held_out[test] = softmax(logits[test] / own, axis=1)
    before, after = losses(softmax(logits / served, axis=1), labels), losses(held_out, labels)
    return Fit(temperature, len(labels), before, after, reliability(held_out, labels))


def _likeliest(logits: np.ndarray, labels: np.ndarray) -> float | None:
    """Without a wrong answer there is none: the likelihood would only ask for certainty."""
    at_labels = np.arange(len(labels)), labels
    if np.array_equal(logits[at_labels], logits.max(1)):
        return None

    def loss(log_temperature: float) -> float:
        return -log_softmax(logits / math.exp(log_temperature), axis=1)[at_labels].mean()

    return math.exp(minimize_scalar(loss, bounds=np.log([_LEAST, _MOST])).x)
