"""The commands, with all three types of question, structured states and several images."""

import json
import re

import duckdb
import pytest

from s1_client import Client
from s1_server import LocalServer, cli
from s1_server.cli.record.writer import RollingWriter
from s1_server.json_questions import parse_questions
from support.samples import png

STATE = {"customer": "Ann, of Bath", "orders": list(range(100, 109))}
NAMED = {
    "late": {"type": "noul", "instructions": "Is it late?"},
    "anger": {"type": "score", "instructions": "How upset?", "criteria": ["Calm", "Furious"]},
}
QUESTIONS = [question.message() for question in parse_questions(NAMED)]
FILES = [png(448, 160), png(256, 256)]
FORM = {
    "id": "form",
    "options": [
        {"id": f"{e} {a}", "element_id": e} for e in ("name", "ok") for a in ("do", "skip")
    ],
}


@pytest.fixture(scope="module")
def address(decider):
    with LocalServer(decider) as server:
        yield server.address


@pytest.fixture(scope="module")
def client(address):
    with Client(address) as client:
        yield client


@pytest.fixture
def s1(address, capsys, tmp_path, monkeypatch):
    def run(command, *flags, status=0):
        assert cli.main([command, f"--address={address}", *flags]) == status
        return "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    (tmp_path / "state.json").write_text(json.dumps(STATE, indent=2), "utf-16")
    (tmp_path / "named.json").write_text(json.dumps(NAMED))
    for name, file in zip("ab", FILES, strict=True):
        (tmp_path / f"{name}.png").write_bytes(file)
    return run


def test_predict_asks_each_type_from_flags(s1, client):
    noul, score = client.predict(QUESTIONS, state=STATE, images=FILES).answers
    state = "--state-file=state.json", "--image=a.png", "--image=b.png"
    printed = s1("predict", *state, "--type=noul", "--goal=Is it late?")
    assert re.search(rf"{noul.noul:.1%} #* +yes", printed)
    levels = "--option=Calm", "--option=Furious"
    printed = s1("predict", *state, "--type=score", "--goal=How upset?", *levels)
    assert f"(score {score.score:.2f}, confidence {score.confidence:.2f})" in printed


def test_files_may_hold_the_http_apis_questions(s1, client, tmp_path):
    expected = client.predict(QUESTIONS, state=STATE, images=FILES).answers
    line = {"state": STATE, "questions": NAMED, "image_files": ["a.png", "b.png"]}
    (tmp_path / "requests.jsonl").write_text(json.dumps(line))
    in_file = json.loads(s1("predict", "--requests=requests.jsonl").split("\n")[0])["response"]
    flags = "--state-file=state.json", "--image=a.png", "--image=b.png", "--questions=named.json"
    for response in (in_file, json.loads(s1("predict", *flags, "--json"))):
        noul, score = response["answers"]
        assert (noul["noul"], score["score"]) == (expected[0].noul, expected[1].score)


@pytest.mark.parametrize("flag", ["--questions", "--state-file"])
def test_a_file_in_a_code_fence_is_called_not_json(s1, tmp_path, flag):
    (tmp_path / "fenced.json").write_text(f"```json\n{json.dumps(NAMED)}\n```\n")
    other = "--text=x" if flag == "--questions" else "--questions=named.json"
    printed = s1("predict", f"{flag}=fenced.json", other, status=1)
    assert "fenced.json is not JSON" in printed and "remove the ``` lines" in printed


def test_a_file_of_questions_loses_no_key(s1, tmp_path):
    (tmp_path / "more.json").write_text(json.dumps({"q": NAMED["late"] | {"image": "a.png"}}))
    assert "unknown key 'image'" in s1("predict", "--text=x", "--questions=more.json", status=1)


def test_predict_shows_each_elements_choice(s1, client, tmp_path):
    (tmp_path / "form.json").write_text(json.dumps([FORM]))
    [answer] = client.predict([FORM], text="x").answers
    shown = re.findall(
        r"element (\w+): (.*) at", s1("predict", "--text=x", "--questions=form.json")
    )
    assert shown == [(each.element_id, each.choice) for each in answer.elements] != []


def test_explain_lists_a_structured_states_items(s1):
    printed = s1("explain", "--state-file=state.json", "--questions=named.json")
    items = re.findall(r"item (\d+): (.*)", printed)
    assert len(items) == 20 and {("1", '{"customer": "Ann, of Bath",'), ("3", "101,")} < set(items)


def test_explain_draws_each_image(s1, tmp_path):
    s1("explain", "--image=a.png", "--image=b.png", "--questions=named.json", "--output=e.png")
    drawn = sorted(path.stem for path in tmp_path.glob("e*"))
    assert drawn == ["e-1-image1", "e-1-image2", "e-2-image1", "e-2-image2"]


def test_parquet_keeps_the_new_fields_in_new_columns(client, tmp_path):
    capture = {"kinds": ["decision", "attention_map"], "layers": [4]}
    response = client.predict([*QUESTIONS, FORM], images=FILES, capture=capture)
    writer = RollingWriter(tmp_path, max_bytes=1 << 20, max_seconds=60)
    for record in response.records:
        writer.add(record)
    writer.finish_file()

    def select(columns, condition):
        return duckdb.sql(
            f"SELECT {columns} FROM '{tmp_path}/*.parquet' WHERE {condition}"
        ).fetchall()

    noul, score, form = response.answers
    [(*values, elements, kind)] = select(
        "answer_types, nouls, scores, input_tokens, elements, typeof(answers)", "kind = 'decision'"
    )
    assert values == [
        ["noul", "score", "choice"],
        [noul.noul, None, None],
        [None, score.score, None],
        response.usage.input_tokens,
    ]
    assert [(e["question_id"], e["element_id"], e["probabilities"]) for e in elements] == [
        ("form", each.element_id, dict(each.probabilities)) for each in form.elements
    ]
    assert kind == (
        "STRUCT(question_id VARCHAR, choice VARCHAR, confidence DOUBLE, "
        "probabilities MAP(VARCHAR, DOUBLE), logits MAP(VARCHAR, DOUBLE))[]"
    )
    maps = select("prompt_index, image_index, shape", "question_id = 'anger'")
    assert maps == [(0, 0, [5, 14]), (0, 1, [8, 8]), (1, 0, [5, 14]), (1, 1, [8, 8])]


def test_predict_shows_structured_instructions_and_levels(s1, tmp_path):
    asked = {"type": "score", "instructions": ["Mood?"], "criteria": [{"is": "calm"}, ""]}
    (tmp_path / "structured.json").write_text(json.dumps({"q": asked}))
    title, first, second, *_ = s1("predict", "--text=x", "--questions=structured.json").splitlines()
    assert title.startswith('["Mood?"]') and first.endswith('{"is": "calm"}') and second[-1] == "1"
