"""Puts an evaluation into words, for the terminal and the report alike."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from s1_server.cli.eval.metrics import Automation, QuestionMetrics
from s1_server.cli.eval.results import BadRow, Evaluation
from s1_server.cli.eval.temperature import FOLDS, MIN_ROWS, Fit
from s1_server.cli.terminal import shortened

Fact = tuple[str, str]

_LOSSES = {"log_loss": "log loss", "brier": "Brier score", "calibration_error": "calibration error"}


def heading(evaluation: Evaluation) -> str:
    models = " and ".join(evaluation.models)
    return f"{evaluation.rows} examples on {models}, fingerprint {evaluation.fingerprint}"


def question_facts(own: QuestionMetrics, precision: float) -> Iterator[Fact]:
    yield "accuracy", f"{own.accuracy:.1%} {_interval(own.accuracy_interval)}"
    yield "majority class", f"{own.majority_accuracy:.1%}, for always {_id(own.majority_label)}"
    yield from ((words, f"{getattr(own, name):.3f}") for name, words in _LOSSES.items())
    if own.mean_error is not None:
        yield "mean error", f"{own.mean_error:.2f} levels"
    yield f"at {100 * precision:g}% precision", _automation(own.automation, own.type)
    for index, each in enumerate(own.confusions):
        mistake = f"{_id(each.label)} taken for {_id(each.answer)}: {each.rows}"
        yield "" if index else "confusions", mistake
    if shuffle := own.shuffle:
        kept = f"{shuffle.same_position:.1%} keep their position"
        yield "options reordered", f"{shuffle.changed:.1%} of the answers change, and {kept}"


def warning(own: QuestionMetrics) -> str:
    if not (bias := own.position_bias):
        return ""
    option = {-1: "the last option", 0: "the first option"}.get(bias.position)
    favourite = option or f"option {bias.position + 1}"
    if own.type == "score":
        level = {-1: "the highest level", 0: "the lowest level"}.get(bias.position)
        favourite = level or f"level {bias.position}, counting from 0,"
    elif own.type == "noul":
        favourite = "yes" if bias.position else "no"
    hint = " --shuffle shows whether it follows the position."
    return (
        f"The model chose {favourite} for {bias.answered:.0%} of the examples, "
        f"where it is right for {bias.labelled:.0%}."
    ) + hint * (own.type == "choice" and not own.shuffle)


def fit_facts(fit: Fit | None) -> Iterator[Fact]:
    if not fit:
        yield "temperature", f"none: a fit needs {MIN_ROWS} examples, and a wrong answer among them"
        return
    yield "temperature", f"{fit.temperature:.3g}; its effect on held-out rows, in {FOLDS} folds:"
    for name, words in _LOSSES.items():
        yield words, f"{getattr(fit.before, name):.3f} before, {getattr(fit.after, name):.3f} after"
    if fit.is_highest:
        yield "", "No temperature is higher: these probabilities say nothing about the labels."
    if not fit.helps:
        yield "", "It does not lower the log loss, so it is left out of a saved calibration."


def left_out(failed: Sequence[BadRow], unlabelled: Sequence[int], noun: str) -> Iterator[str]:
    """Yields a line for each cause, with the numbers of its rows."""
    by_cause = defaultdict(list, {"no label": list(unlabelled)} if unlabelled else {})
    for each in failed:
        by_cause[each.message].append(each.row)
    for cause, rows in by_cause.items():
        runs = itertools.groupby(enumerate(rows), lambda pair: pair[1] - pair[0])
        ends = ((own[0][1], own[-1][1]) for own in (list(run) for _, run in runs))
        numbers = ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in ends)
        yield f"Left out {noun}{'s' * (len(rows) > 1)} {numbers}: {cause}"


def _automation(own: Automation | None, type: str) -> str:
    if not own:
        return "no threshold reaches it"
    rule = f"confidence >= {own.short_threshold}" + ", which is |2 noul - 1|" * (type == "noul")
    right = f"{own.precision:.1%} right {_interval(own.precision_interval)}"
    return f"{own.coverage:.1%} can be automated with {rule}; {right}"


def _interval(ends: tuple[float, float]) -> str:
    return f"(95% interval {ends[0]:.1%} to {ends[1]:.1%})"


def _id(id: str) -> str:
    return f'"{shortened(id, 60)}"'
