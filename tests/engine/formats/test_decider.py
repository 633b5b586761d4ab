"""The decider format against its maker's code, through a real server and TypeSafe's own SDK."""

import dataclasses
import functools
import json

import numpy as np
import pytest
from decider import systemone, vision_reader
from decider.images import place_images
from decider.infer import Decider
from decider.prompt_fast import build_rows
from transformers import AutoTokenizer
from typesafe_sdk import Image

from s1.v1.decision_pb2 import PredictRequest
from s1_client import to_numpy
from s1_engine import LoadError, Settings
from s1_engine.core.messages import Request
from s1_engine.loading.checkpoint import Checkpoint
from s1_server import cases
from s1_server.cli import main
from support import deciders
from support.calls import refused
from support.decider_images import stock_with_images
from support.samples import SHARED, logits, needs_shared, png, serve, tree
from support.stock import attending_with
from support.system_one import (
    COUNTS,
    LONG_ARRAYS,
    STATES,
    TICKET,
    TYPES,
    assert_as_decider_answers,
    choice,
    messages,
    serving,
)


@pytest.fixture(scope="module")
def served(decider):
    with serving(dataclasses.replace(decider, cache_mib=64)) as both:
        yield both


@pytest.fixture
def sdk(served):
    return served[0]


@pytest.fixture
def client(served):
    return served[1]


@pytest.fixture(scope="module")
def maker(decider):
    return Decider(decider.model, device="cpu", use_graphs=False)


@pytest.fixture(autouse=True)
def unrounded(monkeypatch):
    monkeypatch.setattr(systemone, "round", lambda value, _: value, raising=False)


@pytest.mark.parametrize("state", STATES, ids=range(len(STATES)))
def test_all_three_types_match_the_makers_code(sdk, maker, state):
    assert_as_decider_answers(sdk, maker, state, TYPES)


def test_both_label_forms_match_the_makers_code(sdk, maker):
    assert_as_decider_answers(sdk, maker, TICKET, COUNTS)
    assert_as_decider_answers(sdk, maker, LONG_ARRAYS, {"alone": COUNTS["11"]})


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"temperature": 0.4, "isolated_levels": True},
        {"temperature": 2, "temperature_by_type": {"noul": 0.5}, "neutralize_none": False},
        {"temperature_by_options": {"a": 2.0, "b": -0.8, "min": 0.3}, "isolated_levels": True},
        {"temperature_by_options": {"a": 1.0, "b": -0.4}, "trained_on": "notes are ignored"},
    ],
    ids=json.dumps,
)
def test_each_setting_means_what_it_does_to_the_maker(decider, tmp_path, whole_decider, config):
    folder = str(deciders.configured(whole_decider[0], tmp_path, config))
    maker = Decider(folder, device="cpu", use_graphs=False)
    with serving(dataclasses.replace(decider, model=folder)) as (sdk, _):
        assert_as_decider_answers(sdk, maker, TICKET, TYPES | {"11": COUNTS["11"]})


def test_what_the_api_allows_and_the_maker_refuses_is_answered(sdk, maker):
    single = {"one": choice(1), "level": {"type": "score", "instructions": "?", "criteria": ["a"]}}
    one, level = sdk.system_one(state=TICKET, questions=single).answers.values()
    assert (one.choice, one.probabilities, one.confidence) == ("queue 0", {"queue 0": 1}, 1)
    assert (level.score, level.probabilities, level.confidence) == (0, {0: 1}, 1)
    for asked in (choice(3), TYPES["anger"]):
        bare = {"q": {key: value for key, value in asked.items() if key != "instructions"}}
        spelled = {"q": asked | {"instructions": "Which answer fits the context?"}}
        ours = sdk.system_one(state=TICKET, questions=bare).answers["q"].probabilities
        theirs = maker.system_one(TICKET, spelled)["answers"]["q"]["probabilities"]
        assert list(ours.values()) == pytest.approx(list(theirs.values()), abs=1e-4)


def test_grpc_answers_as_the_maker_does(client, maker):
    questions = [
        {"id": "refund", "type": "noul", "goal": "Refund?"},
        {"id": "left", "type": "noul", "options": [{"id": "true", "label": "They left"}]},
        {
            "id": "anger",
            "type": "score",
            "goal": "Upset?",
            "options": [{"id": "Calm"}, {"id": "Mad"}],
        },
    ]
    named = {
        "refund": TYPES["refund"],
        "left": {"type": "noul", "criteria": {"true": "They left"}},
        "anger": {"type": "score", "instructions": "Upset?", "criteria": ["Calm", "Mad"]},
    }
    expected = maker.system_one(LONG_ARRAYS, named)["answers"]
    for answer in client.predict(questions, state=LONG_ARRAYS).answers:
        theirs = expected[answer.question_id]
        assert answer.type == theirs["type"]
        assert getattr(answer, answer.type) == pytest.approx(theirs[answer.type], abs=1e-4)
        assert answer.HasField("noul") != answer.HasField("score")


@pytest.fixture(scope="module")
def with_images(whole_decider):
    return stock_with_images(*whole_decider)


FILES = {"a": png(300, 200, 1), "b": png(90, 400, 2), "large": png(1100, 700, 3)}


@pytest.mark.parametrize(
    "shape",
    [
        lambda image: image["large"],
        lambda image: {"image": image["a"]},
        lambda image: {"before": image["b"], "note": "Compare", "after": [image["a"], image["b"]]},
        lambda image: [0, 1, 2, image["a"], 4, 5, image["large"], 7],
    ],
    ids=["over the pixel budget", "one", "several", "in a long array"],
)
def test_images_match_transformers(sdk, with_images, shape):
    state = shape({name: Image(file) for name, file in FILES.items()})
    ours = sdk.system_one(state=state, questions={"q": choice(12)}).answers["q"].probabilities
    rendered = systemone.render_state(shape({name: f"<{name}>" for name in FILES}))
    used = {f"<{name}>": file for name, file in FILES.items() if f"<{name}>" in rendered}
    text, files = place_images(rendered, {}, used, 4, vision_reader.reference_text)
    assert list(ours.values()) == pytest.approx(with_images(text, files, choice(12))[0], abs=1e-4)


def test_images_without_a_mention_go_first(client, with_images):
    asked, (a, b) = choice(3), (FILES["a"], FILES["b"])
    for fields, text, files in [
        ({"image": a}, "the image", [a]),
        ({"images": [a, b], "text": TICKET}, TICKET, [a, b]),
        ({"image": b, "images": {"@": a, "@@": b}, "text": "@@@"}, "image 2image 3", [b, b, a]),
    ]:
        [answer] = client.predict(messages({"q": asked}), **fields).answers
        ours = [answer.probabilities[name] for name in asked["criteria"]]
        assert ours == pytest.approx(with_images(text, files, asked)[0], abs=1e-4)


def test_every_question_shares_the_state_and_the_cache_keys_on_content(sdk, client):
    def ask(file, questions):
        before = client.server_info()
        sdk.system_one(state={"photo": Image(file), "log": tree(500)}, questions=questions)
        after = client.server_info()
        return after.cache.hits - before.cache.hits, after.steps.rows - before.steps.rows

    hits, cold = ask(png(64, 64, 7), TYPES)
    again, cached = ask(png(64, 64, 7), TYPES)  # The SDK draws a new reference for each Image.
    assert (hits, again) == (0, 1) and 500 + 64 < cold - cached < 2 * 500
    assert ask(png(64, 64, 8), TYPES) == (0, cold)


def test_the_word_that_opens_every_question_is_computed_once(client, maker):
    one, two = (
        client.predict(messages(asked), text=TICKET, skip_cache=True).usage
        for asked in ({"a": choice(2)}, {"a": choice(2), "b": choice(3)})
    )
    shared = maker.m.tok.encode(f"Context:\n{TICKET}") + maker.m.tok.encode("\n\nQuestion:")
    assert one.computed_tokens == one.prompt_tokens
    assert two.computed_tokens == two.prompt_tokens - len(shared)


def test_a_long_state_is_refused_and_never_cut(decider, maker):
    limit, num_fixed = 32_768, len(maker.m.tok.encode("Context:\n"))
    with serve(decider, max_request_tokens=1000) as client:  # Computing it would take minutes.
        ask = functools.partial(refused, client.predict, messages({"q": choice(2)}))
        assert "(max_request_tokens)" in ask(text=tree(limit - num_fixed)).details()
        assert "a state of at least 39999 tokens" in ask(state=[0] * 40_000).details()
        cause = ask(text=tree(limit - num_fixed + 1)).details()
    assert cause == "text: makes a state of 32769 tokens; the limit is 32768 (max_state_tokens)"


def test_a_lens_and_the_records_follow_isolated_levels(client):
    capture = {"kinds": ["logit_lens", "hidden_state"], "layers": [4]}
    response = client.predict(messages({"q": TYPES["twins"]}), text=TICKET, capture=capture)
    [lens] = (record.logit_lens for record in response.records if record.HasField("logit_lens"))
    assert dict(lens.probabilities) == pytest.approx(
        dict(response.answers[0].probabilities), abs=1e-5
    )
    rows = {r.prompt_index: r.tensor.data for r in response.records if r.HasField("tensor")}
    assert sorted(rows) == [0, 1, 2] and rows[0] == rows[1] != rows[2]


def test_each_image_has_an_attention_map(client, with_images, whole_decider):
    images, capture = (
        {"<b>": FILES["b"], "<a>": FILES["a"]},
        {"kinds": ["attention_map"], "layers": 4},
    )
    asked = messages({"q": choice(2)})
    records = client.predict(asked, images=images, text="<a> <b>", capture=capture).records
    with attending_with("eager", whole_decider[1]):
        files = FILES["a"], FILES["b"]
        _, output, is_image = with_images(
            "image 1 image 2", files, choice(2), output_attentions=True
        )
    assert [record.image_index for record in records] == [1, 0]
    ours = np.concatenate([to_numpy(record.tensor).ravel() for record in records])
    np.testing.assert_allclose(ours, output.attentions[-1][0, :, -1].mean(0)[is_image], atol=1e-5)


def test_an_attention_maps_characters_skip_the_numbering(client):
    state = {"rows": [{"a": 1}, "b", {}, [2], 3, 4, 5, 6]}
    capture = {"kinds": ["attention_map"], "layers": 4}
    [record] = client.predict(messages({"q": choice(2)}), state=state, capture=capture).records
    text, spans = json.dumps(state), zip(record.char_starts, record.char_ends, strict=True)
    assert "".join(text[start:end] for start, end in spans) == text


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"layout": "xml"}, "layout = 'xml' is not supported"),
        ({"layout": "plain", "chat_template": True}, "chat_template = True does not go with"),
        ({"layout": "chat"}, "has no chat template"),
        ({"schema_first": True}, "schema_first = True is not supported"),
        ({"second_reading": {"below": 0.5}}, "second_reading = .* is not supported"),
        ({"temperature": 0}, "temperature = 0 is not a positive number"),
        ({"temperature": True}, "temperature = True is not a positive number"),
        ({"temperature_by_type": {"bool": 1}}, "may have only the keys choice, noul, score"),
        ({"temperature_by_type": {"noul": -1}}, "temperature_by_type.noul = -1 is not a positive"),
        ({"temperature_by_options": {"a": 1}}, "needs both a and b"),
        ({"temperature_by_options": {"a": 1, "b": None}}, "b = None is not a finite number"),
        (
            {"temperature_by_options": {"a": 1, "b": 1}, "temperature_by_type": {"noul": 1}},
            "does not go with temperature_by_type",
        ),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(
    whole_decider, tmp_path, config, cause
):
    with pytest.raises(LoadError, match=cause):
        Checkpoint(Settings(model=deciders.configured(whole_decider[0], tmp_path, config)))


def test_images_need_the_vision_folder(whole_decider, tmp_path):
    def modalities(name, config, has_folder):
        folder = deciders.configured(whole_decider[0], tmp_path / name, config)
        if not has_folder:
            (folder / "vision").unlink()
        return sorted(Checkpoint(Settings(model=folder)).names)

    assert modalities("off", {"images": False}, True) == modalities("none", {}, False) == ["text"]
    with pytest.raises(LoadError, match="vision lacks the vision tower's"):
        modalities("missing", {"images": True}, False)


def test_a_tokenizer_with_too_few_labels_is_refused(tiny, whole_decider, tmp_path):
    folder = deciders.configured(whole_decider[0], tmp_path, {})
    for path in folder.glob("tokenizer*"):
        path.unlink()
    AutoTokenizer.from_pretrained(tiny.model).save_pretrained(folder)
    with pytest.raises(LoadError, match="needs 255 labels"):
        Checkpoint(Settings(model=folder))


def test_random_weights_need_only_the_configuration_files(whole_decider, tmp_path):
    for path in whole_decider[0].rglob("*.json"):
        copy = tmp_path / path.relative_to(whole_decider[0])
        copy.parent.mkdir(exist_ok=True)
        copy.write_bytes(path.read_bytes())
    with serve(Settings(model=tmp_path, random_weights=True, device="cpu")) as client:
        red, other = (
            client.predict(messages(TYPES), image=file) for file in (png(9, 9), FILES["a"])
        )
    assert red.model == "decider-test (random weights)" and logits(red) != logits(other)


@pytest.mark.slow
def test_verify_and_bench_cover_it(decider, capsys):
    flags = [f"--model={decider.model}", "--device=cpu"]
    assert main(["verify", *flags]) == 0
    assert capsys.readouterr().out.count("probabilities equal the reference's") == 2
    assert not main(["bench", *flags, "--case=ticket-77-options", "--runs=1", "--baseline-runs=1"])
    [row, _] = (line for line in capsys.readouterr().out.split("\n") if "ticket-77" in line)
    assert "- " not in row.removeprefix("| ticket-77-options")


@needs_shared
def test_ids_under_qwens_own_tokenizer_are_the_makers(tmp_path):
    for path in (SHARED / "models/qwen3.5-4b").iterdir():
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "decider_config.json").write_text("{}")
    checkpoint = Checkpoint(Settings(model=tmp_path, random_weights=True))
    format, tokenizer = checkpoint.format, AutoTokenizer.from_pretrained(tmp_path)

    def ids(request):
        rows = [p.state + p.question_segments[0] for p in format.prompts(Request.of(request))]
        return [list(each.ids) for each in format.tokenizer.encode(rows)]

    published = "1905 25 198 1106 89064 10598 13 271 14162 25 8288 1199 30 198 3670 25 198 4205 8"
    published += " 874 198 5181 8 9542 198 15666 25 318"
    refund = PredictRequest(text="Charged twice.", questions=messages({"q": TYPES["refund"]}))
    assert ids(refund) == [list(map(int, published.split()))]
    for body in [*cases.load_bodies().values(), {"state": TICKET, "questions": COUNTS}]:
        rendered = map(systemone.render_question, body["questions"].values())
        rows = [[(each["question"], each["options"])] for each in rendered]
        theirs, _ = build_rows(tokenizer, body["state"], rows)
        assert ids(cases.from_body(body)) == [row["ids"] for row in theirs]
