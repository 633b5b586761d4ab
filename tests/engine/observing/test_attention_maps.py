"""Attention maps, through a real server, against Transformers' eager attention."""

import dataclasses
import threading

import grpc
import numpy as np
import pytest

from s1_client import to_numpy
from s1_engine import Settings
from s1_engine.preprocessing import Preprocessor
from s1_server import cases
from support import checkpoints
from support.checkpoints import FULL, LINEAR
from support.records import assert_numbered, kind, of_kind, subscribed, through_decisions
from support.samples import QUESTIONS, TREE, launches, logits, png, question, serve, tree
from support.stock import StockCua, StockSmol, cua_prompt, smol_prompt
from support.taped import TapedCapturer
from support.waiting import PATIENCE

TOLERANCE = 1e-3
MAPS = {"kinds": ["attention_map"]}
AWKWARD = ' \n  button "保存 🙂"\r\n\tcafe\u0301  x \n'
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def assert_true_maps(records, stock, questions, layers=None, **screen):
    """Each value by itself is within the tolerance, and each question has each layer once."""
    for asked in questions:
        expected = stock.attention(asked, **screen)
        own = [record for record in records if record.question_id == asked.id]
        assert [record.layer for record in own] == (layers or list(expected)) != []
        for record in own:
            truth = expected[record.layer][record.token_start : record.token_end]
            assert (kind(record), record.tensor.dtype) == ("attention_map", "float32")
            np.testing.assert_allclose(to_numpy(record.tensor).ravel(), truth, rtol=TOLERANCE)


@on_each_device
@pytest.mark.parametrize("group", [3, 4, 5, 6, 7])
def test_maps_match_eager_attention(tmp_path, device, group):
    config = checkpoints.tiny_config(
        num_attention_heads=2 * group, layer_types=[FULL, LINEAR, FULL]
    )
    base, adapters = checkpoints.write(tmp_path, config)
    settings = Settings(model=base, adapter=adapters, device=device, dtype="float32")
    stock = StockCua(settings)
    with serve(settings, graph_max_tokens=1024) as client:
        for screen in ({"image": png(448, 160)}, {"text": tree(150)}):
            response = client.predict(QUESTIONS[:2], capture=MAPS, **screen)
            assert set(launches(response)) == {"whole" if device == "cuda" else "no_cuda"}
            assert_true_maps(response.records, stock, QUESTIONS[:2], **screen)


@pytest.mark.slow
def test_smolvlm_with_its_trained_weights():
    asked, stock = question("Which town is filled in?", "London", "Sampleton"), StockSmol()
    image = (cases.FOLDER / "delivery-640x480.png").read_bytes()
    text = cases.load()["text-712"].text + AWKWARD
    with serve(Settings(model="smolvlm", device="cpu")) as client:
        seen, read = (
            client.predict([asked], capture=MAPS, **screen).records
            for screen in ({"image": image}, {"text": text})
        )
    assert_true_maps(seen, stock, [asked], list(range(30)), image=image)
    assert_true_maps(read, stock, [asked], list(range(30)), text=text)
    assert seen[0].tensor.shape == [8, 8]
    assert_true_offsets(read[0], stock.processor.tokenizer, smol_prompt(asked, text), text)


@pytest.mark.parametrize(("size", "grid"), [((448, 160), [5, 14]), ((160, 448), [14, 5])])
def test_an_images_map_is_its_grid_of_tokens(client, stock, size, grid):
    record, _ = client.predict(QUESTIONS[:1], image=png(*size), capture=MAPS).records
    ids = stock.tokenizer.encode(cua_prompt(QUESTIONS[0], 70))
    first = ids.index(stock.tokenizer.convert_tokens_to_ids("<|image_pad|>"))
    assert (record.tensor.shape, record.token_start, record.token_end) == (grid, first, first + 70)
    assert 0 < to_numpy(record.tensor).sum() < 0.9 and not record.char_starts


def assert_true_offsets(record, tokenizer, prompt, text):
    offsets = np.array(tokenizer(prompt, return_offsets_mapping=True).offset_mapping)
    in_text = (offsets - prompt.index(text)).clip(0, len(text))
    own = in_text[record.token_start : record.token_end]
    ranges = list(map(range, record.char_starts, record.char_ends))
    assert record.char_starts == own[:, 0].tolist()
    assert set().union(*ranges) == set(range(len(text)))
    # The tokenizer leaves out the marks that it composes with the letter before.
    beyond = "".join(text[end : ours.stop] for end, ours in zip(own[:, 1], ranges, strict=True))
    assert (own[:, 1] <= record.char_ends).all() and set(beyond) <= {"\u0301"}
    assert record.tensor.shape == [len(own)]


@pytest.mark.parametrize("text", [TREE, AWKWARD, "%"], ids=["plain", "awkward", "short"])
def test_a_texts_map_says_which_characters_each_token_holds(client, stock, text):
    questions = [question("é🙂 Go", "a"), *QUESTIONS[:2]]
    records = client.predict(questions, text=text, capture=MAPS | {"layers": [4]}).records
    for asked, record in zip(questions, records, strict=True):
        assert_true_offsets(record, stock.tokenizer, cua_prompt(asked, text=text), text)


def test_subscribers_and_captures_each_get_their_own_layers(client, stock):
    twin = question(QUESTIONS[0].goal, "Confirm address", "Go back", "Wait", id="twin")
    questions = [*QUESTIONS, twin, question(twin.goal, "Another", id="same state")]
    with (
        subscribed(client, ["attention_map", "logit_lens", "decision"], rows="all") as mixed,
        subscribed(client, ["attention_map", "decision"], layers=[2]) as narrow,
    ):
        response = client.predict(questions, text=TREE, capture=MAPS | {"layers": [4]})
        streams = through_decisions(mixed), through_decisions(narrow), response.records
    assert len(of_kind(streams[0], "logit_lens")) == 5 * len(questions)
    for records, layers in zip(streams, ([2, 4], [2], [4]), strict=True):
        assert_numbered(records)
        assert_true_maps(of_kind(records, "attention_map"), stock, questions, layers, text=TREE)


def test_questions_that_take_several_steps(client, stock):
    questions = [question("", f"Row {n}", "Wait", id=str(n)) for n in range(70)]
    records = client.predict(questions, text=TREE, capture=MAPS).records
    assert len({record.step for record in records}) == 2 and len(records) == 140
    assert_true_maps(records, stock, questions[::23], text=TREE)


@on_each_device
@pytest.mark.parametrize("mode", ["whole", "segmented"])
def test_maps_change_no_answer_and_no_graph(tiny, stock, device, mode, monkeypatch):
    if device == "cpu":
        TapedCapturer().install(monkeypatch)
    bounds = {"graph_mode": mode, "graph_max_tokens": 448, "modality": "text"}
    settings = dataclasses.replace(tiny, device=device, dtype="float32", **bounds)
    with serve(settings, telemetry=False) as client:
        expected = [logits(client.predict(QUESTIONS[:2], text=tree(n))) for n in (20, 21)]
    with serve(settings) as client:
        captures = client.server_info().graphs.captures
        for n, unwatched in zip((20, 21), expected, strict=True):
            response = client.predict(QUESTIONS[:2], text=tree(n), capture=MAPS)
            assert (launches(response), logits(response)) == ([mode], unwatched)
            assert_true_maps(response.records, stock, QUESTIONS[:2], text=tree(n))
        assert client.server_info().graphs.captures == captures


@pytest.mark.slow
@on_each_device
def test_maps_larger_than_the_ring_reach_a_capture_and_are_a_gap_to_a_subscriber(tiny, device):
    questions, text = [question("", str(n), id=str(n)) for n in range(40)], tree(8200)
    capture = MAPS | {"layers": [4]}
    with serve(tiny, device=device, graph=False, modality="text", telemetry_ring_mib=1) as client:
        with subscribed(client, ["attention_map", "decision"]) as stream:
            on_host = client.predict(questions, text=text, capture=capture).records
            records = through_decisions(stream)
        [in_ring] = client.predict(questions[-1:], text=text, capture=capture).records
    assert dict(records[0].gap.missed_by_kind) == {"attention_map": 40}  # The layer not captured.
    assert [r.tensor for r in records[1:-1]] == [r.tensor for r in on_host]
    np.testing.assert_allclose(to_numpy(on_host[-1].tensor), to_numpy(in_ring.tensor), TOLERANCE)


def test_slow_offsets_hold_up_only_their_own_maps(client, monkeypatch):
    release, characters = threading.Event(), Preprocessor.characters
    monkeypatch.setattr(Preprocessor, "characters", lambda *a: release.wait() and characters(*a))
    with subscribed(client, ["attention_map", "decision"], request_id_prefix="slow") as stream:
        try:
            client.predict(QUESTIONS[:1], text=TREE, request_id="slow", timeout=PATIENCE)
            lenses = {"kinds": ["logit_lens"]}
            assert client.predict(QUESTIONS, text=TREE, capture=lenses, timeout=PATIENCE).records
        finally:
            release.set()
        assert [bool(record.char_ends) for record in through_decisions(stream)] == [1, 1, 0]


def test_failed_offsets_cost_only_their_own_maps(client, monkeypatch):
    monkeypatch.setattr(Preprocessor, "characters", lambda *_: 1 / 0)
    with subscribed(client, ["attention_map", "decision"]) as stream:
        client.predict(QUESTIONS[:1], text=TREE)
        client.predict(QUESTIONS[:1], image=png(64, 64))
        kinds = list(map(kind, through_decisions(stream, 2)))
    assert kinds == ["gap", "decision", "attention_map", "attention_map", "decision"]


def test_a_deltanet_layer_has_no_map(client):
    message = r"layers: layer 3 is a DeltaNet layer.* attention layers are \[2, 4\]"
    for call in (
        lambda: client.stream_records(["logit_lens", "attention_map"], layers=[2, 3]),
        lambda: client.predict(QUESTIONS, text=TREE, capture=MAPS | {"layers": [3]}),
    ):
        with pytest.raises(grpc.RpcError, match=message) as refusal:
            call()
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_capture_of_maps_is_judged_with_their_offsets(client):
    questions, text = [question("", str(n), id=str(n)) for n in range(256)], tree(1100)
    with pytest.raises(grpc.RpcError, match="capture: would make a response of about"):
        client.predict(questions, text=text, capture=MAPS)
    response = client.predict(questions[:210], text=text, capture=MAPS)
    assert 3 << 20 < response.ByteSize() < 4 << 20
