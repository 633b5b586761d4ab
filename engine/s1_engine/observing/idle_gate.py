"""Lets subscribers use the interpreter only while no request needs it. Runs on the event loop.

Encoding a request's records can take several times what the rest of its Python does. So it happens
while the server waits for the GPU, or when the server is idle.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator

# How long after a response the server counts as idle, and how long subscribers wait for a lull
# before they take a short one regardless.
_PATIENCE_SECONDS = 0.04
_TAKEN_SECONDS = 0.004


class IdleGate:
    def __init__(self) -> None:
        self._num_requests = 0
        self._idle_from = self._taken_until = 0.0
        self._is_device_awaited = False
        self._turn = asyncio.Lock()  # One subscriber waits for all, so their number is no matter.
        self._began = asyncio.Event()
        self._waiting_loop: asyncio.AbstractEventLoop | None = None

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        self._num_requests += 1
        try:
            yield
        finally:
            self._num_requests -= 1
            self._idle_from = time.monotonic() + _PATIENCE_SECONDS

    @contextlib.contextmanager
    def awaiting_device(self) -> Iterator[None]:
        """For the one thread that waits for a step to end."""
        self._is_device_awaited = True
        if loop := self._waiting_loop:
            loop.call_soon_threadsafe(self._began.set)
        try:
            yield
        finally:
            self._is_device_awaited = False

    async def wait(self) -> None:
        """Returns when the caller may work for a millisecond or so."""
        async with self._turn:
            self._began.clear()
            self._waiting_loop = asyncio.get_running_loop()  # First, so that no lull slips by.
            try:
                if not self._is_lull():
                    async with asyncio.timeout(_PATIENCE_SECONDS):
                        await self._began.wait()
            except TimeoutError:
                self._taken_until = time.monotonic() + _TAKEN_SECONDS
            finally:
                self._waiting_loop = None

    def _is_lull(self) -> bool:
        now = time.monotonic()
        is_idle = not self._num_requests and now >= self._idle_from
        return is_idle or self._is_device_awaited or now < self._taken_until
