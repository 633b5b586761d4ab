"""Runs the real server inside the calling process, on a thread of its own."""

import asyncio
import threading
from concurrent.futures import Future
from typing import Self

from s1_engine.core.settings import Settings
from s1_server.access import Access
from s1_server.backends import LocalEngine
from s1_server.server import serving


class LocalServer:
    """A context manager that serves on a free loopback port, at `address`.

    With an `http_port`, where 0 takes a free one, it also serves HTTP and metrics at `http_url`.

    Entering waits until the model is loaded, and raises `s1_engine.LoadError` if it cannot be.
    If its device is lost or a step is stuck, it refuses every call, and leaves the process running.
    """

    address: str
    http_url: str | None

    def __init__(
        self, settings: Settings, *, access: Access | None = None, http_port: int | None = None
    ) -> None:
        self._settings, self._access, self._http_port = settings, access or Access(), http_port

    def __enter__(self) -> Self:
        ready: Future[None] = Future()
        self._stop: Future[None] = Future()
        self._thread = threading.Thread(
            target=asyncio.run, args=(self._serve(ready),), name="s1-server", daemon=True
        )
        self._thread.start()
        try:
            ready.result()
        except BaseException:
            self._stop.set_result(None)
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set_result(None)
        self._thread.join()

    async def _serve(self, ready: Future[None]) -> None:
        try:
            backend = LocalEngine(self._settings)
            async with serving(backend, self._access, "127.0.0.1", 0, self._http_port) as addresses:
                self.address, self.http_url = addresses
                ready.set_result(None)
                await asyncio.wrap_future(self._stop)
        except Exception as error:
            if ready.done():
                raise
            ready.set_exception(error)
