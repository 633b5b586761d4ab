"""In a flood of calls that miss their deadlines, the excess is turned away before it costs much."""

import asyncio
import dataclasses
import http.client
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from s1_client import AsyncClient, Client, PredictResponse, clients, throttle
from s1_client.retries import PUSHBACK_KEY
from s1_engine.core.errors import Overloaded, WouldBeLate
from s1_engine.engine import Engine
from s1_server import LocalServer, shedding
from support.calls import refused
from support.http_calls import Scrape, ask, body
from support.samples import QUESTIONS
from support.waiting import until

ONE = QUESTIONS[:1]
EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED
HOUR, FLOOD = 3600, 100


@pytest.fixture
def server(tiny):
    with LocalServer(dataclasses.replace(tiny, modality="text"), http_port=0) as server:
        yield server


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The throttles' clock stands still, so calls are a flood however slowly they come."""
    clock = SimpleNamespace(now=time.monotonic())
    monkeypatch.setattr(throttle, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(clients, "CALM_SECONDS", 0.001)  # A call is held back for this long.
    return clock


@pytest.fixture
def engine(monkeypatch):
    """Refuses the texts "late" and "full", and keeps any with "held" until it is released."""
    engine, predict = SimpleNamespace(texts=[], release=threading.Event()), Engine.predict

    async def planted(own, request):
        engine.texts.append(request.text)
        while "held" in request.text and not engine.release.is_set():
            await asyncio.sleep(0.01)
        if error := {"late": WouldBeLate, "full": Overloaded}.get(request.text.split()[0]):
            raise error("planted", 2 * HOUR)
        return await predict(own, request)

    monkeypatch.setattr(Engine, "predict", planted)
    yield engine
    engine.release.set()


def flood(client, text="late"):
    for _ in range(FLOOD):
        assert refused(client.predict, ONE, text=text, timeout=HOUR).code() == EXHAUSTED


def hang_up(server, count):
    for number in range(1, count + 1):
        leaving = http.client.HTTPConnection(server.http_url.removeprefix("http://"))
        leaving.request("POST", "/v1/systemone", b"{", {"Content-Length": "9"})
        leaving.close()
        counted = f'status="CANCELLED",transport="http"}} {number}'
        until(lambda counted=counted: counted in Scrape(server.http_url).text)


async def calls_at_once(client, count, text="x"):
    """Returns how many were answered."""
    calls = (client.predict(ONE, text=text, timeout=HOUR) for _ in range(count))
    ends = await asyncio.gather(*calls, return_exceptions=True)
    assert all(isinstance(end, PredictResponse | grpc.RpcError) for end in ends), ends
    return sum(isinstance(end, PredictResponse) for end in ends)


def test_most_of_a_flood_is_refused_unread_and_other_calls_are_served(server, engine):
    with Client(server.address) as client, Client(server.address) as other:
        flood(client)
        assert 10 < len(engine.texts) < 20
        assert client.server_info().queue.refusals == FLOOD
        assert other.predict(ONE, text="x", timeout=HOUR).answers
        assert client.predict(ONE, text="x", timeout=4 * HOUR).answers
        assert client.predict(ONE, text="x").answers


def test_calls_that_find_the_queue_full_are_no_flood_since_they_can_try_again(server, engine):
    with Client(server.address) as client:
        flood(client, "full")
    assert len(engine.texts) == FLOOD


@pytest.mark.parametrize(("seconds_later", "is_over"), [(0.5, False), (5, True)])
def test_a_window_bounds_the_queue_until_the_flood_is_over(
    server, engine, clock, monkeypatch, seconds_later, is_over
):
    monkeypatch.setattr(shedding, "_REFUSALS_PER_MISS", 2 * FLOOD)  # Only the window decides here.
    with Client(server.address) as client, ThreadPoolExecutor(50) as pool:
        flood(client)
        clock.now += seconds_later
        calls = []
        for count in range(1, 51):
            calls.append(pool.submit(client.predict, ONE, text="held", timeout=HOUR))
            until(lambda n=count: engine.texts.count("held") + sum(c.done() for c in calls) == n)
        engine.release.set()
        answered = sum(not call.exception() for call in calls)
    assert answered in ([50] if is_over else range(8, 13))


def test_only_callers_that_missed_in_this_flood_are_refused_and_not_for_ever(server, engine, clock):
    def attempts_until_read(client):
        count, attempts = len(engine.texts), 0
        while len(engine.texts) == count and attempts < FLOOD:
            refused(client.predict, ONE, text="late", timeout=HOUR)
            attempts += 1
        return attempts

    with Client(server.address) as client, Client(server.address) as other:
        refused(other.predict, ONE, text="late", timeout=HOUR)
        clock.now += 10
        flood(client)
        assert [attempts_until_read(other) for _ in range(3)] == [1, 17, 17]


def test_one_stall_costs_only_the_calls_that_were_open(server, engine):
    async def main():
        async with AsyncClient(server.address) as client:
            stalled = asyncio.create_task(calls_at_once(client, 50, "late held"))
            await asyncio.to_thread(until, lambda: len(engine.texts) == 50)
            engine.release.set()
            return await stalled, await calls_at_once(client, 50)

    assert asyncio.run(main()) == (0, 50)


def test_a_flood_of_http_hang_ups_gets_calls_refused_only_while_it_lasts(server, clock):
    hang_up(server, 12)
    assert ask(server.http_url, body()).status == 503
    clock.now += 0.2
    assert [ask(server.http_url, body()).status for _ in range(10)] == [200] * 10


def test_a_few_http_hang_ups_get_nobody_refused(server):
    hang_up(server, 8)
    assert ask(server.http_url, body()).status == 200


@pytest.mark.parametrize("retry", [True, False])
def test_the_asyncio_client_holds_back_its_own_flood_unless_it_may_not_retry(server, engine, retry):
    async def main():
        async with AsyncClient(server.address, retry=retry) as client:
            for _ in range(FLOOD):
                with pytest.raises(grpc.RpcError) as caught:
                    await client.predict(ONE, text="late", timeout=HOUR)
                assert caught.value.code() == EXHAUSTED
                assert int(caught.value.trailing_metadata()[PUSHBACK_KEY]) >= 990 * HOUR
            assert (await client.predict(ONE, text="x", timeout=4 * HOUR)).answers
            assert (await client.predict(ONE, text="x")).answers
            return (await client.server_info()).queue.refusals

    assert asyncio.run(main()) in (range(10, 20) if retry else [FLOOD])


def test_the_asyncio_clients_window_grows_with_answers_and_ends_with_the_flood(
    server, engine, clock
):
    async def main():
        async with AsyncClient(server.address) as client:
            for _ in range(FLOOD):
                await calls_at_once(client, 1, "late")
            clock.now += 0.5
            answered = [await calls_at_once(client, 50) for _ in range(6)]
            for _ in range(3):  # Calls that are held back do not put off the calm.
                await calls_at_once(client, 50)
                clock.now += 0.6
            return answered[0], answered[-1], await calls_at_once(client, 50)

    first, last, after = asyncio.run(main())
    assert 4 <= first < last < after == 50


def test_a_call_that_is_held_back_is_sent_if_the_flood_ends_meanwhile(server, engine, clock):
    async def main():
        async with AsyncClient(server.address) as client:
            for _ in range(FLOOD):
                await calls_at_once(client, 1, "late")
            held = asyncio.create_task(client.predict(ONE, text="x", timeout=HOUR))
            await asyncio.sleep(0)
            clock.now += 2
            return await held

    assert asyncio.run(main()).answers


def test_an_answer_that_crosses_its_deadline_leaves_no_traceback(server, caplog):
    logger = logging.getLogger("grpc._cython.cygrpc")
    logger.error("ExecuteBatchError raised in core by servicer method [%s]", "Predict")
    logger.error("Unexpected error")
    assert caplog.messages == ["Unexpected error"]
