"""The bounded queue: every request from its first byte to its answer. Runs on the event loop."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from s1_engine.core.errors import Overloaded
from s1_engine.core.settings import Limits

# Retry delays are a part of the oldest request's wait, in which that part of the queue should go.
_RETRY_PART = 0.25
_LEAST_RETRY_SECONDS, _MOST_RETRY_SECONDS = 0.05, 2.0


class QueueStats(NamedTuple):
    requests: int
    bytes: int
    refusals: int


@dataclass(eq=False, slots=True)
class Place:
    since: float  # By `time.monotonic`.
    nbytes: int = 0  # Until its request has arrived.


class Admission:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._places: dict[Place, None] = {}  # Oldest first.
        self._bytes = self._num_refused = 0

    @contextlib.contextmanager
    def place(self) -> Iterator[Place]:
        """Take one before reading a request, so that a refused one costs no memory."""
        if len(self._places) >= (limit := self._limits.max_queued_requests):
            raise self._refusal(f"{len(self._places)} requests", "max_queued_requests", limit)
        self._places[place := Place(time.monotonic())] = None
        try:
            yield place
        finally:
            del self._places[place]
            self._bytes -= place.nbytes

    def fill(self, place: Place, nbytes: int) -> None:
        """An empty queue takes a request of any size, which no retry would otherwise get in."""
        if self._bytes and self._bytes + nbytes > (limit := self._limits.max_queued_bytes):
            amount = f"{self._bytes} bytes, and this request has {nbytes}"
            raise self._refusal(amount, "max_queued_bytes", limit)
        place.nbytes = nbytes
        self._bytes += nbytes

    def stats(self) -> QueueStats:
        return QueueStats(len(self._places), self._bytes, self._num_refused)

    def _refusal(self, amount: str, name: str, limit: int) -> Overloaded:
        self._num_refused += 1
        part = _RETRY_PART * (time.monotonic() - next(iter(self._places)).since)
        return Overloaded(
            f"the queue holds {amount}; the limit is {limit} ({name})",
            min(max(part, _LEAST_RETRY_SECONDS), _MOST_RETRY_SECONDS),
        )
