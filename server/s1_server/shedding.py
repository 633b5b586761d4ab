"""Refuses calls unread in a flood. Runs on the event loop.

The engine spends no step on a call that would be late, but by then the call has been read,
tokenized and decoded. In a flood, that takes the interpreter from the calls that could be answered.
"""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterator, Sized

from s1_client.throttle import Throttle
from s1_engine.core.errors import TooSlow, WouldBeLate

_MIN_QUEUED = 8  # However many hang up, the calls that find a shorter queue get in.
_REFUSALS_PER_MISS = 16
_MAX_CALLERS = 4096
_RETRY_SECONDS = 0.25


class Shedder:
    def __init__(self, queued: Sized) -> None:
        self._queued, self._throttle = queued, Throttle(_MIN_QUEUED)
        # Fair queueing answers a light caller however long the queue is. So a caller is refused
        # only after calls of its own have missed in this flood. This has how many times more.
        self._refusable = Counter[str]()

    @contextlib.contextmanager
    def attempt(self, caller: str, timeout: float | None) -> Iterator[None]:
        """Surrounds a call. `timeout` is infinite if it has none, and None if that is unknown."""
        if timeout == math.inf:
            yield
            return
        if self._refusable[caller] and self._throttle.refuses(timeout, len(self._queued)):
            self._refusable[caller] -= 1
            # The delay outlasts the deadline, since another try would only have less time.
            delay = (timeout or 0) + _RETRY_SECONDS
            raise WouldBeLate("calls like this one come faster than they can be answered", delay)
        started, began_calm = time.monotonic(), self._throttle.is_calm
        try:
            yield
        except (WouldBeLate, TooSlow):  # A call that finds the queue full can try again in time.
            self._note_miss(caller, timeout, began_calm)
            raise
        except asyncio.CancelledError:  # One that is cancelled with time to spare was not late.
            if time.monotonic() - started >= (timeout or 0) / 2:
                self._note_miss(caller, timeout, began_calm)
            raise
        self._throttle.note_answer(timeout)

    def _note_miss(self, caller: str, timeout: float | None, began_calm: bool) -> None:
        self._throttle.note_miss(timeout, len(self._queued), began_calm)
        if not self._throttle.is_flood or len(self._refusable) > _MAX_CALLERS:
            self._refusable.clear()
        self._refusable[caller] += _REFUSALS_PER_MISS
