"""The event loop launches a lone replay and polls for it, and goes on serving meanwhile."""

import asyncio
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from s1.v1.decision_pb2 import PredictRequest
from s1_engine.core.messages import Request
from s1_engine.engine import Engine
from s1_engine.runner import model_runner
from s1_engine.runner.collector import Collector
from s1_engine.runner.graphs.cache import GraphCache
from s1_engine.runner.graphs.gate import CapturedProgram
from s1_engine.runner.model_runner import ModelRunner
from s1_engine.runner.step_loop import StepLoop
from s1_engine.scheduler import shapes
from s1_telemetry import Recorder
from s1_telemetry.drain import Drain
from support.calls import refused
from support.records import EVERYTHING, subscribed, through_decisions
from support.samples import QUESTIONS, TREE, launches, logits, png, serve, tree
from support.taped import TapedCapturer
from support.waiting import PATIENCE, a_while, blocked, held_engine, posted_tasks, until

ONE = QUESTIONS[:1]
EVENT_LOOP, THREADS = ["s1-server", "s1-server"], ["s1-engine_0", "s1-collector_0"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def settings(request, tiny, monkeypatch):
    if request.param == "cpu":
        TapedCapturer().install(monkeypatch)
    return dataclasses.replace(tiny, device=request.param, graph_max_tokens=256, cache_mib=64)


@pytest.fixture
def device(monkeypatch):
    """Notes who launches and collects each step. A step lasts for as long as `free` is clear."""
    device = SimpleNamespace(threads=[], batches=[], free=threading.Event(), error=None)
    device.free.set()
    run = ModelRunner.run

    def slowly(runner, batch):
        launched = run(runner, batch)
        device.threads.append(threading.current_thread().name)
        device.batches.append(len(batch.jobs))

        def wait():
            assert device.free.wait(PATIENCE)
            device.threads.append(threading.current_thread().name)
            if error := vars(device).pop("error", None):
                raise error
            return launched.wait()

        return launched._replace(
            wait=wait, is_running=lambda: not device.free.is_set() or launched.is_running()
        )

    monkeypatch.setattr(ModelRunner, "run", slowly)
    yield device
    device.free.set()


def test_a_lone_replay_changes_no_thread_and_no_answer(settings, device):
    with serve(settings) as client:
        alone = client.predict(ONE, text=TREE, skip_cache=True)
        assert device.threads == EVENT_LOOP
        with held_engine(client) as send:
            queued = send(ONE, text=TREE, skip_cache=True)
        assert logits(queued.result()) == logits(alone)
        assert set(device.threads[2:]) == set(THREADS)


@pytest.mark.parametrize(
    ("changes", "fields"),
    [
        pytest.param({"graph": False}, {"text": TREE}, id="eager"),
        pytest.param({"graph_mode": "segmented"}, {"text": TREE}, id="partly eager"),
        pytest.param({"graph_max_shapes": 1, "graph_min_uses": 1}, {"text": TREE}, id="a capture"),
        pytest.param({}, {"text": tree(400)}, id="past the graphs"),
        pytest.param({"graph_max_tokens": 640}, {"text": tree(400), "page_budget": 5}, id="sparse"),
    ],
)
def test_any_longer_launch_is_left_to_the_engine_thread(settings, device, changes, fields):
    with serve(settings, **changes) as client:
        client.predict(ONE, **fields)
    assert device.threads == THREADS


def test_a_job_of_several_replays_is_left_to_the_engine_thread(settings, device, monkeypatch):
    monkeypatch.setattr(shapes, "STEP_ROWS", 256)
    with serve(settings, modality="text") as client:
        assert len(client.predict(ONE, text=tree(400)).executions) > 1
    assert set(device.threads) == set(THREADS)


def test_a_new_screen_is_a_lone_step_if_the_tower_has_a_graph_for_it(settings, device, monkeypatch):
    with serve(settings) as client:
        alone = client.predict(ONE, image=png(64, 64), skip_cache=True)
        assert device.threads == EVENT_LOOP and launches(alone) == ["whole"] * 2
        monkeypatch.setattr(GraphCache, "has_whole", lambda _, layout: layout.model != "vision")
        assert logits(client.predict(ONE, image=png(64, 64), skip_cache=True)) == logits(alone)
    assert device.threads[2:] == THREADS


def is_lone(client, device):
    """The engine thread may still be finishing when a call is answered, so this tries again."""
    for _ in range(5):
        client.predict(ONE, text=TREE, skip_cache=True)
        if device.threads[-2:] == EVENT_LOOP:
            return True
        a_while()
    return False


def test_a_watched_replay_is_a_lone_step_once_the_ring_is_allocated(settings, device):
    def bodies(records):
        return [(r.tensor, r.layer_stats, r.logit_lens) for r in records if r.HasField("layer")]

    with serve(settings) as client, subscribed(client, EVERYTHING) as stream:
        client.predict(ONE, text=TREE, skip_cache=True)
        assert device.threads == THREADS
        expected = bodies(through_decisions(stream))
        client.predict(ONE, text=tree(30))  # This leaves other rows in the buffers.
        through_decisions(stream)
        assert is_lone(client, device)
        for _ in range(len(device.batches) - 2):
            assert bodies(through_decisions(stream)) == expected and len(expected) == 15


def test_watching_only_decisions_leaves_a_replay_a_lone_step(settings, device):
    with serve(settings) as client, subscribed(client, "decision") as stream:
        assert is_lone(client, device) and through_decisions(stream)
        assert client.server_info().telemetry.ring_bytes == 0


@pytest.mark.parametrize(
    "wanted",
    [{"kinds": "attention_map"}, {"kinds": "layer_stats", "rows": "question"}],
    ids=["maps", "taps"],
)
def test_watching_that_takes_longer_is_left_to_the_engine_thread(settings, device, wanted):
    with serve(settings) as client, subscribed(client, **wanted):
        assert not is_lone(client, device)


def test_a_capture_is_left_to_the_engine_thread_since_it_may_wait_for_the_ring(settings, device):
    with serve(settings) as client:
        for _ in range(3):
            client.predict(ONE, text=TREE, capture={})
            a_while()
    assert device.threads == 3 * THREADS


def test_records_are_reserved_after_the_launch_and_drained_after_the_answer(
    settings, device, monkeypatch
):
    order = []

    def note(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: order.append(name) or function(*a, **k))

    with serve(settings) as client, subscribed(client) as stream:
        assert is_lone(client, device)
        through_decisions(stream, len(device.batches))
        note(CapturedProgram, "replay"), note(model_runner, "to_host"), note(Recorder, "reserve")
        note(Engine, "_answer"), note(Drain, "_deliver")
        device.free.clear()
        with ThreadPoolExecutor() as pool:
            call = pool.submit(client.predict, ONE, text=TREE)
            until(lambda: "reserve" in order)
            a_while()
            device.free.set()
            assert call.result().answers and len(through_decisions(stream)) == 2
        assert order == ["replay", "to_host", "reserve", "_answer", "_deliver"]


def test_a_question_about_a_cached_screen_is_a_lone_replay(settings, device):
    def is_on_the_event_loop():
        client.predict(ONE, image=png(640, 480))
        return device.threads[-2:] == EVENT_LOOP

    with serve(settings) as client:
        until(is_on_the_event_loop)


def test_calls_that_arrive_meanwhile_share_the_next_step(settings, device, monkeypatch):
    entered, release = blocked(monkeypatch, ModelRunner, "wait_until_nearly_done")
    posts = posted_tasks(monkeypatch)
    texts = [tree(digits) for digits in (10, 11, 12)]
    with ThreadPoolExecutor() as pool, serve(settings) as client:
        device.free.clear()
        calls = [pool.submit(client.predict, ONE, text=texts[0])]
        until(lambda: device.batches)
        calls += [pool.submit(client.predict, ONE, text=text) for text in texts[1:]]
        until(lambda: entered.is_set() and len(posts) == 2)
        release.set()
        device.free.set()
        responses = [call.result() for call in calls]
        assert device.batches == [1, 2]
        for text, response in zip(texts, responses, strict=True):
            [alone] = logits(client.predict(ONE, text=text, skip_cache=True))
            assert logits(response) == [pytest.approx(alone, abs=1e-5)]


def test_polling_ends_before_another_call_is_prepared(settings, device, monkeypatch):
    handed_over, release = blocked(monkeypatch, Collector, "_collect")
    with ThreadPoolExecutor() as pool, serve(settings) as client:
        device.free.clear()
        call = pool.submit(client.predict, ONE, text=TREE)
        until(lambda: device.batches)
        error = refused(client.predict, ONE, image=b"It is refused as it is decoded.")
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT and handed_over.wait(PATIENCE)
        release.set()
        device.free.set()
        assert call.result().answers
    assert device.threads == ["s1-server", "s1-collector_0"]


def test_the_event_loop_keeps_off_while_the_engine_thread_is_waking(settings, device, monkeypatch):
    entered, release = blocked(monkeypatch, StepLoop, "_work")
    with ThreadPoolExecutor() as pool, serve(settings) as client:
        calls = [pool.submit(client.predict, ONE, text=tree(400))]
        assert entered.wait(PATIENCE)
        calls.append(pool.submit(client.predict, ONE, text=TREE))
        until(lambda: calls[1].done() or client.server_info().queue.requests == 2)
        release.set()
        assert all(call.result().answers for call in calls)
    assert set(device.threads) == set(THREADS)


def test_closing_the_engine_waits_for_a_polled_step(settings, device):
    async def close_early():
        engine = Engine(settings, on_failure=pytest.fail)
        await engine.start()
        device.free.clear()
        request = Request.of(PredictRequest(questions=ONE, text=TREE))
        call = asyncio.create_task(engine.predict(request))
        while not (device.batches or call.done()):
            await asyncio.sleep(0)
        closing = asyncio.create_task(engine.close())
        _, waiting = await asyncio.wait([call, closing], timeout=0.5)
        device.free.set()
        await closing
        assert len(waiting) == 2 and (await call).answers

    asyncio.run(close_early())


def test_a_call_that_gives_up_ends_the_polling_and_costs_no_other(settings, device, monkeypatch):
    handed_over, release = blocked(monkeypatch, Collector, "_collect")
    with serve(settings) as client:
        device.free.clear()
        error = refused(client.predict, ONE, text=TREE, timeout=1)
        assert error.code() == grpc.StatusCode.DEADLINE_EXCEEDED and handed_over.wait(PATIENCE)
        release.set()
        device.free.set()
        [cached], [fresh] = (
            logits(client.predict(ONE, text=TREE, skip_cache=skips)) for skips in (False, True)
        )
        assert cached == pytest.approx(fresh, abs=1e-5)
    assert device.threads[0] == "s1-server" and "s1-collector_0" in device.threads


def test_a_polled_step_that_fails_costs_only_its_own_call(settings, device):
    with serve(settings) as client:
        device.error = MemoryError()
        assert refused(client.predict, ONE, text=TREE).code() == grpc.StatusCode.INTERNAL
        assert client.predict(ONE, text=tree(9)).answers
    assert device.threads[:2] == EVENT_LOOP


def test_the_watchdog_ends_a_polled_step_that_sticks(settings, device):
    with serve(settings, max_step_seconds=1.5) as client:
        device.free.clear()
        error = refused(client.predict, ONE, text=TREE)
        assert error.code() == grpc.StatusCode.UNAVAILABLE and "is stuck" in error.details()
    assert device.threads == ["s1-server"]
