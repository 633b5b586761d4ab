"""Refuses calls unread while many like them go unanswered in the end. Runs on the event loop.

The engine spends no step on a call that would be late, but by then the call has been read and
tokenized. At hundreds a second, that takes the interpreter from the thread that launches steps.
"""

import asyncio
import contextlib
import math
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from s1_engine.core.errors import Overloaded, TooSlow

_MEMORY_SECONDS, _TICK_SECONDS = 0.5, 0.1  # Counts decay with this time constant, in these steps.
_MIN_RATE = 200  # Reading fewer calls a second than this costs little.
_MIN_QUEUED = 16
_AT_RISK_SECONDS = 1
_OFFERED = 1.3  # The engine gets this many times the calls that it has lately answered.
_REFUSALS_PER_MISS = 4  # This ends the shedding soon after the overload.
_MAX_CHANCE = 0.8
_RETRY_SECONDS = 0.25


@dataclass(slots=True)
class _Outcomes:
    answered: float = 0
    missed: float = 0
    shed: float = 0

    @property
    def total(self) -> float:
        return self.answered + self.missed + self.shed

    @property
    def chance_to_shed(self) -> float:
        excess = min(self.total - _OFFERED * self.answered, _REFUSALS_PER_MISS * (self.missed - 1))
        return min(excess / (self.total + 1), _MAX_CHANCE)


class Shedder:
    def __init__(self) -> None:
        self._groups = defaultdict[int | None, _Outcomes](_Outcomes)
        self._missed_at: dict[str, float] = {}  # It has the callers who have lately missed.
        self._rate = self._decayed_at = 0.0
        self._random = random.Random()

    @contextlib.contextmanager
    def attempt(self, caller: str, timeout: float | None, num_queued: int) -> Iterator[None]:
        """Surrounds a call. `timeout` is infinite if it has none, and None if that is unknown.

        Calls are alike if their timeouts are within a factor of two. A caller whose own calls are
        all answered is never shed.
        """
        if timeout == math.inf:
            yield
            return
        self._decay(started := time.monotonic())
        self._rate += 1 / _MEMORY_SECONDS
        key = None if timeout is None else math.frexp(timeout)[1]
        is_at_risk = self._rate > _MIN_RATE and caller in self._missed_at
        if timeout is None:  # Only a queue shows that those who hung up had reason to.
            is_at_risk &= num_queued >= _MIN_QUEUED
        if is_at_risk and self._random.random() < self._groups[key].chance_to_shed:
            self._groups[key].shed += 1
            # The delay outlasts the deadline, since another try would only have less time.
            delay = max(_RETRY_SECONDS, timeout or 0)
            raise Overloaded("calls like this one come faster than they can be answered", delay)
        try:
            yield
        except (Overloaded, TooSlow):
            self._note_miss(caller, key)
            raise
        except asyncio.CancelledError:  # One that is cancelled with time to spare was not late.
            if time.monotonic() - started >= (timeout or 0) / 2:
                self._note_miss(caller, key)
            raise
        self._groups[key].answered += 1

    def _note_miss(self, caller: str, key: int | None) -> None:
        self._groups[key].missed += 1
        self._missed_at[caller] = time.monotonic()

    def _decay(self, now: float) -> None:
        if now - self._decayed_at < _TICK_SECONDS:
            return
        kept, self._decayed_at = math.exp((self._decayed_at - now) / _MEMORY_SECONDS), now
        self._rate *= kept
        self._missed_at = {
            c: at for c, at in self._missed_at.items() if now - at < _AT_RISK_SECONDS
        }
        for key, old in self._groups.items():
            self._groups[key] = _Outcomes(kept * old.answered, kept * old.missed, kept * old.shed)
