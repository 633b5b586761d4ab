"""Graphs under a real server. On a card they are CUDA's; on a CPU, a tape of the same launches."""

import dataclasses
import weakref

import pytest
import torch

from s1_engine.models.decoder import Decoder
from s1_engine.models.vision import VisionTower
from s1_kernels import ops
from support.samples import QUESTIONS, launches, logits, plant_fault, png, question, serve, tree
from support.taped import TapedCapturer

ASKED = QUESTIONS[:2]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def settings(request, tiny):
    return dataclasses.replace(tiny, device=request.param, graph_max_tokens=640)


@pytest.fixture(autouse=True)
def is_in_graph(settings, monkeypatch):
    if settings.device == "cuda":
        return torch.cuda.is_current_stream_capturing
    capturer = TapedCapturer(bytes_per_graph=2 << 20).install(monkeypatch)
    return lambda: capturer.is_replaying


def replies(settings, requests, **changes):
    with serve(settings, **changes) as client:
        return [client.predict(**request) for request in requests], client.server_info().graphs


def assert_equal_to_eager(settings, requests, responses):
    eager, _ = replies(settings, requests, graph=False)
    assert {launch for response in eager for launch in launches(response)} == {"disabled"}
    assert list(map(logits, responses)) == list(map(logits, eager))


def on_text(digits):
    return {"questions": ASKED[:1], "text": tree(digits)}


@pytest.mark.parametrize("mode", ["whole", "segmented"])
def test_one_layout_serves_any_lengths_and_screens(settings, mode):
    short, long = question("1" * 60, "a", id="short"), question("2" * 260, "b", id="long")
    requests = [
        {"questions": [short, long], "image": png(320, 240, seed=1)},
        {"questions": [long, short], "image": png(320, 240, seed=2)},
        {"questions": [long, short], "image": png(256, 320)},
        on_text(100),
        on_text(101),
    ]
    responses, graphs = replies(settings, requests, graph_mode=mode)
    assert len({tuple(run.layout for run in r.executions) for r in responses}) == 2
    assert {launch for response in responses for launch in launches(response)} == {mode}
    assert graphs.captures == len(graphs.layouts) == 36  # All of them before SERVING.
    assert_equal_to_eager(settings, requests, responses)


def test_small_largest_small_again(settings):
    small = {"questions": ASKED, "image": png(64, 64)}
    requests = [small, {"questions": QUESTIONS, "image": png(2000, 1100)}, on_text(9000), small]
    (first, largest, _, last), _ = replies(settings, requests)
    assert launches(largest) == ["too_many_tokens"] * 2
    assert launches(first) == launches(last) == ["whole"] * 2
    assert logits(first) == logits(last)


def test_evicting_one_graph_leaves_the_others_right(settings):
    requests = [on_text(digits) for digits in (10, 100, 200, 400, 400, 400, 100, 200, 400, 10)]
    responses, graphs = replies(settings, requests, graph_max_shapes=3, graph_min_uses=1)
    assert graphs.evictions == 1
    assert [launches(r)[0] for r in responses[-4:]] == ["whole"] * 3 + ["cache_full"]
    assert_equal_to_eager(settings, requests, responses)


def test_a_capture_between_the_steps_of_a_request_harms_nothing(settings):
    questions = [question("", str(n), "Wait", id=str(n)) for n in range(66)]
    requests = [{"questions": questions, "image": png(64, 64)}]
    responses, _ = replies(settings, requests, graph_max_shapes=2, graph_min_uses=1)
    assert launches(responses[0]) == ["whole", "too_many_tokens", "whole"]
    assert_equal_to_eager(settings, requests, responses)


def test_a_budget_too_small_for_any_graph(settings):
    requests = [on_text(10), {"questions": ASKED, "image": png(64, 64)}]
    responses, graphs = replies(settings, requests, graph_max_memory_mib=1)
    assert {launch for response in responses for launch in launches(response)} == {"memory_budget"}
    assert (graphs.memory_bytes, graphs.layouts) == (0, [])
    assert_equal_to_eager(settings, requests, responses)


def test_the_gate_catches_a_planted_fault(settings, is_in_graph, monkeypatch, caplog):
    plant_fault(monkeypatch, is_in_graph, layer=2, rows=160)
    requests = [on_text(80), on_text(10)]
    responses, graphs = replies(settings, requests, modality="text")
    assert list(map(launches, responses)) == [["gate_failed"], ["whole"]]
    assert graphs.gate_failures == 1
    assert "decoder/160 will run eagerly" in caplog.text and "first in layer 2" in caplog.text
    assert_equal_to_eager(settings, requests, responses)


def test_a_kept_log_of_a_failed_gate_keeps_no_model(settings, is_in_graph, monkeypatch, caplog):
    plant_fault(monkeypatch, is_in_graph, layer=2, rows=64)
    decoders, run_layer = weakref.WeakValueDictionary(), Decoder.run_layer

    def noting(decoder, *arguments):
        decoders[decoder.name] = decoder
        run_layer(decoder, *arguments)

    monkeypatch.setattr(Decoder, "run_layer", noting)
    with serve(settings, modality="text", graph_max_tokens=64):
        assert len(decoders) == 1
    assert "decoder/64 will run eagerly" in caplog.text
    assert not decoders


@pytest.mark.parametrize("stage", ["embed", "run_layer", "read_out"])
def test_the_gate_catches_a_graph_that_skips_a_stage(settings, is_in_graph, monkeypatch, stage):
    sound = getattr(Decoder, stage)
    monkeypatch.setattr(Decoder, stage, lambda *arguments: is_in_graph() or sound(*arguments))
    responses, _ = replies(settings, [on_text(10)], modality="text", graph_max_tokens=128)
    assert launches(responses[0]) == ["gate_failed"]


def test_the_gate_catches_a_graph_that_keeps_stale_positions(settings, is_in_graph, monkeypatch):
    sound = Decoder.embed

    def faulty(decoder, step):
        if is_in_graph():
            step = dataclasses.replace(step, cos_sin=step.cos_sin.clone())
        sound(decoder, step)

    monkeypatch.setattr(Decoder, "embed", faulty)
    responses, _ = replies(settings, [on_text(10)], modality="text", graph_max_tokens=128)
    assert launches(responses[0]) == ["gate_failed"]


def test_one_eager_run_catches_a_tower_that_writes_nothing(settings, is_in_graph, monkeypatch):
    sound, eager_rows = VisionTower.run, []

    def faulty(tower, image, features, variances):
        if is_in_graph():
            features = features.clone()
        else:
            eager_rows.append(len(features))
        sound(tower, image, features, variances)

    monkeypatch.setattr(VisionTower, "run", faulty)
    _, graphs = replies(settings, [], graph_max_tokens=128)
    assert graphs.gate_failures == 2
    cross_checks = settings.device == "cuda"  # A GPU also holds the smallest against the twins.
    assert (eager_rows.count(64), eager_rows.count(128)) == (1 + cross_checks, 1)


@pytest.mark.parametrize(("operator", "pool"), [("causal_conv", 2), ("delta_rule", 6)])
@pytest.mark.parametrize("fault", ["saves no state", "ignores saved states"])
def test_the_gate_catches_a_fault_between_steps(
    settings, is_in_graph, monkeypatch, operator, pool, fault
):
    sound = getattr(ops, operator)

    def faulty(*arguments):
        if not is_in_graph():
            return sound(*arguments)
        slots = arguments[pool]
        copy = slots.clone() if fault == "saves no state" else torch.zeros_like(slots)
        result = sound(*arguments[:pool], copy, *arguments[pool + 1 :])
        if fault == "ignores saved states":
            slots[-1] = copy[-1]  # The scratch slot.
        return result

    monkeypatch.setattr(ops, operator, faulty)
    responses, _ = replies(settings, [on_text(10)], modality="text", graph_max_tokens=128)
    assert launches(responses[0]) == ["gate_failed"]
