"""A full queue refuses at once and says when to come back; the clients do so, within reason."""

import asyncio
import contextlib
import dataclasses
import gc
import itertools
import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from PIL import Image

from s1.v1.decision_pb2 import PredictRequest, PredictResponse
from s1.v1.decision_pb2_grpc import DecisionServiceStub
from s1_client import AsyncClient, Client, retries
from s1_engine.inputs import images
from s1_engine.runner.model_runner import ModelRunner
from s1_engine.runner.step_loop import StepLoop
from s1_engine.scheduler.segments import Job
from s1_server import LocalServer, admission, service
from s1_server.transports.grpc import handlers as grpc_service
from support.calls import PREDICT, SERVING, detail, health, never_sent, refused
from support.samples import QUESTIONS, encode, logits, png, serve, tree
from support.waiting import PATIENCE, a_while, blocked, until

ONE = QUESTIONS[:1]
PLACES, BYTES = 4, 10_000
REQUEST = PredictRequest(questions=ONE, text="x").SerializeToString()


@pytest.fixture(scope="module")
def address(tiny):
    bounds = {"max_queued_requests": PLACES, "max_queued_bytes": BYTES, "max_message_bytes": 50_000}
    with LocalServer(dataclasses.replace(tiny, modality="text", **bounds)) as server:
        yield server.address


@pytest.fixture
def client(address):
    with Client(address, retry=False) as client:
        yield client
        until(
            lambda: (
                (client.server_info().queue.requests, client.server_info().queue.bytes) == (0, 0)
            )
        )


@pytest.fixture
def channel(address):
    with grpc.insecure_channel(address) as channel:
        yield channel


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture
def filled(client, pool, monkeypatch):
    """While it is entered the engine is held, with these requests accepted."""

    @contextlib.contextmanager
    def filled(count=PLACES, **fields):
        _, release = blocked(monkeypatch, ModelRunner, "run")
        size = PredictRequest(questions=ONE, text="x", **fields).ByteSize()
        calls = [pool.submit(client.predict, ONE, text="x", **fields) for _ in range(count)]
        try:
            until(lambda: client.server_info().queue.bytes == count * size)
            yield calls
        finally:
            release.set()

    return filled


@pytest.fixture(params=["blocking", "asyncio"])
def predict(request, address):
    """Of either client, as it comes by default."""

    async def awaited(**fields):
        async with AsyncClient(address) as client:
            return await client.predict(ONE, **fields)

    def blocking(**fields):
        with Client(address) as client:
            return client.predict(ONE, **fields)

    return blocking if request.param == "blocking" else lambda **f: asyncio.run(awaited(**f))


def refusals(client):
    return client.server_info().queue.refusals


def test_a_full_queue_refuses_with_a_delay_and_all_else_goes_on(client, channel, filled):
    expected = logits(client.predict(ONE, text="x"))
    with filled() as accepted:
        error = refused(client.predict, ONE, text="x")
        assert health(channel) == SERVING
        client.stream_records().close()
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert error.details() == "the queue holds 4 requests; the limit is 4 (max_queued_requests)"
    delay = detail(error, RetryInfo).retry_delay.ToMilliseconds()
    assert 50 <= delay <= 2000
    for call in accepted:
        assert logits(call.result())[0] == pytest.approx(expected[0], abs=1e-5)


def test_the_queue_is_bounded_in_bytes_but_takes_any_one_request(client, filled):
    large = {"text": "x", "request_id": "r" * 2 * BYTES}
    with filled(2, request_id="r" * 4000):
        error = refused(client.predict, ONE, text="x", request_id="r" * 4000)
        assert "(max_queued_bytes)" in error.details() and detail(error, RetryInfo)
    until(lambda: not client.server_info().queue.requests)
    assert client.predict(ONE, **large).answers


def test_a_full_queue_does_not_wait_for_the_message(channel, filled):
    done = threading.Event()
    with filled():
        error = refused(channel.stream_unary(PREDICT), never_sent(done))
    done.set()
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_request_that_never_arrives_loses_its_place(client, channel, monkeypatch):
    monkeypatch.setattr(service, "_ARRIVAL_SECONDS", 0.2)
    error = refused(channel.stream_unary(PREDICT), never_sent(done := threading.Event()))
    done.set()
    assert error.code() == grpc.StatusCode.DEADLINE_EXCEEDED and "to arrive" in error.details()


def test_a_cancelled_call_frees_its_place_and_harms_none_that_share_its_work(
    client, channel, filled
):
    with filled(1) as [first]:
        sharing = [channel.unary_unary(PREDICT).future(REQUEST) for _ in range(PLACES - 1)]
        until(lambda: client.server_info().queue.bytes == PLACES * len(REQUEST))
        for call in sharing[:-1]:
            call.cancel()
        until(lambda: client.server_info().queue.requests == 2)
    [ours], [theirs] = (
        logits(PredictResponse.FromString(sharing[-1].result())),
        logits(first.result()),
    )
    assert ours == pytest.approx(theirs, abs=1e-5)


@contextlib.contextmanager
def busy_decoders(tiny, monkeypatch):
    """Gives a client and a channel of a server whose decoders are all held up."""
    _, release = blocked(monkeypatch, images, "decode")
    with (
        LocalServer(tiny) as server,
        Client(server.address) as client,
        grpc.insecure_channel(server.address) as channel,
    ):
        requests = (PredictRequest(questions=ONE, image=png(9, 9, seed)) for seed in range(8))
        calls = [DecisionServiceStub(channel).Predict.future(request) for request in requests]
        until(lambda: client.server_info().queue.requests == 8)
        a_while()
        try:
            yield client, channel
        finally:
            release.set()
        assert all(call.result().answers for call in calls)


def test_neither_text_nor_a_refusal_waits_behind_images(tiny, monkeypatch):
    large = encode(Image.new("1", (9000, 9000)))
    with busy_decoders(tiny, monkeypatch) as (client, _):
        assert client.predict(ONE, text=tree(5000), timeout=PATIENCE / 2).answers
        for screen in ({"image": large}, {"text": tree(500_000)}):
            error = refused(client.predict, ONE, **screen, timeout=PATIENCE / 2)
            assert "the limit is" in error.details()


def test_a_cancelled_call_keeps_no_memory_while_the_decoders_are_busy(tiny, monkeypatch):
    size = {"width": 2000, "height": 1000}
    request = PredictRequest(questions=ONE, image=bytes(6_000_000), rgb_size=size, skip_cache=True)
    data = request.SerializeToString()
    with busy_decoders(tiny, monkeypatch) as (client, channel):
        tracemalloc.start()
        try:
            call = channel.unary_unary(PREDICT).future(data)
            until(lambda: client.server_info().queue.bytes > 6_000_000)
            call.cancel()
            until(lambda: client.server_info().queue.requests == 8)
            a_while()
            gc.collect()
            assert all(trace.size < 6_000_000 for trace in tracemalloc.take_snapshot().traces)
        finally:
            tracemalloc.stop()


def test_a_cancelled_call_keeps_no_job_while_a_step_runs(client, channel, filled, monkeypatch):
    jobs, run = [], StepLoop.run
    with filled(count=1):
        a_while()
        monkeypatch.setattr(StepLoop, "run", lambda *a: jobs.append(id(a[1])) or run(*a))
        call = channel.unary_unary(PREDICT).future(REQUEST)
        until(lambda: jobs)
        call.cancel()
        until(lambda: client.server_info().queue.requests == 1)
        a_while()
        gc.collect()
        assert jobs[0] not in [id(kept) for kept in gc.get_objects() if type(kept) is Job]


def test_a_refusal_whose_client_leaves_as_it_is_written_logs_nothing(tiny, monkeypatch, caplog):
    """That is a race which one call in thousands loses, so gRPC's error is planted."""

    class Leaving:
        def __init__(self, context):
            self.context = context

        async def abort(self, *status):
            with contextlib.suppress(grpc.aio.AbortError):
                await self.context.abort(*status)
            raise grpc.aio.InternalError("Failed execute_batch")

        def __getattr__(self, name):
            return getattr(self.context, name)

    async def planted(*arguments):
        return await handle(*arguments[:-1], Leaving(arguments[-1]))

    handle = grpc_service.DecisionService._handle
    monkeypatch.setattr(grpc_service.DecisionService, "_handle", planted)
    with serve(tiny, modality="text") as client:
        refused(client.predict, [], text="x")
    assert caplog.text == ""


def test_a_client_comes_back_until_there_is_room(client, predict, pool, filled):
    before = refusals(client)
    with filled():
        call = pool.submit(predict, text=tree(50), timeout=PATIENCE)
        until(lambda: refusals(client) >= before + 3)
    assert logits(call.result()) == logits(client.predict(ONE, text=tree(50)))


@pytest.mark.parametrize("timeout", [20, None])
def test_a_client_gives_up_if_the_delay_would_pass_its_deadline(
    client, predict, filled, monkeypatch, timeout
):
    monkeypatch.setattr(admission, "_LEAST_RETRY_SECONDS", 30)
    monkeypatch.setattr(admission, "_MOST_RETRY_SECONDS", 30)
    before = refusals(client)
    with filled():
        error = refused(predict, text="x", timeout=timeout)
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and refusals(client) == before + 1


def test_attempts_share_one_deadline_and_a_call_without_one_ends_too(predict, filled, monkeypatch):
    timeouts, left = [], retries.Attempts.timeout
    with filled():
        monkeypatch.setattr(
            retries.Attempts, "timeout", lambda a: timeouts.append(left(a)) or left(a)
        )
        monkeypatch.setattr(admission, "_MOST_RETRY_SECONDS", 0.05)
        refused(predict, text="x", timeout=1.5)
        assert len(timeouts) > 1 and all(a - b > 0.049 for a, b in itertools.pairwise(timeouts))
        monkeypatch.setattr(retries, "_PATIENCE_SECONDS", 0.3)
        assert refused(predict, text="x").code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_client_does_not_retry_without_a_delay(predict, monkeypatch):
    pauses, pause_after = [], retries.Attempts.pause_after
    monkeypatch.setattr(retries.Attempts, "pause_after", lambda *a: pauses.append(pause_after(*a)))
    assert refused(predict, text="x" * 50_000).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert refused(predict).code() == grpc.StatusCode.INVALID_ARGUMENT
    assert not pauses


def test_grpcs_own_retry_policy_follows_the_delay(address, client, filled):
    policy = {
        "maxAttempts": 5,
        "initialBackoff": "1000000s",  # Only the server's delay can bring it back.
        "maxBackoff": "1000000s",
        "backoffMultiplier": 1,
        "retryableStatusCodes": ["RESOURCE_EXHAUSTED"],
    }
    config = json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": policy}]})
    before = refusals(client)
    with grpc.insecure_channel(address, [("grpc.service_config", config)]) as channel, filled():
        error = refused(channel.unary_unary(PREDICT), REQUEST, timeout=PATIENCE)
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and refusals(client) == before + 5
