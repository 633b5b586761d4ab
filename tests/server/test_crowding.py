"""Nobody can shut others out: with stalled uploads, idle connections, many calls or long ids."""

import contextlib
import dataclasses
import gzip
import http.client
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from s1.v1 import decision_pb2 as pb
from s1.v1.decision_pb2_grpc import DecisionServiceStub
from s1_client import Client
from s1_engine.runner.model_runner import ModelRunner
from s1_server import LocalServer
from s1_server.transports.http import connections
from support.calls import PREDICT, never_sent, refused
from support.http_calls import ask, body
from support.processes import running
from support.samples import QUESTIONS, question
from support.waiting import PATIENCE, blocked, until

ONE = QUESTIONS[:1]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(tiny, stack):
    def start(settings=tiny, **limits):
        settings = dataclasses.replace(settings, modality="text", **limits)
        server = stack.enter_context(LocalServer(settings, http_port=0))
        return server, stack.enter_context(Client(server.address, retry=False))

    return start


def connect(stack, address):
    port = int(address.rpartition(":")[2])
    return stack.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE))


def begin_upload(stack, url, start, headers=""):
    head = (
        f"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999\r\n{headers}\r\n"
    )
    (connection := connect(stack, url)).sendall(head.encode() + start)
    return connection


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_stalled_uploads_make_way_oldest_first(start, stack, transport):
    server, client = start()
    channel = stack.enter_context(grpc.insecure_channel(server.address))
    stack.callback((done := threading.Event()).set)

    def stall():
        if transport == "http":
            return begin_upload(stack, server.http_url, b"{")
        return channel.stream_unary(PREDICT).future(never_sent(done))

    oldest = stall()
    until(lambda: client.server_info().queue.requests == 1)
    others = [stall() for _ in range(255)]
    until(lambda: client.server_info().queue.requests == 256)
    assert client.predict(ONE, text="x").answers
    assert ask(server.http_url, body()).status == 200
    if transport == "http":
        assert oldest.recv(12) == b"HTTP/1.1 503"
    else:
        assert oldest.exception(PATIENCE).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert client.server_info().queue.requests == len(others)


def test_one_callers_stalled_uploads_displace_each_other_and_not_an_older_one(start, stack):
    server, client = start(max_queued_requests=8)
    slow = begin_upload(stack, server.http_url, b"{")
    until(lambda: client.server_info().queue.requests)
    channel = stack.enter_context(grpc.insecure_channel(server.address))
    stack.callback((done := threading.Event()).set)
    stalled = [channel.stream_unary(PREDICT).future(never_sent(done)) for _ in range(20)]
    until(lambda: sum(call.done() for call in stalled) == 13)
    slow.sendall(b" " * 99998)
    assert slow.recv(12) == b"HTTP/1.1 400"


def test_unfinished_compressed_bodies_count_as_what_they_inflate_to(start, stack):
    limit, inflated = 10 << 20, 3 << 20
    server, client = start(max_queued_bytes=limit)
    unfinished = gzip.compress(b" " * inflated)[:-8]
    for count in range(1, 41):
        begin_upload(stack, server.http_url, unfinished, "Content-Encoding: gzip\r\n")
        until(lambda c=count: (q := client.server_info().queue).requests + q.refusals == c)
        assert client.server_info().queue.bytes <= limit
    until(lambda: (q := client.server_info().queue).bytes == q.requests * inflated)
    assert client.server_info().queue.requests == 3
    assert ask(server.http_url, body()).status == 200


def test_a_caller_that_fills_the_queue_gives_its_newest_place_to_another(start, monkeypatch):
    server, heavy = start(max_queued_requests=4)
    _, release = blocked(monkeypatch, ModelRunner, "run")
    size = pb.PredictRequest(questions=ONE, text="x").ByteSize()
    with ThreadPoolExecutor(5) as pool, Client(server.address, retry=False) as light:
        calls = []
        try:
            while len(calls) < 4:
                calls.append(pool.submit(heavy.predict, ONE, text="x"))
                until(lambda: heavy.server_info().queue.bytes == len(calls) * size)
            assert "the limit is 4" in refused(heavy.predict, ONE, text="x").details()
            other = pool.submit(light.predict, ONE, text="x")
            error = calls.pop().exception(PATIENCE)
        finally:
            release.set()
        assert all(call.result().answers for call in (*calls, other))
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "grpc-retry-pushback-ms" in dict(error.trailing_metadata())


@pytest.mark.slow
def test_idle_connections_cannot_use_up_the_descriptors(tiny, stack):
    few = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
    process = stack.enter_context(running(tiny, "--http-port=0", prelude=few))
    arriving = begin_upload(stack, process.http_url, b"{")
    client = stack.enter_context(Client(process.address))
    until(lambda: client.server_info().queue.requests)
    idle = [connect(stack, process.http_url) for _ in range(300)]
    assert idle[0].recv(1) == b""
    assert ask(process.http_url, body()).status == 200
    with Client(process.address) as new:
        assert new.predict(ONE, text="x").answers
    arriving.sendall(b" " * 99998)
    assert arriving.recv(12) == b"HTTP/1.1 400"


def test_a_connection_is_closed_once_it_has_idled_but_not_while_it_waits(start, stack, monkeypatch):
    server, client = start()
    waiting = begin_upload(stack, server.http_url, b"{")
    until(lambda: client.server_info().queue.requests)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 1)
    used = http.client.HTTPConnection(server.http_url.removeprefix("http://"), timeout=PATIENCE)
    stack.callback(used.close)
    used.request("GET", "/health")
    assert used.getresponse().read()
    silent, halting = connect(stack, server.http_url), connect(stack, server.http_url)
    halting.sendall(b"GET /health HTTP/1.1\r\n")
    assert [each.recv(1) for each in (used.sock, silent, halting)] == [b""] * 3
    waiting.sendall(b" " * 99998)
    assert waiting.recv(12) == b"HTTP/1.1 400"


def test_a_grpc_connection_that_never_speaks_is_closed(start, stack, monkeypatch):
    monkeypatch.setattr("s1_server.transports.grpc.listener.HANDSHAKE_SECONDS", 1)
    silent = connect(stack, start()[0].address)
    with contextlib.suppress(ConnectionResetError):
        assert len(b"".join(iter(lambda: silent.recv(999), b""))) < 999


def test_ids_are_bounded(client):
    longest = "é" * 128
    assert client.predict([question("g", "a", id=longest)], text="x", request_id=longest).answers
    for field, asked, id in (
        ("request_id", ONE, longest + "x"),
        ("questions[0].id", [question("g", "a", id=longest + "x")], ""),
    ):
        error = refused(client.predict, asked, text="x", request_id=id)
        assert error.details() == f"{field}: has 257 bytes; an id may have 256"


def test_a_huge_decision_is_a_gap_and_ends_no_stream(start, stack):
    server, client = start()
    channel = stack.enter_context(grpc.insecure_channel(server.address))
    wanted = pb.StreamRecordsRequest(kinds=[pb.RECORD_KIND_DECISION])
    stream = DecisionServiceStub(channel).StreamRecords(wanted)
    stream.initial_metadata()
    option = {"id": "o" * 1_000_000, "label": "a", "element_id": "e"}
    assert client.predict([{"id": "q", "options": [option]}], text="x").ByteSize() > 4 << 20
    client.predict(ONE, text="x", request_id="next")
    records = (record for message in stream for record in message.records)
    gap = next(records).gap
    assert (gap.missed, gap.reasons) == (1, [pb.GAP_REASON_TOO_LARGE])
    assert next(records).request_id == "next"
