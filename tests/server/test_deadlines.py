"""No work goes to a call that will have left, and callers share the engine by work."""

import dataclasses
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo

from s1_client import Client
from s1_engine.runner.deadlines import Deadlines
from s1_engine.runner.model_runner import ModelRunner
from s1_engine.runner.priority import LaunchPriority
from s1_engine.runner.step_loop import StepLoop
from s1_server import Access, LocalServer
from support.calls import detail, refused
from support.http_calls import ask, body
from support.samples import QUESTIONS, question, tree
from support.waiting import PATIENCE, held_engine, until

ONE = QUESTIONS[:1]
Code = grpc.StatusCode
HOUR = 3600
SAME_GOAL = [question("Pick", "a", label) for label in "bcd"]


@pytest.fixture
def server(tiny):
    with LocalServer(dataclasses.replace(tiny, modality="text"), http_port=0) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture
def set_pace(client, monkeypatch):
    """Makes every step seem to have taken this many seconds a row, so no outcome needs a wait."""

    def set_pace(seconds):
        noted, note_step = [], Deadlines.note_step

        def seemingly(deadlines, work, *_):
            started = 1e9 * (1 + len(noted))
            note_step(deadlines, work, started, started + seconds * (work + 64))
            noted.append(work)

        monkeypatch.setattr(Deadlines, "note_step", seemingly)
        client.predict(ONE, text=tree(2100))
        until(lambda: noted)

    return set_pace


def rows(client):
    return client.server_info().steps.rows


def steps_of(client, calls):
    """Runs `calls`, and lists the requests of each step, up to that of one more request."""
    with client.stream_records("step") as stream:
        calls()
        client.predict(ONE, text="x", request_id="last")
        return list(iter(lambda: list(next(stream).step_report.request_ids), ["last"]))


def test_calls_that_the_queue_would_make_late_are_refused_at_once_and_cost_no_row(client, set_pace):
    set_pace(1)
    before = rows(client)
    with held_engine(client) as send:
        calls = [send(ONE, text=tree(900 + n), timeout=HOUR) for n in range(10)]
        patient = send(ONE, text=tree(900))
        held_rows = client.server_info().steps.rows - before
    errors = [call.exception() for call in calls]
    answers = [call.result() for call in (*calls, patient) if not call.exception()]
    assert errors[0] is None and 2 <= len(answers) <= 4 and patient.result()
    for error in filter(None, errors):
        assert error.code() == Code.RESOURCE_EXHAUSTED and "its deadline" in error.details()
        assert detail(error, RetryInfo).retry_delay.seconds >= 0.99 * HOUR
    # The default client has not tried again, and only the held request's few rows are left over.
    assert client.server_info().queue.refusals == 11 - len(answers)
    computed = sum(answer.usage.computed_tokens for answer in answers)
    assert 0 <= rows(client) - before - held_rows - computed < 100


def test_a_queue_that_is_just_short_enough_refuses_nothing(client, set_pace):
    set_pace(1)
    with held_engine(client) as send:
        calls = [send(ONE, text=tree(900 + n), timeout=HOUR) for n in range(3)]
    assert all(call.result().answers for call in calls)


def test_a_call_is_not_refused_for_a_queue_that_it_will_pass(client, set_pace):
    set_pace(1)
    with held_engine(client) as send:
        for number in range(4):
            send(ONE, text=tree(1500 + number), page_budget=6)
        dense = send(ONE, text="x", timeout=HOUR)
    assert dense.result().answers


def test_a_step_takes_no_more_than_the_nearest_deadline_in_it_allows(client, set_pace):
    set_pace(1)

    def calls():
        with held_engine(client) as send:
            send(ONE, text=tree(100), request_id="hurried", timeout=HOUR / 4)
            send(ONE, text=tree(1000), request_id="large")

    assert steps_of(client, calls) == [["held"], ["hurried"], ["large"]]


def test_a_long_call_that_cannot_be_in_time_costs_at_most_one_step(client, set_pace):
    set_pace(1)
    before = rows(client)
    error = refused(client.predict, ONE, text=tree(20_000), timeout=HOUR)
    assert error.code() == Code.DEADLINE_EXCEEDED and "this call needs about" in error.details()
    assert rows(client) - before <= 4096


def test_a_long_state_that_several_calls_bring_counts_once_against_their_deadlines(
    client, set_pace
):
    set_pace(1)
    with held_engine(client) as send:
        calls = [send([asked], text=tree(9000), timeout=3 * HOUR) for asked in SAME_GOAL]
    assert all(call.result().answers for call in calls)


@pytest.mark.parametrize(("num_calls", "is_given"), [(1, False), (3, True)])
def test_a_late_launch_gives_priority_only_if_work_is_left_waiting(
    client, monkeypatch, num_calls, is_given
):
    given, run = [], ModelRunner.run
    monkeypatch.setattr(ModelRunner, "run", lambda *a: run(*a)._replace(was_late=True))
    monkeypatch.setattr(LaunchPriority, "turn_on", lambda own: given.append(own))
    with held_engine(client) as send:
        for number in range(num_calls):
            send(ONE, text=tree(2100 + number))
    assert bool(given) == is_given


def test_an_estimate_that_is_far_too_slow_does_not_shut_an_idle_engine(client, set_pace):
    set_pace(HOUR)
    time.sleep(1)  # The engine thread may notice that it is idle only after it has answered.
    assert client.predict(ONE, text="x", timeout=PATIENCE).answers


@pytest.mark.parametrize(
    ("release_at", "expected"),
    [(100, [["fresh"], ["old"]]), (130, [["old", "fresh"]])],
    ids=["about to hang up", "more patient"],
)
def test_after_a_hang_up_an_http_call_of_that_age_is_put_off_but_never_refused(
    server, client, set_pace, monkeypatch, release_at, expected
):
    set_pace(0.001)
    clock, real = SimpleNamespace(ahead=0), time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: real() + clock.ahead * HOUR)
    jobs, run = [], StepLoop.run
    monkeypatch.setattr(StepLoop, "run", lambda *a: jobs.append(a) or run(*a))

    def post(pool, name, at):
        clock.ahead, count = at, len(jobs)
        reply = pool.submit(ask, server.http_url, body(name), X_Request_Id=name)
        until(lambda: len(jobs) > count)
        return reply

    def calls():
        with ThreadPoolExecutor() as pool:
            with held_engine(client):
                leaving = http.client.HTTPConnection(server.http_url.removeprefix("http://"))
                leaving.request("POST", "/v1/systemone", json.dumps(body()))
                until(lambda: len(jobs) == 2)
                replies = [post(pool, "old", at=1), post(pool, "fresh", at=100)]
                leaving.close()
                until(lambda: client.server_info().queue.requests == 3)
                clock.ahead = release_at
            assert [reply.result().status for reply in replies] == [200, 200]

    assert steps_of(client, calls) == [["held"], *expected]


@pytest.mark.parametrize("by", ["connection", "token"])
def test_a_light_caller_is_in_the_next_step_beside_a_heavy_one(tiny, by):
    tokens = {"heavy": "heavy", "light": "light"} if by == "token" else {}
    access = Access(predict_tokens=list(tokens), watch_tokens=list(tokens))
    with LocalServer(dataclasses.replace(tiny, modality="text"), access=access) as server:
        # A token has one share, however many connections it opens.
        heavy = [
            Client(server.address, token=tokens.get("heavy")) for _ in range(1 + 31 * len(tokens))
        ]
        light = Client(server.address, token=tokens.get("light"))
        order = iter([heavy[0], *(heavy[n % len(heavy)] for n in range(32)), light])
        either = SimpleNamespace(predict=lambda *a, **k: next(order).predict(*a, **k))

        def calls():
            with held_engine(either) as send:
                for number in range(32):
                    send(ONE, text=tree(200 + number), request_id="heavy")
                send(ONE, text=tree(400), request_id="light")

        _, first, *rest = steps_of(light, calls)
        for each in (light, *heavy):
            each.close()
    assert first.index("light") == 1 and rest
