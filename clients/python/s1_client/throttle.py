"""Bounds the calls in flight during a flood, by how many can be answered in time.

Even a refusal costs a server nearly half of what a small answer does, so the earlier a call is
turned away the better. The asyncio client keeps a throttle, and the server one for all clients.
"""

import math
import time

_FLOOD = 10  # It is a flood while more calls than this go unanswered in about a second.
CALM_SECONDS = 2  # It is calm when no call has missed for this long.
# A miss shrinks a window by the first, and an answer grows it by the second. So the window is
# steady when about one call in twelve misses.
_SHRINKS, _GROWS = 0.5, 0.04
# A call that missed keeps its place for about this long. Behind a backlog in the network, calls end
# as soon as they are seen, so few are open however many come.
_LINGER_SECONDS = 0.05


class _RecentCount:
    """A count that decays exponentially."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._count, self._counted_at = seconds, 0.0, 0.0

    def add(self, amount: int) -> float:
        now = time.monotonic()
        self._count = amount + self._count * math.exp((self._counted_at - now) / self._seconds)
        self._counted_at = now
        return self._count


class Throttle:
    """Keeps a congestion window for each group of calls whose timeouts are alike.

    A timeout is None if it is unknown. `num_open` counts the calls in flight, of every group.
    """

    def __init__(self, min_window: int) -> None:
        self._min_window = min_window
        self._windows: dict[int | None, float] = {}
        self._unanswered, self._lingering = _RecentCount(1), _RecentCount(_LINGER_SECONDS)
        self._calm_at = -math.inf

    @property
    def is_calm(self) -> bool:
        return time.monotonic() >= self._calm_at

    @property
    def is_flood(self) -> bool:
        return bool(self._windows)

    def refuses(self, timeout: float | None, num_open: int) -> bool:
        window = self._windows.get(_group(timeout), math.inf)
        return num_open + self._lingering.add(0) >= window and self._count_unanswered()

    def note_answer(self, timeout: float | None) -> None:
        if (group := _group(timeout)) in self._windows:
            self._windows[group] += _GROWS

    def note_miss(self, timeout: float | None, num_open: int, began_calm: bool) -> None:
        """Takes a call that was let in, and then was late or refused.

        One stall makes every open call miss. Only those that began after a miss show a flood.
        """
        self._calm_at = time.monotonic() + CALM_SECONDS
        if began_calm and not self.is_flood:
            return
        taken = num_open + self._lingering.add(1)
        if self._count_unanswered():
            window = min(self._windows.get(group := _group(timeout), taken), 2 * taken)
            self._windows[group] = max(window - _SHRINKS, self._min_window)

    def _count_unanswered(self) -> bool:
        """Returns whether there is a flood. The windows end with it."""
        if not (is_flood := self._unanswered.add(1) > _FLOOD):
            self._windows.clear()
        return is_flood


def _group(timeout: float | None) -> int | None:
    """Timeouts are alike if they lie between the same two powers of two."""
    return None if timeout is None else math.frexp(max(timeout, 1e-9))[1]
