"""`--calibration` divides the logits of the weights that it was fitted for, and of no others."""

import json

import pytest

from s1_client import Question
from s1_engine import LoadError
from support.records import of_kind
from support.samples import QUESTIONS, TREE, logits, serve

LEVELS = [{"id": "low"}, {"id": "high"}]
ASKED = [
    QUESTIONS[0],
    Question(id="late", goal="Is it late?", type="noul"),
    Question(id="how", goal="How late?", type="score", options=LEVELS),
]


def version_1(folder, fingerprint, **changes):
    """Users have files of exactly this form."""
    content = {"format_version": 1, "fingerprint": fingerprint}
    content["temperatures"] = {"choice": 2.5, "score": 0.5}
    (path := folder / "calibration.json").write_text(json.dumps(content | changes))
    return path


@pytest.mark.parametrize("family", ["tiny", "decider", "kev"])
def test_each_type_has_its_temperature_in_answers_and_lenses(request, family, tmp_path):
    settings = request.getfixturevalue(family)
    with serve(settings) as client:
        before = client.predict(ASKED, text=TREE)
        assert not client.server_info().HasField("calibration")
    with serve(settings, calibration=version_1(tmp_path, before.fingerprint)) as client:
        info = client.server_info()
        capture = {"kinds": ["logit_lens"], "layers": [len(info.layer_types) - 1]}
        after = client.predict(ASKED, text=TREE, capture=capture)
    for old, new, temperature in zip(logits(before), logits(after), (2.5, 1, 0.5), strict=True):
        assert new == pytest.approx({id: own / temperature for id, own in old.items()}, abs=1e-5)
    for answer, lens in zip(after.answers, of_kind(after.records, "logit_lens"), strict=True):
        expected = pytest.approx(dict(answer.probabilities), abs=1e-5)
        assert dict(lens.logit_lens.probabilities) == expected
    assert info.calibration.base_fingerprint == before.fingerprint != after.fingerprint
    assert after.fingerprint == info.fingerprint == after.records[0].fingerprint


def test_the_fingerprint_follows_the_temperatures(tiny, client, tmp_path):
    base, found = client.server_info().fingerprint, []
    for temperature in (2, 3, 2.0):
        path = version_1(tmp_path, base, temperatures={"noul": temperature})
        with serve(tiny, calibration=path) as calibrated:
            found.append(calibrated.server_info().fingerprint)
    assert found[0] == found[2] != found[1]


def test_one_for_other_weights_is_refused(tiny, client, tmp_path):
    path = version_1(tmp_path, client.server_info().fingerprint)
    other = serve(tiny, adapter=f"{tiny.adapter}/text", calibration=path)
    with pytest.raises(LoadError, match=r"calibration\.json was fitted for other weights"), other:
        pass


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": 2}, "format_version = 2 is not 1"),
        ({"temperatures": {"choice": 0}}, "temperatures.choice = 0 is not a positive number"),
        ({"temperatures": {"choice": "2"}}, "is not a positive number"),
        ({"temperatures": {"box": 2}}, "may have only the keys choice, noul, score"),
        ("{}", "is not a calibration"),
        ("{", "is not JSON"),
    ],
)
def test_a_bad_file_is_refused_before_the_model_is_looked_for(tiny, tmp_path, changes, cause):
    if isinstance(changes, str):
        (path := tmp_path / "calibration.json").write_text(changes)
    else:
        path = version_1(tmp_path, "3f9a", **changes)
    with pytest.raises(LoadError, match=cause), serve(tiny, model=tmp_path, calibration=path):
        pass
