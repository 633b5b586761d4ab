"""Bounds the requests in flight, from their first byte to their answer. Runs on the event loop.

A full queue makes room at the cost of whoever holds the most of it, so nobody can shut others out.
All unfinished uploads count as one holder, since each may have a connection of its own.
"""

import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass

from s1.v1.decision_pb2 import QueueInfo
from s1_engine.core.errors import Overloaded
from s1_engine.core.settings import Limits
from s1_server.availability import AbortScope

# In this fraction of the oldest request's wait, about the same fraction of the queue drains.
_RETRY_FRACTION = 0.25
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.05, 2.0


@dataclass(eq=False, slots=True)
class QueueEntry:
    caller: str
    scope: AbortScope
    admitted_at: float
    num_bytes: int = 0
    holder: str | None = None  # This becomes the caller once the whole request has arrived.


class Admission:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._entries: dict[QueueEntry, None] = {}  # The keys are an ordered set, oldest first.
        self.stats = QueueInfo()

    @property
    def has_whole_requests(self) -> bool:
        return any(entry.holder is not None for entry in self._entries)

    @contextlib.asynccontextmanager
    async def admit(self, caller: str) -> AsyncIterator[QueueEntry]:
        """Enter this before reading a request, so that a refused request costs no memory."""
        entry = QueueEntry(caller, AbortScope(), time.monotonic())
        if (count := len(self._entries)) >= (limit := self._limits.max_queued_requests):
            cause = f"{count} requests; the limit is {limit} (max_queued_requests)"
            held = Counter([other.holder for other in self._entries])
            self._make_room(self._entries, held, held[caller] + 1, cause)
        self._entries[entry] = None
        self.stats.requests += 1
        try:
            async with entry.scope:
                yield entry
        finally:
            self._remove(entry)

    def add_bytes(self, entry: QueueEntry, num_bytes: int) -> None:
        """An empty queue accepts any size, or no retry could ever get a large request in."""
        entry.scope.check()
        limit, size = self._limits.max_queued_bytes, entry.num_bytes + num_bytes
        while (others := self.stats.bytes - entry.num_bytes) and others + size > limit:
            amount = f"{others} bytes, and this request has {size}"
            cause = f"{amount}; the limit is {limit} (max_queued_bytes)"
            holding = [other for other in self._entries if other.num_bytes and other is not entry]
            held = Counter[str | None]()
            for other in holding:
                held[other.holder] += other.num_bytes
            self._make_room(holding, held, held[entry.caller] + size, cause)
        entry.num_bytes = size
        self.stats.bytes += num_bytes

    def _make_room(
        self, others: Collection[QueueEntry], held: Counter[str | None], wanted: int, cause: str
    ) -> None:
        """Turns away the largest holder's newest request or oldest upload.

        If that holds no more than the newcomer's caller has `wanted`, it refuses the newcomer.
        """
        delay = _RETRY_FRACTION * (time.monotonic() - next(iter(others)).admitted_at)
        delay = min(max(delay, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS)
        [(largest, most)] = held.most_common(1)
        if most <= wanted:
            raise Overloaded(f"the queue holds {cause}", delay)
        theirs = [other for other in others if other.holder == largest]
        if largest is None:  # If slow uploads came back at once, none would have time to finish.
            victim, why, delay = theirs[0], "was the slowest to arrive", _MAX_RETRY_SECONDS
        else:
            victim, why = theirs[-1], "is from the caller that holds the most of it"
        self._remove(victim)
        victim.scope.abort(Overloaded(f"the queue is full, and this request {why}", delay))

    def _remove(self, entry: QueueEntry) -> None:
        if entry in self._entries:
            del self._entries[entry]
            self.stats.requests -= 1
            self.stats.bytes -= entry.num_bytes
