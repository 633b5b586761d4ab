import math

import pytest

from s1_engine.core.messages import Option, Question
from s1_engine.formats.answers import answer


def read(*logits):
    options = tuple(Option(f"o{index}") for index in range(len(logits)))
    return answer(Question("q", "", options), [*logits, 1e9])  # A letter that is not in use.


def test_probabilities_and_confidence():
    result = read(0.0, math.log(3))
    assert (result.choice, result.probabilities) == ("o1", pytest.approx({"o0": 0.25, "o1": 0.75}))
    assert result.confidence == pytest.approx(0.188722, abs=1e-6)


def test_the_earliest_option_wins_a_tie():
    assert read(1.0, 2.0, 2.0).choice == "o1"


def test_confidence_spans_zero_to_one():
    assert read(*[5.0] * 7).confidence == pytest.approx(0, abs=1e-12)
    assert read(-3.0).confidence == read(2000.0, 0.0).confidence == 1


def test_non_finite_logits_are_never_an_answer():
    with pytest.raises(FloatingPointError):
        read(0.0, math.nan)
