"""Waiting for another thread, in tests whose outcome must not depend on its speed."""

import threading
import time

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
