"""The engine's view of telemetry. It keeps the subscribers, and runs on the event loop."""

import contextlib
import random
from collections.abc import Iterator

from s1_engine.core.errors import Unavailable
from s1_engine.core.messages import Request, Selection, Subscription, TelemetryStats
from s1_engine.observing.idle_gate import IdleGate
from s1_engine.observing.subscribers import Subscriber, Totals, fail_all


class Telemetry:
    def __init__(self, max_queued_bytes: int) -> None:
        self.idle_gate = IdleGate()
        self.totals = Totals()
        self._streams: dict[Subscriber, Subscription] = {}
        self._captures: set[Subscriber] = set()
        self._max_queued_bytes = max_queued_bytes
        self._has_ended = False
        self._random = random.Random()

    @contextlib.contextmanager
    def subscription(self, subscription: Subscription) -> Iterator[Subscriber]:
        subscriber = Subscriber(subscription.selection, self._max_queued_bytes, self.totals)
        if self._has_ended:
            subscriber.end()
        self._streams[subscriber] = subscription
        try:
            yield subscriber
        finally:
            del self._streams[subscriber]
            subscriber.end()

    @contextlib.contextmanager
    def capture(self, selection: Selection) -> Iterator[Subscriber]:
        subscriber = Subscriber(selection, max_bytes=None, totals=self.totals)
        self._captures.add(subscriber)
        try:
            yield subscriber
        finally:
            self._captures.remove(subscriber)
            subscriber.end()

    def streams_watching(self, request: Request) -> list[Subscriber]:
        draw = self._random.random()  # With one draw for all, sampling streams share their taps.
        return [
            subscriber
            for subscriber, (_, prefix, rate) in self._streams.items()
            if draw < rate and request.id.startswith(prefix)
        ]

    def end_subscriptions(self) -> None:
        self._has_ended = True
        for subscriber in self._streams:
            subscriber.end()

    def halt(self, cause: str) -> None:
        """Ends every subscriber because the engine has failed for good."""
        for subscriber in (*self._streams, *self._captures):
            subscriber.end(Unavailable(cause))

    def fail(self, error: BaseException) -> None:
        """Runs on the drain thread as it dies. Captures that were not waiting get a new drain."""
        waiting = (capture for capture in self._captures.copy() if capture.awaits_drain)
        fail_all([*self._streams.copy(), *waiting], error)

    def stats(self) -> TelemetryStats:
        totals = self.totals
        return TelemetryStats(
            subscribers=len(self._streams),
            ring_bytes=totals.ring_bytes,
            captured_bytes=totals.captured_bytes,
            queued_bytes=sum(subscriber.queued_bytes for subscriber in self._streams),
            records=totals.records.copy(),
            missed_records=totals.missed.copy(),
        )
