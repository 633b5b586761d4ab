"""The same server inside the calling process, on a thread of its own."""

import asyncio
import threading
from concurrent.futures import Future
from typing import Self

from s1_engine.settings import Settings
from s1_server.access import Access
from s1_server.server import serving


class LocalServer:
    """A context manager that serves on a free loopback port, at `address`.

    Entering waits until the model is loaded, and raises `s1_engine.LoadError` if it cannot be.
    If its device is lost or a step is stuck, it refuses every call, and leaves the process running.
    """

    address: str

    def __init__(self, settings: Settings, *, access: Access | None = None) -> None:
        self._settings, self._access = settings, access or Access()

    def __enter__(self) -> Self:
        ready: Future[str] = Future()
        self._stop: Future[None] = Future()
        self._thread = threading.Thread(
            target=asyncio.run, args=(self._serve(ready),), name="s1-server", daemon=True
        )
        self._thread.start()
        try:
            self.address = ready.result()
        except BaseException:
            self._stop.set_result(None)
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set_result(None)
        self._thread.join()

    async def _serve(self, ready: Future[str]) -> None:
        try:
            async with serving(self._settings, self._access, "127.0.0.1", 0) as address:
                ready.set_result(address)
                await asyncio.wrap_future(self._stop)
        except Exception as error:
            if ready.done():
                raise
            ready.set_exception(error)
