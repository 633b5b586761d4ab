"""Puts the engine thread first while the GPU runs dry for want of the interpreter.

A launch releases the GIL at each of its calls into torch. Beside an event loop that is busy with
hundreds of calls a second, it waits each time to get it back, and takes ten times as long.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Iterator

_LASTS_SECONDS = 5  # Priority hides the need for it, so it lapses, and returns if need be.
_GRACE_SECONDS = 0.008  # Pausing for small steps too would keep out the calls that fill a step.
_MAX_PAUSE_SECONDS = 0.05  # This is enough for an eager step, and a stuck one cannot hold the loop.


class LaunchPriority:
    """Only the engine thread uses it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._until = loop, 0.0

    @property
    def is_on(self) -> bool:
        return time.monotonic() < self._until

    def turn_on(self) -> None:
        self._until = time.monotonic() + _LASTS_SECONDS

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        """With priority, pauses the event loop if the launch drags on."""
        if not self.is_on:
            yield
            return
        loop, launched = self._loop, threading.Event()
        loop.call_soon_threadsafe(
            loop.call_later, _GRACE_SECONDS, launched.wait, _MAX_PAUSE_SECONDS
        )
        try:
            yield
        finally:
            launched.set()
