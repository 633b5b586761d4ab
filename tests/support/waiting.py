"""Waiting for another thread, in tests whose outcome must not depend on its speed."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from s1_engine.runner.model_runner import ModelRunner
from s1_engine.runner.step_loop import StepLoop

PATIENCE = 60  # Seconds. Only a test that is failing waits this long.


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def a_while():
    """Long enough for what should not happen to be likely to, were it going to."""
    time.sleep(0.15)


def blocked(monkeypatch, owner, name):
    """Makes a function wait at its start. Gives the events that it sets and that it waits for."""
    entered, release, function = threading.Event(), threading.Event(), getattr(owner, name)

    def waiting(*arguments):
        entered.set()
        assert release.wait(PATIENCE)
        return function(*arguments)

    monkeypatch.setattr(owner, name, waiting)
    return entered, release


def posted_tasks(monkeypatch):
    """Gives a list that grows by one as each task is posted to the engine thread."""
    tasks, post = [], StepLoop.post
    monkeypatch.setattr(StepLoop, "post", lambda *a: post(*a) or tasks.append(a))
    return tasks


@contextlib.contextmanager
def held_engine(client):
    """Gives a function that sends a request, waits until it is queued, and returns its future.

    The engine is held up in another request's step meanwhile, so on leaving it finds them all.
    """
    queued, post = threading.Semaphore(0), StepLoop.post

    def send(questions, **fields):
        future = senders.submit(client.predict, questions, **fields)
        assert queued.acquire(timeout=PATIENCE)
        return future

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(100) as senders:
        patch.setattr(StepLoop, "post", lambda *a: post(*a) or queued.release())
        patch.setattr(ModelRunner, "only_replays", lambda *_: False)  # Spare the event loop.
        entered, release = blocked(patch, ModelRunner, "run")
        send([{"id": "q", "options": [{"id": "o"}]}], text="x", skip_cache=True, request_id="held")
        assert entered.wait(PATIENCE)
        try:
            yield send
        finally:
            release.set()
