"""Promise 2 at the 4B's shape in bf16, on a random checkpoint that Transformers wrote to disk."""

import contextlib
import dataclasses
import gc
import shutil

import grpc
import pytest
import torch

from s1_client import to_numpy
from s1_engine import LoadError, Settings
from s1_engine.scheduler.segments import Job
from s1_engine.scheduler.shapes import bucket
from s1_server import cases
from s1_server.cli import main
from support import checkpoints
from support.gpu_memory import memory_to_spare, skip_under_24_gb
from support.mixed import assert_served_alike
from support.records import EVERYTHING, assert_numbered, of_kind, subscribed, through_decisions
from support.samples import launches, logits, plant_fault, question, serve, tree
from support.waiting import held_engine

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    skip_under_24_gb()
    root = tmp_path_factory.mktemp("4b")
    base, adapters = checkpoints.write(root, checkpoints.config_4b(), "cuda", torch.bfloat16, "5GB")
    gc.collect()
    yield Settings(model=str(base), adapter=str(adapters), device="cuda")
    shutil.rmtree(root)


@pytest.fixture(scope="module")
def requests():
    """Every case, each followed by another screen of the same size."""
    return {
        (name, number): cases.variant(case, 0xFF00FF * number)
        for name, case in cases.load().items()
        for number in (0, 1)
    }


def ask(client, request, questions=None):
    screen = {"image": request.image, "text": request.text}
    return client.predict(questions or request.questions, **screen, skip_cache=True)


@pytest.fixture(scope="module")
def eager(settings, requests):
    with serve(settings, graph=False, telemetry=False) as client:
        responses = {key: ask(client, request) for key, request in requests.items()}
    assert all(logits(responses[name, 0]) != logits(responses[name, 1]) for name, _ in responses)
    return responses


def assert_equal_to_eager(client, requests, eager):
    """Gives every way in which a pass was launched."""
    responses = {key: ask(client, request) for key, request in requests.items()}
    assert [key for key in requests if logits(responses[key]) != logits(eager[key])] == []
    return {launch for response in responses.values() for launch in launches(response)}


@pytest.mark.parametrize("mode", ["whole", "segmented"])
def test_graphs_equal_eager_on_every_case(settings, requests, eager, mode):
    with serve(settings, graph_mode=mode) as client:
        assert assert_equal_to_eager(client, requests, eager) == {mode}


def test_a_question_alone_equals_it_among_others(settings, requests, eager):
    with serve(settings) as client:
        graphs = client.server_info().graphs
        assert len(graphs.layouts) == graphs.captures == 93
        assert assert_equal_to_eager(client, requests, eager) == {"whole"}
        for key, request in requests.items():
            alone = [logits(ask(client, request, [question]))[0] for question in request.questions]
            assert alone == logits(eager[key])
        # Different goals each compute the tree, so here steps cut the later ones midway.
        request, questions = requests["text-15446", 0], requests["640x480-8-distinct", 0].questions
        alone = [logits(ask(client, request, [question]))[0] for question in questions[:3]]
        assert alone == logits(ask(client, request, questions[:3]))


@pytest.mark.parametrize("mode", ["whole", "segmented"])
def test_room_for_one_layout(settings, requests, eager, mode):
    with serve(settings, graph_mode=mode, graph_max_shapes=1, graph_min_uses=1) as client:
        assert {mode, "cache_full"} <= assert_equal_to_eager(client, requests, eager)
        repeated = {key: request for key, request in requests.items() if key[0] == "text-139"}
        for _ in range(8):
            launched = assert_equal_to_eager(client, repeated, eager)
        graphs = client.server_info().graphs
        assert (launched, len(graphs.layouts)) == ({mode}, 1)
        assert graphs.evictions > 0


def test_watching_changes_no_answer_and_captures_no_graph(settings, requests, eager):
    with serve(settings) as client:
        assert_equal_to_eager(client, requests, eager)
        before = client.server_info()
        assert before.telemetry.ring_bytes == 0
        for rows, layers in (("answer", range(32)), ("all", [19, 31])):
            with subscribed(client, EVERYTHING, rows=rows, layers=layers) as stream:
                records = []
                for key, request in requests.items():
                    response = ask(client, request)
                    assert logits(response) == logits(eager[key])
                    assert launches(response)[-1] == "whole"
                    records += (own := through_decisions(stream))
                    last = {r.question_id: r for r in of_kind(own, "logit_lens") if r.layer == 31}
                    for answer in response.answers:
                        lens = dict(last[answer.question_id].logit_lens.probabilities)
                        assert lens == pytest.approx(dict(answer.probabilities), abs=1e-4)
            assert_numbered(records)
            assert not of_kind(records, "gap")
        assert client.server_info().graphs.captures == before.graphs.captures


def test_1000_replays_with_changing_inputs_give_each_record_once(settings):
    case, kinds = cases.load()["text-139"], ["decision", "hidden_state"]
    with serve(settings, modality="text", graph_max_tokens=256, telemetry_ring_mib=1) as client:
        with subscribed(client, kinds, layers=[0, 31]) as stream:
            responses = [
                client.predict(case.questions, text=cases.variant(case, number).text)
                for number in range(1000)
            ]
            records = through_decisions(stream, 1000)
        assert {launch for response in responses for launch in launches(response)} == {"whole"}
        assert_numbered(records)
        assert [r.request_id for r in records] == [r.request_id for r in responses for _ in "abc"]
        assert len({record.tensor.data for record in records[1::3]}) == 1000
        for number in range(0, 1000, 37):
            text, capture = cases.variant(case, number).text, {"kinds": kinds, "layers": [0, 31]}
            again = client.predict(case.questions, text=text, capture=capture).records
            assert [r.tensor for r in again] == [r.tensor for r in records[3 * number :][:3]]


def test_sparse_attention_and_its_maps(settings, requests, eager, monkeypatch):
    case, others = requests["text-15446", 0], requests["640x480-8-distinct", 0].questions[:2]
    dense, maps = logits(eager["text-15446", 0]), {"kinds": ["attention_map"]}
    with serve(settings) as client:

        def predict(questions=case.questions, text=case.text, **fields):
            return client.predict(questions, text=text, skip_cache=True, **fields)

        watched = predict(capture=maps)
        assert logits(watched) == dense and len(watched.records) == 8
        assert all(0.5 < to_numpy(record.tensor).sum() < 1 for record in watched.records)
        for scorer in ("mean_key", "quest"):
            sparsity = {"page_budget": 32, "page_scorer": scorer, "dense_questions": False}
            alone = predict(capture=maps, **sparsity)
            assert logits(predict([*others, *case.questions], **sparsity))[2:] == logits(alone)
            assert logits(alone) != dense
            for record in alone.records:  # Four KV heads choose.
                assert 28 * 64 < (to_numpy(record.tensor) > 0).sum() <= 4 * 32 * 64
            with monkeypatch.context() as patch:
                pages = alone.sparse_attention.exact_page_budget
                patch.setattr(
                    Job, "exact_page_budget", lambda *_: 1 << 30
                )  # No short cut to dense.
                covered = predict(page_budget=pages, page_scorer=scorer, dense_questions=False)
            assert (set(launches(covered)), logits(covered)) == ({"sparse_attention"}, dense)

        # The most that the indexer can be asked for must fit on a 24 GB card.
        many = [question("Go", f"Row {n}", "Wait", id=str(n)) for n in range(64)]
        with subscribed(client, ["attention_map", "decision"], layers=[31]) as stream:
            predict(
                many, tree(65_000), page_budget=1000, page_scorer="quest", dense_questions=False
            )
            assert len(of_kind(through_decisions(stream), "attention_map")) == 64


def test_a_budget_of_one_mib(settings, requests, eager):
    with serve(settings, graph_max_memory_mib=1) as client:
        launched = assert_equal_to_eager(client, requests, eager)
        assert launched == {"memory_budget"}
        assert client.server_info().graphs.memory_bytes == 0


def test_the_gate_catches_a_planted_fault(settings, requests, eager, monkeypatch, caplog):
    texts = {key: request for key, request in requests.items() if key[0] == "text-139"}
    rows = bucket(eager["text-139", 0].usage.computed_tokens)
    plant_fault(monkeypatch, torch.cuda.is_current_stream_capturing, layer=19, rows=rows)
    with serve(settings, modality="text", graph_max_tokens=rows) as client:
        assert assert_equal_to_eager(client, texts, eager) == {"gate_failed"}
    assert "first in layer 19" in caplog.text


def test_a_full_card_fails_only_the_steps_that_need_more(settings, requests, eager):
    large, small = [("text-15446", 0), ("1920x1080-8-distinct", 0)], ("text-139", 0)

    def fields(key):
        return {name: getattr(requests[key], name) for name in ("questions", "image", "text")}

    with serve(settings, graph_max_tokens=256) as client:
        with memory_to_spare(0):
            taken = []  # All that the allocator has free between its blocks, but the smallest.
            for mib in (256, 16, 2):
                with contextlib.suppress(torch.OutOfMemoryError):
                    while True:
                        taken.append(torch.empty(mib << 20, dtype=torch.uint8, device="cuda"))
            with held_engine(client) as send:
                calls = {key: send(**fields(key)) for key in (*large, small)}
            for key in large:
                assert calls[key].exception().code() == grpc.StatusCode.INTERNAL
                assert "out of memory" in calls[key].exception().details()
            assert logits(calls[small].result()) == logits(eager[small])
            taken.clear()
        for key in large:
            assert logits(client.predict(**fields(key))) == logits(eager[key])


@pytest.mark.parametrize("gib", [4, 16], ids=["for the weights", "for the cache"])
def test_too_little_memory_at_start_up_is_one_line(settings, gib):
    line = r"\Athe GPU has too little free memory; .*\Z"
    needy = serve(settings, max_prompt_tokens=65_536)
    with memory_to_spare(gib << 30), pytest.raises(LoadError, match=line), needy:
        pass


def test_a_24_gb_card_holds_the_longest_prompt(settings):
    with memory_to_spare(21 << 30), serve(settings) as client:
        assert client.server_info().limits.max_prompt_tokens == 65_536
        assert client.predict([question("Go", "On", "Back")], text=tree(65_000)).answers


@pytest.mark.parametrize("quantize", [None, "fp8"], ids=["bf16", "fp8"])
def test_1000_mixed_requests_keep_their_bits_however_they_are_served(settings, quantize):
    settings = dataclasses.replace(settings, quantize=quantize)
    assert_served_alike(settings, count=1000, longest=16_000, tolerance=0)


@pytest.mark.parametrize("flags", [[], ["--quantize=fp8"]], ids=["bf16", "fp8"])
def test_verify_passes(settings, flags):
    assert main(["verify", "--model", settings.model, "--adapter", settings.adapter, *flags]) == 0
