"""The engine's view of telemetry. It keeps the subscribers, and runs on the event loop."""

import contextlib
import logging
import random
from collections.abc import AsyncIterator, Iterator

from s1.enums import by_short_name
from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import Unavailable
from s1_engine.core.settings import Settings
from s1_engine.observing.idle_gate import IdleGate
from s1_engine.observing.selections import Selection
from s1_engine.observing.subscribers import Subscriber, fail_all

logger = logging.getLogger(__name__)


class Telemetry:
    def __init__(self, settings: Settings) -> None:
        self.idle_gate = IdleGate()
        self.totals = pb.TelemetryInfo(
            enabled=settings.telemetry,
            record_inputs=settings.record_inputs,
            ring_mib=settings.telemetry_ring_mib,
            queue_mib=settings.telemetry_queue_mib,
            records=dict.fromkeys(by_short_name(pb.RecordKind), 0),
            missed_records={"queue_full": 0, "ring_full": 0, "step_failed": 0, "too_large": 0},
        )
        self._streams: set[Subscriber] = set()
        self._captures: set[Subscriber] = set()
        self._has_ended = False
        self._random = random.Random()

    @contextlib.contextmanager
    def subscription(self, wanted: Selection) -> Iterator[AsyncIterator[pb.StreamRecordsResponse]]:
        subscriber = Subscriber(wanted, self.totals.queue_mib << 20, self.totals)
        if self._has_ended:
            subscriber.end()
        with _listed(subscriber, self._streams):
            try:
                yield subscriber.messages(self.idle_gate)
            finally:
                if self._has_ended and (count := subscriber.num_unread):
                    logger.warning(
                        "a subscriber lost at least %d records, unread at the stop", count
                    )

    def capture(self, wanted: Selection) -> contextlib.AbstractContextManager[Subscriber]:
        return _listed(Subscriber(wanted, None, self.totals), self._captures)

    def streams_watching(self, request_id: str) -> list[Subscriber]:
        draw = self._random.random()  # With one draw for all, sampling streams share their taps.
        return [
            each
            for each in self._streams
            if draw < each.selection.sample_rate and request_id.startswith(each.selection.id_prefix)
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

    def info(self) -> pb.TelemetryInfo:
        self.totals.subscribers = len(self._streams)
        self.totals.queued_bytes = sum(subscriber.queued_bytes for subscriber in self._streams)
        return self.totals


@contextlib.contextmanager
def _listed(subscriber: Subscriber, subscribers: set[Subscriber]) -> Iterator[Subscriber]:
    subscribers.add(subscriber)
    try:
        yield subscriber
    finally:
        subscribers.remove(subscriber)
        subscriber.end()
