"""Bounds the requests in flight, from their first byte to their answer. Runs on the event loop."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from s1.v1.decision_pb2 import QueueInfo
from s1_engine.core.errors import Overloaded
from s1_engine.core.settings import Limits

# In this fraction of the oldest request's wait, about the same fraction of the queue drains.
_RETRY_FRACTION = 0.25
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.05, 2.0


@dataclass(eq=False, slots=True)
class QueueEntry:
    admitted_at: float
    num_bytes: int = 0  # This stays 0 until the whole request has arrived.


class Admission:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._entries: dict[QueueEntry, None] = {}  # The keys are an ordered set, oldest first.
        self.stats = QueueInfo()

    @contextlib.contextmanager
    def admit(self) -> Iterator[QueueEntry]:
        """Enter this before reading a request, so that a refused request costs no memory."""
        if len(self._entries) >= (limit := self._limits.max_queued_requests):
            raise self._refusal(f"{len(self._entries)} requests", "max_queued_requests", limit)
        self._entries[entry := QueueEntry(time.monotonic())] = None
        self.stats.requests += 1
        try:
            yield entry
        finally:
            del self._entries[entry]
            self.stats.requests -= 1
            self.stats.bytes -= entry.num_bytes

    def add_bytes(self, entry: QueueEntry, num_bytes: int) -> None:
        """An empty queue accepts any size, or no retry could ever get a large request in."""
        limit = self._limits.max_queued_bytes
        if self.stats.bytes and self.stats.bytes + num_bytes > limit:
            amount = f"{self.stats.bytes} bytes, and this request has {num_bytes}"
            raise self._refusal(amount, "max_queued_bytes", limit)
        entry.num_bytes = num_bytes
        self.stats.bytes += num_bytes

    def _refusal(self, amount: str, name: str, limit: int) -> Overloaded:
        self.stats.refusals += 1
        delay = _RETRY_FRACTION * (time.monotonic() - next(iter(self._entries)).admitted_at)
        return Overloaded(
            f"the queue holds {amount}; the limit is {limit} ({name})",
            min(max(delay, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS),
        )
