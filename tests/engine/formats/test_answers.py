import itertools
import math
from pathlib import Path

import numpy as np
import pytest

from s1.v1.decision_pb2 import Answer
from s1_engine.core.messages import Option, Question
from s1_engine.formats.answers import write_answer
from s1_engine.formats.base import Folders
from s1_engine.formats.cua import Cua
from s1_engine.formats.smolvlm import SmolVlm


def read(*logits, format=Cua, type="choice", elements=""):
    pairs = itertools.zip_longest(range(len(logits)), elements, fillvalue="")
    options = tuple(Option(f"o{index}", element_id=own.strip()) for index, own in pairs)
    outputs = np.array([[*logits, 1e9]])  # The last letter is not in use.
    question = Question("q", "", options, type)
    own = format(Folders(Path(), None))
    write_answer(answer := Answer(), own, question, own.logits(question, [outputs]))
    return answer


def test_probabilities_and_confidence():
    result = read(0.0, math.log(3))
    assert (result.choice, result.probabilities) == ("o1", pytest.approx({"o0": 0.25, "o1": 0.75}))
    assert result.confidence == pytest.approx(0.188722, abs=1e-6)


def test_only_cuas_choices_keep_the_entropy_for_confidence():
    logits = np.log([0.88, 0.12, 1e-12])
    assert read(*logits, format=SmolVlm).confidence == pytest.approx(0.82)
    assert read(*logits).confidence == pytest.approx(0.666, abs=1e-3)


@pytest.mark.parametrize("format", [Cua, SmolVlm])
@pytest.mark.parametrize(
    ("probabilities", "score", "confidence"),
    [([0.1, 0.1, 0.8], 1.7, 0.55), ([1e-12, 0.95, 0.05], 1.05, 0.925), ([0.4, 0.2, 0.4], 1, 0)],
)
def test_a_score_has_typesafes_formulas(format, probabilities, score, confidence):
    result = read(*np.log(probabilities), format=format, type="score")
    assert (result.score, result.confidence) == pytest.approx((score, confidence))


def test_each_element_chooses_among_its_own_options():
    result = read(0, 2000, math.log(3), 5, 7, elements="abab ")
    assert result.choice == "o1"
    assert [(e.element_id, e.choice, dict(e.probabilities)) for e in result.elements] == [
        ("a", "o2", pytest.approx({"o0": 0.25, "o2": 0.75})),
        ("b", "o1", {"o1": 1, "o3": 0}),
    ]
    assert [e.confidence for e in result.elements] == pytest.approx([0.188722, 1], abs=1e-6)
    assert not read(0, 1).elements


def test_the_earliest_option_wins_a_tie():
    assert read(1.0, 2.0, 2.0).choice == "o1"


def test_confidence_spans_zero_to_one():
    assert read(*[5.0] * 7).confidence == pytest.approx(0, abs=1e-12)
    assert read(-3.0).confidence == read(2000.0, 0.0).confidence == 1


def test_non_finite_logits_are_never_an_answer():
    with pytest.raises(FloatingPointError):
        read(0.0, math.nan)
