"""Measures one question's answers against their labels. The fields' names are those of `--json`."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.calibration import calibration_curve

from s1_server.cli.eval.asking import Outcome

_BINS = 10
_NUM_CONFUSIONS = 5
# A position is reported if it is chosen in this much more of the rows than it is right, and chance
# would do as much, for any position, less often than this.
_MIN_BIAS, _SIGNIFICANCE = 0.1, 0.05


@dataclass(frozen=True)
class Losses:
    log_loss: float
    brier: float
    calibration_error: float


@dataclass(frozen=True)
class Bin:
    probability: float  # This is the mean of its rows' top probabilities.
    accuracy: float
    rows: int


@dataclass(frozen=True)
class Confusion:
    label: str
    answer: str
    rows: int


@dataclass(frozen=True)
class Automation:
    threshold: float  # Act on the answers whose confidence is at least this.
    short_threshold: float  # This has fewer digits, and selects the same rows.
    coverage: float
    precision: float
    precision_interval: tuple[float, float]


@dataclass(frozen=True)
class PositionBias:
    position: int  # It counts from 0, and -1 is the last.
    answered: float
    labelled: float


@dataclass(frozen=True)
class Shuffle:
    rows: int
    changed: float
    same_position: float


@dataclass(frozen=True, kw_only=True)
class QuestionMetrics(Losses):
    type: str
    rows: int
    accuracy: float
    accuracy_interval: tuple[float, float]
    majority_label: str
    majority_accuracy: float
    mean_error: float | None
    automation: Automation | None
    position_bias: PositionBias | None
    shuffle: Shuffle | None
    confusions: list[Confusion]
    reliability: list[Bin]


def measure(type: str, outcomes: Sequence[Outcome], precision: float) -> QuestionMetrics:
    logits, labels = as_arrays(outcomes)
    probabilities = softmax(logits, axis=1)
    truths, answers = [o.names[o.label] for o in outcomes], [o.names[o.choice] for o in outcomes]
    [(majority, majority_rows)] = Counter(truths).most_common(1)
    mistakes = Counter(pair for pair in zip(truths, answers, strict=True) if pair[0] != pair[1])
    expected = probabilities @ np.arange(logits.shape[1])
    return QuestionMetrics(
        **vars(losses(probabilities, labels)),
        type=type,
        rows=len(outcomes),
        accuracy=metrics.accuracy_score(labels, [o.choice for o in outcomes]),
        accuracy_interval=_interval(len(outcomes) - mistakes.total(), len(outcomes)),
        majority_label=majority,
        majority_accuracy=majority_rows / len(outcomes),
        mean_error=metrics.mean_absolute_error(labels, expected) if type == "score" else None,
        automation=_automation(outcomes, precision),
        position_bias=_position_bias(outcomes),
        shuffle=_shuffle(outcomes),
        confusions=[Confusion(*pair, n) for pair, n in mistakes.most_common(_NUM_CONFUSIONS)],
        reliability=reliability(probabilities, labels),
    )


def as_arrays(outcomes: Sequence[Outcome]) -> tuple[np.ndarray, np.ndarray]:
    """Returns logits [rows, positions] and labels [rows].

    Rows may differ in their options, so a class is a position. One that a row lacks has probability
    0, which adds nothing to any loss.
    """
    logits = np.full((len(outcomes), max(2, *(len(o.names) for o in outcomes))), -np.inf)
    for row, outcome in zip(logits, outcomes, strict=True):
        row[: len(outcome.logits)] = outcome.logits
    return logits, np.array([outcome.label for outcome in outcomes])


def losses(probabilities: np.ndarray, labels: np.ndarray) -> Losses:
    classes = np.arange(probabilities.shape[1])
    bins = reliability(probabilities, labels)
    return Losses(
        metrics.log_loss(labels, probabilities, labels=classes),
        metrics.brier_score_loss(labels, probabilities, labels=classes, scale_by_half=False),
        sum(each.rows * abs(each.accuracy - each.probability) for each in bins) / len(labels),
    )


def reliability(probabilities: np.ndarray, labels: np.ndarray) -> list[Bin]:
    """Bins the rows by their top probability, and leaves out the empty bins."""
    top, is_right = probabilities.max(1), probabilities.argmax(1) == labels
    accuracies, means = calibration_curve(is_right, top, pos_label=True, n_bins=_BINS)
    edges = np.linspace(0, 1, _BINS + 1)[1:-1]  # scikit-learn bins so, but gives no counts.
    _, counts = np.unique(np.searchsorted(edges, top), return_counts=True)
    return list(map(Bin, means.tolist(), accuracies.tolist(), counts.tolist()))


def coverage_curve(outcomes: Sequence[Outcome]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each distinct confidence, ascending, with the rows at or above it, and the right."""
    confidences = np.array([outcome.confidence for outcome in outcomes])
    is_right = [outcome.choice == outcome.label for outcome in outcomes]
    thresholds, places = np.unique(confidences, return_inverse=True)
    rows, right = (np.bincount(places, each)[::-1].cumsum()[::-1] for each in (None, is_right))
    return thresholds, rows, right.astype(int)


def _automation(outcomes: Sequence[Outcome], precision: float) -> Automation | None:
    """Finds the lowest threshold whose answers are right often enough."""
    curve, below = (each.tolist() for each in coverage_curve(outcomes)), -math.inf
    for threshold, rows, right in zip(*curve, strict=True):
        if right / rows >= precision:
            floors = (math.floor(threshold * 10**n) / 10**n for n in range(3, 18))
            short = next((each for each in floors if below < each <= threshold), threshold)
            coverage, interval = rows / len(outcomes), _interval(right, rows)
            return Automation(threshold, short, coverage, right / rows, interval)
        below = threshold
    return None


def _position_bias(outcomes: Sequence[Outcome]) -> PositionBias | None:
    """Tests the most over-chosen position, with McNemar's exact test and Bonferroni's bound."""
    sizes, choices, labels = np.array([(len(o.names), o.choice, o.label) for o in outcomes]).T
    places = {-1: sizes - 1} | {position: position for position in range(sizes.max())}
    position = max(places, key=lambda p: (choices == places[p]).sum() - (labels == places[p]).sum())
    is_chosen, is_label = choices == places[position], labels == places[position]
    if is_chosen.mean() - is_label.mean() < _MIN_BIAS:
        return None
    excess, differing = int((is_chosen & ~is_label).sum()), int((is_chosen != is_label).sum())
    if binomtest(excess, differing, alternative="greater").pvalue * len(places) > _SIGNIFICANCE:
        return None
    return PositionBias(position, float(is_chosen.mean()), float(is_label.mean()))


def _shuffle(outcomes: Sequence[Outcome]) -> Shuffle | None:
    if not (reordered := [outcome.reordered for outcome in outcomes if outcome.reordered]):
        return None
    return Shuffle(len(reordered), *np.mean(reordered, axis=0).tolist())


def _interval(count: int, total: int) -> tuple[float, float]:
    low, high = binomtest(count, total).proportion_ci(0.95, "wilson")
    return float(low), float(high)
