"""`s1 eval`'s figures, against scikit-learn and SciPy on the probabilities that HTTP gives."""

import dataclasses
import json
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.model_selection import GroupKFold

from s1_engine.engine import Engine
from s1_engine.formats.decider import Decider
from s1_server import LocalServer
from support import deciders
from support.evaluations import ASKED, command, example, write_lines
from support.http_calls import ask, screenshot
from support.programs import needs_programs
from support.samples import png

IDS = {"team": ["billing", "sales", "tech"], "refund": ["false", "true"], "anger": ["0", "1", "2"]}


@pytest.fixture
def evaluate(server, tmp_path, capsys):
    def run(lines, *flags, address=server.address):
        path = write_lines(tmp_path / "examples.jsonl", lines)
        return command(capsys, "eval", path, f"--address={address}", *flags)

    return run


def over_http(server, state, questions=ASKED):
    """Gives each question's probabilities by option, and its confidence."""
    found = {}
    for name, own in ask(server.http_url, example(state, questions)).json["answers"].items():
        if (yes := own.get("noul")) is not None:
            own = {"probabilities": {"false": 1 - yes, "true": yes}, "confidence": abs(2 * yes - 1)}
        found[name] = own["probabilities"], own["confidence"]
    return found


@pytest.fixture(scope="module")
def labelled(server):
    """Examples whose labels follow the model's own probabilities, and those probabilities."""
    draws = random.Random(0)
    states = [f"Order {draws.random()} is {'late ' * (n % 7)}" for n in range(60)]
    answers = [over_http(server, state) for state in states]
    labels = [
        {name: draws.choices(list(by_id), by_id.values())[0] for name, (by_id, _) in own.items()}
        for own in answers
    ]
    return [example(state, **own) for state, own in zip(states, labels, strict=True)], answers


def columns(labelled, name):
    lines, answers = labelled
    truth = np.array([IDS[name].index(line["labels"][name]) for line in lines])
    probabilities = np.array([[own[name][0][id] for id in IDS[name]] for own in answers])
    return truth, probabilities, np.array([own[name][1] for own in answers])


def test_every_metric_equals_scikit_learns(evaluate, labelled):
    ended = evaluate(labelled[0], "--json", "--precision=0.5")
    assert (ended.status, ended.json["rows"], list(ended.json["questions"])) == (0, 60, [*ASKED])
    automated = []
    for name, ours in ended.json["questions"].items():
        truth, probabilities, confidences = columns(labelled, name)
        chosen, top, classes = probabilities.argmax(1), probabilities.max(1), range(len(IDS[name]))
        is_right = chosen == truth
        accuracies, means = calibration_curve(is_right, top, n_bins=10)
        counts = np.histogram(top, 10, (0, 1))[0]
        expected = {
            "accuracy": metrics.accuracy_score(truth, chosen),
            "accuracy_interval": list(binomtest(is_right.sum(), 60).proportion_ci(method="wilson")),
            "majority_accuracy": np.bincount(truth).max() / 60,
            "log_loss": metrics.log_loss(truth, probabilities, labels=classes),
            "brier": ((probabilities - np.eye(len(classes))[truth]) ** 2).sum(1).mean(),
            "calibration_error": np.average(abs(accuracies - means), weights=counts[counts > 0]),
        }
        if name == "anger":
            expected["mean_error"] = metrics.mean_absolute_error(truth, probabilities @ classes)
        for key, value in expected.items():
            assert ours[key] == pytest.approx(value, abs=1e-5), (name, key)
        brier = metrics.brier_score_loss(truth, probabilities, labels=classes, scale_by_half=False)
        assert ours["brier"] == pytest.approx(brier, abs=1e-5)
        assert [each["accuracy"] for each in ours["reliability"]] == pytest.approx(accuracies)

        matrix = metrics.confusion_matrix(truth, chosen, labels=classes)
        np.fill_diagonal(matrix, 0)
        commonest = sorted(matrix[matrix > 0], reverse=True)[:5]
        assert [each["rows"] for each in ours["confusions"]] == commonest
        for each in ours["confusions"]:
            names = ASKED[name]["criteria"] if name == "anger" else IDS[name]
            cell = names.index(each["label"]), names.index(each["answer"])
            assert matrix[cell] == each["rows"]

        precisions, _, thresholds = metrics.precision_recall_curve(is_right, confidences)
        reaching = np.flatnonzero(precisions[:-1] >= 0.5)
        assert bool(ours["automation"]) == bool(len(reaching))
        if own := ours["automation"]:
            threshold = thresholds[reaching[0]]
            assert own["threshold"] == pytest.approx(threshold, abs=1e-5)
            assert own["precision"] == pytest.approx(precisions[reaching[0]])
            assert own["coverage"] == (confidences >= threshold).mean()
            assert own["coverage"] == (confidences >= own["short_threshold"]).mean()
            automated.append(own["coverage"])
    assert any(0 < coverage < 1 for coverage in automated)


def test_rows_may_differ_in_their_options(evaluate, server):
    lines, by_row = [], []
    for row, ids in enumerate(["ab", "cba", "d", "eabc", "ba"]):
        questions = {"next": {"type": "choice", "criteria": dict.fromkeys(ids)}}
        lines.append(example(f"Screen {row}", questions, next=ids[-1]))
        by_row.append(over_http(server, f"Screen {row}", questions)["next"][0])
    ours = evaluate(lines, "--json").json["questions"]["next"]
    truth, classes = [line["labels"]["next"] for line in lines], list("abcde")
    by_id = np.array([[own.get(id, 0) for id in classes] for own in by_row])
    assert (ours["majority_label"], ours["majority_accuracy"]) == ("a", 0.4)
    assert (ours["log_loss"], ours["brier"]) == pytest.approx(
        (
            metrics.log_loss(truth, by_id, labels=classes),
            metrics.brier_score_loss(truth, by_id, labels=classes),
        ),
        abs=1e-5,
    )


def test_a_temperatures_effect_is_that_on_rows_that_it_was_not_fitted_to(evaluate, labelled):
    fit = evaluate(labelled[0], "--json").json["calibration"]["choice"]
    truth, probabilities, _ = columns(labelled, "team")
    grid = probabilities ** (1 / np.geomspace(0.2, 20, 4000))[:, None, None]
    losses = -np.log(grid[:, range(60), truth] / grid.sum(2))  # [temperatures, rows]
    folds = GroupKFold(5, shuffle=True, random_state=0).split(truth, groups=range(60))
    held_out = sum(losses[losses[:, train].sum(1).argmin(), test].sum() for train, test in folds)
    assert fit["after"]["log_loss"] == pytest.approx(held_out / 60, abs=2e-4)
    assert fit["after"]["log_loss"] > losses.mean(1).min() + 1e-3


def test_calibration_finds_the_factor_that_the_logits_were_scaled_by(evaluate, decider, tmp_path):
    factors = {"choice": 3.0, "noul": 0.5, "score": 2.0}

    def scaled_by(name, factors):
        config = {"temperature_by_type": {type: 1 / own for type, own in factors.items()}}
        model = deciders.configured(
            Path(decider.model), tmp_path / name, config | {"images": False}
        )
        return dataclasses.replace(decider, model=model, cache_mib=64)

    with LocalServer(scaled_by("true", {}), http_port=0) as true:
        answers = over_http(true, "Hello")
    # The labels have exactly the true model's odds, to one in 200.
    labels = {
        name: np.array(list(by_id))[np.cumsum([*by_id.values()]).searchsorted(np.r_[0.5:200] / 200)]
        for name, (by_id, _) in answers.items()
    }
    lines = [example("Hello", **{name: own[n] for name, own in labels.items()}) for n in range(200)]
    settings, path = scaled_by("scaled", factors), tmp_path / "calibration.json"
    with LocalServer(settings) as scaled:
        ended = evaluate(lines, "--json", f"--save-calibration={path}", address=scaled.address)
    saved = json.loads(path.read_text())
    assert saved == {
        "format_version": 1,
        "fingerprint": ended.json["fingerprint"],
        "temperatures": pytest.approx(factors, rel=0.03),
    }

    with LocalServer(dataclasses.replace(settings, calibration=path), http_port=0) as calibrated:
        for name, (by_id, _) in over_http(calibrated, "Hello").items():
            assert by_id == pytest.approx(answers[name][0], abs=0.01)
        # A second fit, to one type alone, is still for the model without any calibration.
        lines = [line | {"labels": {"team": line["labels"]["team"]}} for line in lines]
        again = evaluate(lines, "--json", f"--save-calibration={path}", address=calibrated.address)
    assert again.json["fingerprint"] != saved["fingerprint"]
    assert again.json["calibration"]["choice"]["temperature"] == pytest.approx(3, rel=0.03)
    assert json.loads(path.read_text()) == saved


def asking_for(wanted):
    criteria = dict.fromkeys(IDS["team"])
    return {"team": {"type": "choice", "instructions": wanted, "criteria": criteria}}


def plant(monkeypatch, bias):
    """Makes the model favour the option that its question names, and adds this to each position."""

    def logits(format, question, outputs):
        return np.array([2.0 * (option.id == question.goal) for option in question.options]) + bias

    monkeypatch.setattr(Decider, "logits", logits)
    return [example("Hello", asking_for(id), team=id) for id in IDS["team"] * 8]


@pytest.mark.parametrize(
    ("bias", "position", "words"),
    [([0, 0, 5], -1, "the last option"), ([5, 0, 0], 0, "the first"), ([0, 5, 0], 1, "option 2")],
)
def test_a_planted_position_bias_is_reported(evaluate, monkeypatch, bias, position, words):
    lines = plant(monkeypatch, bias)
    own = evaluate(lines, "--json", "--shuffle").json["questions"]["team"]
    assert own["position_bias"] == {"position": position, "answered": 1, "labelled": 1 / 3}
    assert own["shuffle"] == {"rows": 24, "changed": 1, "same_position": 1}
    assert f"Warning: The model chose {words}" in evaluate(lines).out  # That needs no --shuffle.


def test_a_sound_model_gets_no_warning_and_no_temperature(evaluate, monkeypatch, tmp_path):
    lines, path = plant(monkeypatch, [0, 0, 0]), tmp_path / "calibration.json"
    ended = evaluate(lines[2::3] * 3, "--json", "--shuffle", f"--save-calibration={path}")
    own = ended.json["questions"]["team"]  # The last option is always right here.
    assert (own["accuracy"], own["position_bias"], own["automation"]["coverage"]) == (1, None, 1)
    assert own["shuffle"] == {"rows": 24, "changed": 0, "same_position": 0}
    assert ended.json["calibration"] == {"choice": None}
    assert ended.status == 1 and "no temperature was found" in ended.error
    assert not path.exists()


def test_a_model_that_is_always_wrong_automates_nothing(evaluate, monkeypatch):
    lines = [line | {"labels": {"team": "tech"}} for line in plant(monkeypatch, [9, 0, 0])]
    ended = evaluate(lines)
    assert ended.status == 0 and "no threshold reaches it" in ended.out


def test_a_model_that_changes_during_the_run_is_not_averaged(evaluate, monkeypatch):
    predict = Engine.predict

    async def replaced(engine, request):
        response = await predict(engine, request)
        response.fingerprint += "new" * (request.text == "b")
        return response

    monkeypatch.setattr(Engine, "predict", replaced)
    ended = evaluate([example(state, team="tech") for state in "ab"])
    assert ended == (1, "", "s1 eval: the server's model changed during the run, at line 2\n")


@pytest.mark.parametrize("flag", ["--report", "--save-calibration"])
def test_an_output_is_checked_before_the_run_and_never_replaces_the_input(evaluate, tmp_path, flag):
    for name, cause in (("examples.jsonl", "is the input itself"), ("a/b", "there is no folder")):
        ended = evaluate([example("Hello", team="tech")], f"{flag}={tmp_path / name}")
        assert (ended.status, ended.out) == (1, "") and cause in ended.error


@pytest.mark.slow
@needs_programs("chromium")
def test_the_report_is_one_file_in_which_users_text_stays_text(evaluate, monkeypatch, tmp_path):
    from playwright.sync_api import sync_playwright

    markup = '<img src=x onerror="document.title=1"></table><script>document.title=2</script>'
    markup += "{{ 7 * 7 }}$\\frac$&amp;"
    name, label, path = f"name{markup}", f"label{markup}", tmp_path / "report.html"
    plant(monkeypatch, [5, 0])
    asked = {name: {"type": "choice", "instructions": markup, "criteria": {"a": markup, label: ""}}}
    lines = [example(f"{n}{markup}\n\x1b\u202e", asked, **{name: label}) for n in range(12)]
    lines[0]["state"] = screenshot(png(900, 300))
    lines[1]["labels"] = {markup: "a"}
    assert evaluate(lines, f"--report={path}").out.replace("\n", "").isprintable()

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(path.as_uri())
        text, tags = page.inner_text("body"), page.evaluate("[...document.all].map(e => e.tagName)")
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert page.title() == "Evaluation of examples.jsonl"
    assert fetched == [path.as_uri()]
    assert "SCRIPT" not in tags and Counter(tags)["TR"] == 1 + 10
    assert len(widths) == 4 and all(widths) and 640 in widths  # Three are charts.
    assert all(each in text for each in (name, label, f"a: {markup}", f"2{markup}\n\\x1b\\u202e"))
    assert (
        "Left out line 2: it has a label for '<img" in text and "The model chose the first" in text
    )
