"""A full queue refuses at once and says when to come back; the clients do so, within reason."""

import asyncio
import contextlib
import dataclasses
import gc
import itertools
import json
import threading
import time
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
from s1_server import LocalServer, service
from s1_server.transports.grpc import handlers as grpc_service
from support.calls import PREDICT, SERVING, detail, health, never_sent, refused
from support.samples import QUESTIONS, encode, logits, png, serve, tree
from support.waiting import PATIENCE, a_while, blocked, until

ONE = QUESTIONS[:1]
CAPACITY, BYTES = 4, 10_000
REQUEST = PredictRequest(questions=ONE, text="x").SerializeToString()


@pytest.fixture(scope="module")
def address(tiny):
    bounds = {
        "max_queued_requests": CAPACITY,
        "max_queued_bytes": BYTES,
        "max_message_bytes": 50_000,
    }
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
def filled(address, client, pool, monkeypatch):
    """While it is entered the engine is held, with these requests accepted, each a caller's."""

    def predict(questions):
        with Client(address, retry=False) as own:
            return own.predict(questions, text="x")

    @contextlib.contextmanager
    def filled(count=CAPACITY, questions=ONE):
        _, release = blocked(monkeypatch, ModelRunner, "run")
        size = PredictRequest(questions=questions, text="x").ByteSize()
        calls = [pool.submit(predict, questions) for _ in range(count)]
        try:
            until(lambda: client.server_info().queue.bytes == count * size)
            yield calls
        finally:
            release.set()

    return filled


@pytest.fixture(params=["blocking", "asyncio"])
def predict(request, address):
    """Calls `predict` on a blocking or an asyncio client with its default options."""

    async def awaited(address=address, **fields):
        async with AsyncClient(address) as client:
            return await client.predict(ONE, **fields)

    def blocking(address=address, **fields):
        with Client(address) as client:
            return client.predict(ONE, **fields)

    return blocking if request.param == "blocking" else lambda **f: asyncio.run(awaited(**f))


@contextlib.contextmanager
def refusing_server(pushback_ms, code=grpc.StatusCode.RESOURCE_EXHAUSTED, details="refused"):
    """Yields the address of a server that refuses every call, and each call's time and timeout."""
    attempts = []

    def refuse(request, context):
        attempts.append((time.monotonic(), context.time_remaining()))
        if pushback_ms:
            context.set_trailing_metadata([("grpc-retry-pushback-ms", str(pushback_ms))])
        context.abort(code, details)

    methods = {"Predict": grpc.unary_unary_rpc_method_handler(refuse)}
    handler = grpc.method_handlers_generic_handler("s1.v1.DecisionService", methods)
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [handler])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}", attempts
        finally:
            server.stop(None).wait()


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
    def asking(size):
        return [{"id": "q", "options": [{"id": "o" * size, "label": "a"}]}]

    with filled(2, asking(4000)):
        error = refused(client.predict, asking(4000), text="x")
        assert "(max_queued_bytes)" in error.details() and detail(error, RetryInfo)
    until(lambda: not client.server_info().queue.requests)
    assert client.predict(asking(2 * BYTES), text="x").answers


def test_a_full_queue_does_not_wait_for_the_message(channel, filled):
    done = threading.Event()
    with filled():
        error = refused(channel.stream_unary(PREDICT), never_sent(done))
    done.set()
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_request_that_never_arrives_leaves_the_queue(client, channel, monkeypatch):
    monkeypatch.setattr(service, "UPLOAD_SECONDS", 0.2)
    error = refused(channel.stream_unary(PREDICT), never_sent(done := threading.Event()))
    done.set()
    assert error.code() == grpc.StatusCode.DEADLINE_EXCEEDED and "to arrive" in error.details()


def test_a_cancelled_call_leaves_the_queue_and_harms_none_that_share_its_work(
    client, channel, filled
):
    with filled(1) as [first]:
        sharing = [channel.unary_unary(PREDICT).future(REQUEST) for _ in range(CAPACITY - 1)]
        until(lambda: client.server_info().queue.bytes == CAPACITY * len(REQUEST))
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

    handle = grpc_service.DecisionService.handle
    monkeypatch.setattr(grpc_service.DecisionService, "handle", planted)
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
def test_a_client_gives_up_if_the_delay_would_pass_its_deadline(predict, timeout):
    with refusing_server(30_000) as (address, attempts):
        error = refused(predict, address=address, text="x", timeout=timeout)
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and len(attempts) == 1


def test_attempts_share_one_deadline_and_a_call_without_one_ends_too(predict, monkeypatch):
    with refusing_server(50) as (address, attempts):
        refused(predict, address=address, text="x", timeout=1.5)
        times, timeouts = zip(*attempts, strict=True)
        assert len(times) > 1 and all(b - a > 0.049 for a, b in itertools.pairwise(times))
        assert all(a > b for a, b in itertools.pairwise(timeouts))
        monkeypatch.setattr(retries, "DEFAULT_RETRY_SECONDS", 0.3)
        error = refused(predict, address=address, text="x")
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("name", ["RESOURCE_EXHAUSTED", "UNAVAILABLE", "INVALID_ARGUMENT"])
def test_a_client_does_not_retry_without_a_delay(predict, name):
    with refusing_server(None, grpc.StatusCode[name]) as (address, attempts):
        assert refused(predict, address=address, text="x").code().name == name
    assert len(attempts) == 1


def test_a_client_sends_once_more_a_call_that_a_stopping_server_never_began(predict):
    with refusing_server(None, grpc.StatusCode.CANCELLED, "CANCELLED") as (address, attempts):
        refused(predict, address=address, text="x")
    assert len(attempts) == 2


def test_only_a_full_queue_names_a_delay(client, filled):
    with filled():
        full = refused(client.predict, ONE, text="x")
    delay = detail(full, RetryInfo).retry_delay.ToMilliseconds()
    assert dict(full.trailing_metadata())["grpc-retry-pushback-ms"] == str(delay)
    until(lambda: not client.server_info().queue.requests)
    for text, name in (("x" * 50_000, "RESOURCE_EXHAUSTED"), ("", "INVALID_ARGUMENT")):
        error = refused(client.predict, ONE, text=text)
        assert error.code().name == name
        assert "grpc-retry-pushback-ms" not in dict(error.trailing_metadata())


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
