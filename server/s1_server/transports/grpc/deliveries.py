"""The open calls that carry records, which a stopping server must finish before its GOAWAY.

gRPC closes a connection once its last call is written to the socket. The client's next window
update is then answered with a reset, which discards whatever is still in the send buffer. But gRPC
first waits for the answer to a ping that follows the GOAWAY, so what came before has been read.
"""

import asyncio
import time
from collections.abc import Callable

import grpc

# A stall is counted in polls, not by the clock, so that a pause of this process is only one.
_POLL_SECONDS = 0.02
_STALLED_POLLS = 50


class Deliveries:
    def __init__(self) -> None:
        self.messages_streamed = 0
        self._num_open = 0

    def add(self, context: grpc.aio.ServicerContext) -> None:
        self._num_open += 1
        # Called once the status is written. gRPC's type stubs admit no function here.
        context.add_done_callback(self._remove)  # type: ignore[arg-type]

    async def finish(self, deadline: float, awaits_readers: Callable[[], bool]) -> bool:
        """False if some are open at the monotonic `deadline`, or their readers have stalled."""
        quiet_polls = 0
        while self._num_open and quiet_polls < _STALLED_POLLS and time.monotonic() < deadline:
            streamed = self.messages_streamed
            await asyncio.sleep(_POLL_SECONDS)
            is_quiet = self.messages_streamed == streamed and awaits_readers()
            quiet_polls = quiet_polls + 1 if is_quiet else 0
        return not self._num_open

    def _remove(self, _: object) -> None:
        self._num_open -= 1
