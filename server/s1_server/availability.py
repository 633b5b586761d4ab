"""Whether the server takes calls, and why not. Runs on the event loop."""

import asyncio

from s1_engine.core.errors import Unavailable
from s1_server.interruption import Interruption

_STOPPING = "the server is stopping"


class Availability:
    """Loading, then serving but for outages, then stopped or failed for good."""

    def __init__(self) -> None:
        self.calls = Interruption()  # Those in hand.
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.is_over = False
        self.changed = asyncio.Event()  # Set at the next change, and then replaced.
        self._cause: str | None = "the model is still loading"
        self._retry_seconds: float | None = None

    @property
    def is_serving(self) -> bool:
        return self._cause is None

    def check(self) -> None:
        if self._cause:
            raise Unavailable(self._cause, self._retry_seconds)

    def serve(self) -> None:
        self._change(None)

    def pause(self, cause: str, retry_seconds: float) -> None:
        self._change(cause, retry_seconds)

    def stop(self, cause: str = _STOPPING) -> None:
        """Calls in hand go on."""
        self._change(cause)
        self.is_over = True

    def end_calls(self) -> None:
        self.calls.interrupt(_STOPPING)

    def fail(self, cause: str) -> None:
        self.stop(cause)
        self.calls.interrupt(cause)
        self.failure.set_result(cause)

    def _change(self, cause: str | None, retry_seconds: float | None = None) -> None:
        if not self.is_over:
            self._cause, self._retry_seconds = cause, retry_seconds
            self.changed.set()
            self.changed = asyncio.Event()
