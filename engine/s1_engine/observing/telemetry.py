"""Keeps the live watchers, and finds each request's. Runs on the event loop, but for `fail`."""

import contextlib
import random
from collections.abc import Iterator

from s1_engine.core.errors import Unavailable
from s1_engine.core.messages import Selection, Subscription
from s1_engine.observing.subscribers import Subscriber, fail_all
from s1_engine.observing.totals import Totals


class Hub:
    def __init__(self, max_queued_bytes: int) -> None:
        self.subscribers: dict[Subscriber, Subscription] = {}
        self.totals = Totals()
        self._captures: set[Subscriber] = set()
        self._max_queued_bytes = max_queued_bytes
        self._has_ended = False
        self._random = random.Random()

    @contextlib.contextmanager
    def subscription(self, subscription: Subscription) -> Iterator[Subscriber]:
        watcher = Subscriber(subscription.selection, self._max_queued_bytes, self.totals)
        if self._has_ended:
            watcher.end()
        self.subscribers[watcher] = subscription
        try:
            yield watcher
        finally:
            del self.subscribers[watcher]
            watcher.end()

    @contextlib.contextmanager
    def capture(self, selection: Selection) -> Iterator[Subscriber]:
        watcher = Subscriber(selection, max_bytes=None, totals=self.totals)
        self._captures.add(watcher)
        try:
            yield watcher
        finally:
            self._captures.remove(watcher)
            watcher.end()

    def subscribers_of(self, request_id: str) -> list[Subscriber]:
        draw = self._random.random()  # One for all, so that sampling subscribers share their taps.
        return [
            watcher
            for watcher, (_, prefix, rate) in self.subscribers.items()
            if draw < rate and request_id.startswith(prefix)
        ]

    def end_subscriptions(self) -> None:
        self._has_ended = True
        for watcher in self.subscribers:
            watcher.end()

    def halt(self, cause: str) -> None:
        """The engine has failed for good, so what is still due will never come."""
        for watcher in (*self.subscribers, *self._captures):
            watcher.end(Unavailable(cause))

    def fail(self, error: BaseException) -> None:
        """The drain has stopped. A capture that was not waiting for it gets a fresh one."""
        waiting = (capture for capture in self._captures.copy() if capture.awaits_drain)
        fail_all([*self.subscribers.copy(), *waiting], error)
