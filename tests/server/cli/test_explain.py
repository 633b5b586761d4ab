"""`s1 explain`, against a real server."""

import dataclasses
import json
import re

import numpy as np
import pytest
from PIL import Image

from s1.v1 import decision_pb2 as pb
from s1_client import Answer, to_numpy
from s1_server import LocalServer, cli
from s1_server.cli.explain import figure
from s1_server.cli.explain.explanation import Explanation
from support.samples import TREE, encode, noise, png, question, tree

ASKED = ["--goal=Go", "--option=o0", "--option=o1"]
MAPS = {"kinds": ["attention_map"]}


@pytest.fixture
def explain(address, capsys, tmp_path, monkeypatch):
    def run(*arguments):
        status = cli.main(["explain", f"--address={address}", *map(str, arguments)])
        return status, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    (tmp_path / "screen.png").write_bytes(png(448, 160))
    return run


@pytest.fixture
def drawn(monkeypatch):
    """The explanation and the screen of each picture."""
    calls, draw = [], figure.draw
    monkeypatch.setattr(figure, "draw", lambda *a: calls.append(a[:2]) or draw(*a))
    return calls


def made_up(maps, characters=((), ())):
    asked = question("Go", "a", id="q")
    records = [pb.Record(question_id="q", logit_lens={"probabilities": {"o0": 1}})] * 3
    for layer, weights in maps.items():
        data = weights.astype("<f4").tobytes()
        tensor = pb.Tensor(dtype="float32", shape=weights.shape, data=data)
        spans = {"char_starts": characters[0], "char_ends": characters[1]}
        records.append(pb.Record(question_id="q", layer=layer, tensor=tensor, **spans))
    answer = Answer(question_id="q", probabilities={"o0": 1})
    return Explanation(pb.PredictResponse(model="model", answers=[answer]), asked, records, 0)


@pytest.mark.parametrize("layers", [[], [4]], ids=["all layers", "one"])
def test_the_picture_shows_the_servers_own_records(explain, client, drawn, layers):
    status, out, _ = explain("--image=screen.png", *ASKED, *(f"--layer={n}" for n in layers))
    assert status == 0 and "does not prove why" in out
    assert Image.open("explanation.png").width == 1320
    [(shown, _)], asked = drawn, [question("Go", "o0", "o1")]
    response = client.predict(asked, image="screen.png", capture=MAPS | {"layers": layers})
    expected = {record.layer: to_numpy(record.tensor) for record in response.records}
    np.testing.assert_equal(shown.maps, expected)
    assert shown.by_layer.shape == (5, 2)
    assert shown.by_layer[-1, 1] == pytest.approx(response.answers[0].probabilities["o1"], abs=1e-5)


def test_the_heat_lies_over_its_own_token(tmp_path):
    weights, screen = np.zeros((2, 4)), np.full((200, 400, 3), 255, np.uint8)
    weights[0, 3], screen[:100, 300:] = 0.5, 0  # The one black part of the screen.
    figure.draw(made_up({7: weights}), screen, tmp_path / "out.png")
    red, green, blue = np.array(Image.open(tmp_path / "out.png").convert("RGB"), int).T
    is_heat_on_black = (red > 50) & (red < 90) & (green < 10) & (blue < 40)
    assert is_heat_on_black.sum() > 100 * 100


def test_a_turned_screenshot_is_drawn_as_the_model_saw_it(explain, drawn, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "turned.png").write_bytes(encode(noise(448, 160), exif=exif))
    assert explain("--image=turned.png", *ASKED)[0] == 0
    [(shown, screen)] = drawn
    assert (screen.shape, shown.attention.shape) == ((448, 160, 3), (14, 5))


def test_a_trees_lines_are_listed_by_their_share(explain, client):
    status, out, _ = explain(f"--text={TREE}", *ASKED, "--layer=2")
    [record] = client.predict(
        [question("Go", "o0", "o1")], text=TREE, capture=MAPS | {"layers": [2]}
    ).records
    listed = re.findall(r"([\d.]+)%  line (\d): (.*)", out)
    assert status == 0 and len(listed) == 3
    assert all(TREE.splitlines()[int(number) - 1].strip() == line for _, number, line in listed)
    shares = [float(share) / 100 for share, _, _ in listed]
    in_text = to_numpy(record.tensor)[np.greater(record.char_ends, record.char_starts)].sum()
    assert shares == sorted(shares, reverse=True)
    assert sum(shares) == pytest.approx(in_text, abs=2e-4)


def test_a_token_counts_for_the_line_that_it_shows():
    text = 'a"\n\n  b\nc'
    characters = np.array([(0, 0), (0, 1), (1, 4), (4, 5), (5, 7), (7, 9), (9, 9)]).T
    lines = made_up({0: np.array([99, 1, 2, 4, 8, 16, 99])}, characters).top_lines(text, False)
    assert lines == [("line 4", "c", 16), ("line 3", "b", 12), ("line 1", 'a"', 3)]


@pytest.mark.filterwarnings("error")
def test_users_text_stays_text_and_each_question_gets_a_picture(explain, tmp_path):
    hostile = r"$\frac{$ <b>&保存" + "\x1b[2J\n" + "long " * 60
    options = [{"id": str(n), "label": hostile} for n in range(26)]
    listed = [{"id": "a/b", "goal": hostile, "options": options}, {"id": "..", "options": options}]
    (tmp_path / "questions.json").write_text(json.dumps(listed))
    status, out, _ = explain(f"--text={hostile}", "--questions=questions.json", "--output=w.svg")
    assert status == 0 and "\x1b" not in out
    assert sorted(path.name for path in tmp_path.glob("*.svg")) == ["w-1.svg", "w-2.svg"]
    assert "<b>" not in (tmp_path / "w-1.svg").read_text()


def test_long_labels_keep_their_ends_and_a_long_line_is_cut(explain, tmp_path):
    options = (f"--option=Open the details of order #{number}" for number in (4100, 4107))
    status, out, _ = explain(f"--text={tree(900)}", *options, "--output=out.svg")
    assert status == 0 and max(map(len, out.splitlines())) < 200
    assert all(end in (tmp_path / "out.svg").read_text() for end in ("#4100", "#4107"))


def test_a_sparse_answer_is_called_approximate(explain, tmp_path):
    flags = "--page-budget=9", "--page-scorer=quest", "--dense-questions"
    status, out, _ = explain(f"--text={tree(900)}", *ASKED, *flags, "--output=out.svg")
    assert status == 0
    for shown in (out, (tmp_path / "out.svg").read_text()):
        assert re.search(r"approximate: the budget was 9 of \d+ pages", shown)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--layer=3", "layer 3 is a DeltaNet layer"),
        ("--output=screen.png", "is the screenshot itself"),
        ("--output=out.txt", "must end in one of .png"),
        ("--output=missing/out.png", "there is no folder missing"),
        ("--page-scorer=quest", "page_budget is not"),
        ("--dense-questions", "page_budget is not"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(explain, tmp_path, flag, message):
    status, out, error = explain("--image=screen.png", *ASKED, flag)
    assert (status, out, error.count("\n")) == (1, "", 1) and message in error
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [png(448, 160)]


def test_missed_maps_are_an_error(explain, tiny, tmp_path):
    listed = [{"id": str(n), "options": [{"id": str(n)}]} for n in range(63)]
    (tmp_path / "questions.json").write_text(json.dumps(listed))
    with LocalServer(dataclasses.replace(tiny, telemetry_queue_mib=1)) as server:
        flags = f"--address={server.address}", "--questions=questions.json"
        status, _, error = explain(f"--text={tree(1500)}", *flags)
    assert status == 1 and "--telemetry-queue-mib" in error
