"""Requests share steps, and nothing else: not answers, failures or records."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from s1_client import to_numpy
from s1_engine.runner import step_loop
from s1_engine.runner.model_runner import ModelRunner
from s1_engine.runner.priority import LaunchPriority
from s1_engine.scheduler import shapes
from s1_engine.scheduler.scheduler import Scheduler, StepBudget
from support.mixed import assert_served_alike
from support.records import assert_numbered, kind, of_kind, subscribed, through_decisions
from support.samples import QUESTIONS, TREE, launches, logits, png, serve, tree
from support.waiting import PATIENCE, blocked, held_engine, posted_tasks, until

ONE = QUESTIONS[:1]
LONG = shapes.STEP_ROWS + 100


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def client(request, tiny):
    with serve(tiny, device=request.param, dtype="float32", graph_max_tokens=512) as client:
        yield client


def assert_same(response, expected):
    for ours, theirs in zip(logits(response), logits(expected), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)


def steps_of(stream, num_requests):
    """The requests in each step, after the one that held the engine up."""
    steps = of_kind(through_decisions(stream, 1 + num_requests), "step")
    return [list(step.step_report.request_ids) for step in steps[1:]]


def test_a_step_takes_all_that_wait_for_its_adapter(client):
    screens = {
        "text 1": {"text": TREE},
        "image 1": {"image": png(90, 70)},
        "text 2": {"text": tree(100)},
        "image 2": {"image": png(320, 240)},
        "image 3": {"image": png(90, 70, seed=1)},
    }
    alone = {name: client.predict(QUESTIONS, **screen) for name, screen in screens.items()}
    with subscribed(client) as stream:
        with held_engine(client) as send:
            calls = {name: send(QUESTIONS, request_id=name, **s) for name, s in screens.items()}
        assert steps_of(stream, 5) == [["image 1", "image 2", "image 3"], ["text 1", "text 2"]]
    for name, call in calls.items():
        assert_same(call.result(), alone[name])
        assert call.result().usage == alone[name].usage
        assert len(call.result().executions) == len(alone[name].executions)


def test_requests_that_bring_one_new_screen_compute_it_once(client):
    image = png(320, 240, seed=5)
    asked = [QUESTIONS[:1], QUESTIONS[1:], QUESTIONS[:1]]
    alone = [client.predict(questions, image=image) for questions in asked]
    with held_engine(client) as send:
        calls = [send(questions, image=image) for questions in asked]
    first, second, equal = (call.result() for call in calls)
    assert [len(response.executions) for response in (first, second, equal)] == [2, 1, 1]
    assert first.usage == alone[0].usage and equal.usage.computed_tokens == 0
    assert second.usage.computed_tokens == alone[1].usage.computed_tokens - 81
    for call, expected in zip(calls, alone, strict=True):
        assert_same(call.result(), expected)


def test_a_long_tree_lets_short_requests_through(client):
    with subscribed(client) as stream:
        with held_engine(client) as send:
            send(ONE, text=tree(LONG), request_id="long")
            send(ONE, text=TREE, request_id="text")
            send(ONE, image=png(90, 70), request_id="image")
        assert steps_of(stream, 3) == [["long"], ["image"], ["long"], ["text"]]


def test_priority_does_not_put_a_second_chunk_before_a_short_request(client, monkeypatch):
    monkeypatch.setattr(LaunchPriority, "is_on", True)
    is_running, release = blocked(monkeypatch, ModelRunner, "wait_until_nearly_done")
    with subscribed(client) as stream, ThreadPoolExecutor() as senders:
        try:
            senders.submit(client.predict, ONE, text=tree(LONG), request_id="long")
            assert is_running.wait(PATIENCE), "the next chunk was scheduled without a wait"
            tasks = posted_tasks(monkeypatch)
            senders.submit(client.predict, ONE, text=TREE, request_id="short")
            until(lambda: tasks)
        finally:
            release.set()
        steps = of_kind(through_decisions(stream, 2), "step")
    assert [step.request_id for step in steps] == ["long", "short", "long"]


def test_an_image_that_spans_steps_is_seen_once_with_others_between(tiny, monkeypatch):
    budget = StepBudget(256, 256, 256, 64)
    monkeypatch.setattr(step_loop, "Scheduler", lambda cache, _: Scheduler(cache, budget))
    large, small = png(640, 480), png(90, 70)
    with serve(tiny) as client:
        alone = client.predict(ONE, image=large)
        with subscribed(client) as stream:
            with held_engine(client) as send:
                call = send(ONE, image=large, request_id="large")
                send(ONE, image=small, request_id="small")
            assert steps_of(stream, 2) == [["large"], ["small"], ["large"]]
    assert len(launches(alone)) == len(launches(call.result())) == 3
    monkeypatch.undo()
    with serve(tiny, modality="image") as client:
        assert_same(call.result(), client.predict(ONE, image=large))


def test_an_expired_request_leaves_the_queue_and_harms_none_that_share_its_work(client):
    expected = client.predict(ONE, text=TREE)
    with subscribed(client) as stream:
        with held_engine(client) as send:
            expiring = send(ONE, text=TREE, request_id="expiring", timeout=4)
            staying = send(ONE, text=TREE, request_id="staying")
            assert expiring.exception().code() == grpc.StatusCode.DEADLINE_EXCEEDED
            until(lambda: client.server_info().queue.requests == 2)  # With the one that holds.
        assert steps_of(stream, 1) == [["staying"]]
    assert_same(staying.result(), expected)


def test_an_expired_long_request_ends_with_its_step(client, monkeypatch):
    tasks = posted_tasks(monkeypatch)
    entered, release = blocked(monkeypatch, ModelRunner, "run")
    with subscribed(client) as stream:
        try:
            with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
                client.predict(ONE, text=tree(2 * LONG), request_id="long", timeout=4)
            assert entered.wait(PATIENCE)
            until(lambda: len(tasks) == 2)
        finally:
            release.set()
        for name in ("next", "last"):
            client.predict(ONE, text=TREE, request_id=name)
        steps = of_kind(through_decisions(stream, 2), "step")
    assert [step.request_id for step in steps] == ["long", "next", "last"]


def test_a_failed_step_costs_only_the_requests_in_it(client, monkeypatch):
    expected = client.predict(ONE, text=TREE)
    with monkeypatch.context() as patch:
        patch.setattr(
            "s1_engine.runner.vision_passes.image_spans",
            lambda piece: [1 / 0 for _ in piece.segment.images],
        )
        with held_engine(client) as send:
            images = [send(ONE, image=png(90, 70, seed)) for seed in range(2)]
            text = send(ONE, text=TREE)
    assert {call.exception().code() for call in images} == {grpc.StatusCode.INTERNAL}
    assert_same(text.result(), expected)


def test_each_request_in_a_step_gets_its_own_records(client):
    captures = {
        "a": {"kinds": ["hidden_state", "attention_map", "step"]},
        "b": {"kinds": ["hidden_state", "logit_lens"], "rows": "all", "layers": [1, 4]},
        "unwatched": None,
        "c": {"kinds": ["layer_stats", "attention_map"], "rows": "question"},
        "c too": {"kinds": ["hidden_state"], "layers": [0]},
    }
    fields = {
        name: {"text": tree(30 + ord(name[0])), "request_id": name, "capture": capture}
        for name, capture in captures.items()
    }

    def assert_alike(ours, expected):
        about = [
            [(kind(r), r.request_id, r.question_id, r.layer, r.token_end) for r in records]
            for records in (ours, expected)
        ]
        assert about[0] == about[1]
        for a, b in zip(ours, expected, strict=True):
            if a.HasField("tensor"):
                np.testing.assert_allclose(to_numpy(a.tensor), to_numpy(b.tensor), atol=1e-4)
            assert a.layer_stats.norm == pytest.approx(b.layer_stats.norm, rel=1e-4)
            lens = dict(b.logit_lens.probabilities)
            assert dict(a.logit_lens.probabilities) == pytest.approx(lens, abs=1e-4)

    kinds = ["step", "decision", "hidden_state"]
    with subscribed(client, kinds, request_id_prefix="c", rows="question") as stream:
        alone = {name: client.predict(QUESTIONS[:1], **own) for name, own in fields.items()}
        streamed_alone = through_decisions(stream, 2)
        with held_engine(client) as send:
            calls = {name: send(QUESTIONS[:1], **own) for name, own in fields.items()}
        streamed = through_decisions(stream, 2)
    for name, call in calls.items():
        assert_same(call.result(), alone[name])
        assert_alike(call.result().records, alone[name].records)
    assert_numbered(streamed_alone + streamed)
    assert_alike(of_kind(streamed, "hidden_state"), of_kind(streamed_alone, "hidden_state"))
    [step], [own_step] = of_kind(streamed, "step"), of_kind(calls["a"].result().records, "step")
    assert (step.step_report.request_ids, own_step.step_report.request_ids) == (
        ["c", "c too"],
        ["a"],
    )
    assert step.step_report.rows == sum(c.result().usage.computed_tokens for c in calls.values())


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "fp8"], ids=["unquantized", "fp8"])
def test_mixed_requests_keep_their_answers_however_they_are_served(tiny, quantize):
    settings = dataclasses.replace(tiny, cache_mib=4, quantize=quantize)
    assert_served_alike(settings, count=64, longest=600, tolerance=1e-5)
