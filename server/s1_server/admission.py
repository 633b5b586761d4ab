"""Bounds the requests in flight, from their first byte to their answer. Runs on the event loop.

A bound that is reached makes room at the cost of whoever holds the most, so nobody can shut others
out. Unfinished uploads have places of their own, and count as one holder of bytes, since each may
have a connection to itself.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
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


class Admission:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        # The keys of both are ordered sets, oldest first.
        self._uploads: dict[QueueEntry, None] = {}
        self.queued: dict[QueueEntry, None] = {}
        self.stats = QueueInfo()

    @contextlib.contextmanager
    def admit(self, caller: str, scope: AbortScope) -> Iterator[QueueEntry]:
        """Enter this before reading a request, so that a refused request costs no memory."""
        self._rival_of(caller)
        if len(self._uploads) >= self._limits.max_queued_requests:
            # The newer half is left out, since a healthy client's burst is briefly there too.
            older = list(self._uploads)[: (len(self._uploads) + 1) // 2]
            [(largest, _)] = Counter(upload.caller for upload in older).most_common(1)
            self._turn_away(next(upload for upload in older if upload.caller == largest))
        self._uploads[entry := QueueEntry(caller, scope, time.monotonic())] = None
        self.stats.requests += 1
        try:
            yield entry
        finally:
            self._remove(entry)

    def add_bytes(self, entry: QueueEntry, num_bytes: int) -> None:
        """An empty queue accepts any size, or no retry could ever get a large request in."""
        entry.scope.check()
        limit, size = self._limits.max_queued_bytes, entry.num_bytes + num_bytes
        while (total := self.stats.bytes - entry.num_bytes) and total + size > limit:
            # Each holder has its bytes, and the request that it would lose first.
            held, first_to_go = Counter[str | None](), dict[str | None, QueueEntry]()
            for other in (*self.queued, *reversed(self._uploads)):
                if other.num_bytes and other is not entry:
                    holder = other.caller if other in self.queued else None
                    held[holder] += other.num_bytes
                    first_to_go[holder] = other
            [(largest, most)] = held.most_common(1)
            if most <= held[entry.caller] + size:
                amount = f"{total} bytes, and this request has {size}"
                raise self._refusal(amount, "max_queued_bytes", limit)
            self._turn_away(first_to_go[largest])
        entry.num_bytes = size
        self.stats.bytes += num_bytes

    def enqueue(self, entry: QueueEntry) -> None:
        """Gives a request that has fully arrived its place."""
        entry.scope.check()
        if (rival := self._rival_of(entry.caller)) is not None:
            self._turn_away(next(own for own in reversed(self.queued) if own.caller == rival))
        self.queued[entry] = self._uploads.pop(entry)

    def _rival_of(self, caller: str) -> str | None:
        """Returns who must give `caller` a place, if the queue is full. Raises if nobody must."""
        if (count := len(self.queued)) < (limit := self._limits.max_queued_requests):
            return None
        held = Counter([entry.caller for entry in self.queued])
        [(largest, most)] = held.most_common(1)
        if most <= held[caller] + 1:
            raise self._refusal(f"{count} requests", "max_queued_requests", limit)
        return largest

    def _turn_away(self, entry: QueueEntry) -> None:
        if entry in self.queued:
            why, delay = "is from the caller that holds the most of it", self._retry_seconds()
        else:  # If slow uploads came back at once, none would have time to finish.
            why, delay = "was the slowest to arrive", _MAX_RETRY_SECONDS
        self._remove(entry)
        entry.scope.abort(Overloaded(f"the queue is full, and this request {why}", delay))

    def _remove(self, entry: QueueEntry) -> None:
        for entries in (self._uploads, self.queued):
            if entry in entries:
                del entries[entry]
                self.stats.requests -= 1
                self.stats.bytes -= entry.num_bytes

    def _refusal(self, amount: str, name: str, limit: int) -> Overloaded:
        cause = f"the queue holds {amount}; the limit is {limit} ({name})"
        return Overloaded(cause, self._retry_seconds())

    def _retry_seconds(self) -> float:
        oldest = next(iter(self.queued or self._uploads))
        delay = _RETRY_FRACTION * (time.monotonic() - oldest.admitted_at)
        return min(max(delay, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS)
