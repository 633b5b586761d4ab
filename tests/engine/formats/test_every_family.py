"""Promise 2, telemetry and `s1 verify` hold for Kev, Strands Decider and chat as for the others."""

import dataclasses
import json
import re

import pytest

from s1_client import to_numpy
from s1_server.cli import main
from support.calls import refused
from support.families import assert_same_however_served
from support.samples import launches, logits, serve
from support.system_one import COUNTS, LONG_ARRAYS, TICKET, TYPES, choice, messages
from support.taped import TapedCapturer

FAMILIES = ["kev", "strands", "chat"]


@pytest.fixture(scope="module", params=FAMILIES)
def settings(request):
    return dataclasses.replace(request.getfixturevalue(request.param), cache_mib=64)


@pytest.fixture(scope="module")
def client(settings):
    with serve(settings) as client:
        yield client


def test_an_answer_is_the_same_however_it_is_served(settings):
    bodies = [(TICKET, TYPES), (TICKET * 9, {"11": COUNTS["11"], "refund": TYPES["refund"]})]
    requests = [{"text": text, "questions": messages(asked)} for text, asked in bodies]
    assert_same_however_served(settings, requests, tolerance=1e-5)


def test_graphs_pass_the_gate_and_give_eagers_bits(settings, client, monkeypatch):
    TapedCapturer().install(monkeypatch)
    asked = messages({"q": choice(3), "refund": TYPES["refund"]})
    with serve(settings, graph_max_tokens=384) as graphed:
        ours = graphed.predict(asked, text=TICKET)
        assert launches(ours) == ["whole"] and not graphed.server_info().graphs.gate_failures
    assert logits(ours) == logits(client.predict(asked, text=TICKET, skip_cache=True))


def test_a_captured_lens_ends_in_the_answer_also_across_steps(client):
    bare = {"type": "choice", "criteria": dict.fromkeys(map(str, range(255)))}
    asked, last = messages({"a": choice(70), "b": bare}), len(client.server_info().layer_types) - 1
    capture = {"kinds": ["logit_lens"], "layers": [0, last]}
    response = client.predict(asked, text=TICKET, capture=capture)
    assert len(response.executions) > 1 or client.server_info().format == "chat"
    for answer in response.answers:
        own = (r.logit_lens for r in response.records if r.question_id == answer.question_id)
        first, final = (dict(lens.probabilities) for lens in own)
        assert first != final == pytest.approx(dict(answer.probabilities), abs=1e-5)


@pytest.mark.parametrize(
    "state",
    [" \n Sampleton <|box_end|> é😀 4711\n", {"a\n": [None, True, 'x"\\y\n Sampleton'], "n": 4711}],
    ids=["text", "structured"],
)
def test_an_attention_maps_characters_are_the_requests(client, state):
    capture = {"kinds": ["attention_map"], "layers": 2}
    [record] = client.predict(messages({"q": choice(2)}), state=state, capture=capture).records
    text = state if isinstance(state, str) else json.dumps(state, ensure_ascii=False)
    spans = list(zip(record.char_starts, record.char_ends, strict=True))
    assert len(spans) == len(weights := to_numpy(record.tensor)) and 0 < weights.sum() < 1
    assert spans == sorted(spans) and spans[-1][1] <= len(text)
    pieces = [text[start:end] for start, end in spans]
    assert [piece for piece in pieces if re.search(r"\d", piece)] == list("4711")
    assert "Sampleton" in "".join(pieces)


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_json_that_would_be_indented_to_megabytes_is_refused(request, family):
    chain = 0
    for _ in range(150):
        chain = [chain]
    deep = [chain] * 200
    with serve(request.getfixturevalue(family)) as client:
        as_state = refused(client.predict, messages(TYPES), state=deep)
        as_option = refused(
            client.predict,
            messages({"q": choice(2) | {"criteria": {"a": deep}}}),
            state=LONG_ARRAYS,
        )
    assert all("(max_expanded_text_bytes)" in each.details() for each in (as_state, as_option))


@pytest.mark.slow
@pytest.mark.parametrize("weights", [[], ["--random-weights"]], ids=["stored", "random"])
def test_verify_covers_it(settings, weights, capsys):
    flags = [f"--model={settings.model}", "--device=cpu", *weights]
    assert main(["verify", *flags, *(["--format=chat"] if settings.format else [])]) == 0
    assert "text: probabilities equal the reference's" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"goal": "a", "goal_json": '"b"'},
            "questions[0].goal, questions[0].goal_json: both are set",
        ),
        ({"goal_json": "{"}, "questions[0].goal_json: is not valid JSON"),
        ({"options": [{"id": "a", "label_json": "1"}]}, "options[0].label_json: must be a string"),
        ({"goal_json": json.dumps([0] * 400_000)}, "(max_text_bytes)"),
    ],
)
def test_bad_structured_content_is_refused_over_grpc(client, fields, cause):
    asked = {"id": "q", "options": [{"id": "a"}]} | fields
    assert cause in refused(client.predict, [asked], text=TICKET).details()
