import math
from pathlib import Path

import numpy as np
import pytest

from s1_engine.core.messages import Option, Question
from s1_engine.formats.answers import answer
from s1_engine.formats.base import Folders
from s1_engine.formats.cua import Cua


def read(*logits):
    options = tuple(Option(f"o{index}") for index in range(len(logits)))
    outputs = np.array([[*logits, 1e9]])  # The last letter is not in use.
    return answer(Cua(Folders(Path(), None)), Question("q", "", options), [outputs])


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
