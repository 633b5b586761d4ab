"""Waiting for another thread, in tests whose outcome must not depend on its speed."""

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
