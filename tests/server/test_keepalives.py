"""Our clients ping an idle stream: the server allows it, and a dead link is noticed."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc

from s1_client import AsyncClient, Client, clients
from support.calls import refused
from support.outages import Link
from support.samples import QUESTIONS, TREE
from support.waiting import PATIENCE, until

# gRPC's server would cut a client off at its fourth ping, and its client would pause after two.
NUM_PINGS = 5


def test_pings_keep_an_idle_stream_and_end_one_whose_link_is_silent(address, client, monkeypatch):
    hurried = {"grpc.keepalive_time_ms": 1100, "grpc.http2.ping_timeout_ms": 3000}
    options = [(name, hurried.get(name, value)) for name, value in clients._OPTIONS]
    monkeypatch.setattr(clients, "_OPTIONS", options)

    async def read_twice(link):
        async with AsyncClient(link.address) as watcher:
            stream = await watcher.stream_records("decision", timeout=PATIENCE)
            await anext(stream)
            await anext(stream)

    with (
        ThreadPoolExecutor() as pool,
        Link(address) as first,
        Link(address) as second,
        Client(first.address) as watcher,
    ):
        stream = watcher.stream_records("decision", timeout=PATIENCE)
        reading = pool.submit(asyncio.run, read_twice(second))
        until(lambda: min(first.num_client_pings, second.num_client_pings) > NUM_PINGS)
        response = client.predict(QUESTIONS, text=TREE)
        assert next(stream).request_id == response.request_id and not reading.done()
        first.go_silent()
        second.go_silent()
        assert refused(next, stream).code() == grpc.StatusCode.UNAVAILABLE
        assert reading.exception().code() == grpc.StatusCode.UNAVAILABLE
