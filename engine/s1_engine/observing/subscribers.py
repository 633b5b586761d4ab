"""One subscriber's bounded queue. Any thread may add to it; the event loop reads it."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Iterable, Iterator

from s1_engine.core.errors import TelemetryFailed
from s1_engine.core.faults import log_fault, summary
from s1_engine.core.messages import RecordKind, Selection
from s1_engine.observing.batches import GapBatch, RecordBatch
from s1_engine.observing.records import GapReason, Records

logger = logging.getLogger(__name__)


class Totals:
    """Counts for all subscribers together, since start-up."""

    def __init__(self) -> None:
        self.ring_bytes = self.captured_bytes = 0  # Only the engine thread writes these.
        self.records = dict.fromkeys(map(str, RecordKind), 0)  # Only the event loop writes this.
        self.missed = dict.fromkeys(map(str, GapReason), 0)
        self._lock = threading.Lock()

    def add_missed(self, reason: GapReason, count: int) -> None:
        with self._lock:
            self.missed[reason] += count


class Subscriber:
    """Is a stream, or without `max_bytes` a request's own capture, which may miss nothing."""

    def __init__(self, selection: Selection, max_bytes: int | None, totals: Totals) -> None:
        self.selection = selection
        self.queued_bytes = 0
        self._max_bytes, self._totals = max_bytes, totals
        self._queue: deque[RecordBatch] = deque()
        self._next_sequence = 1
        self._is_open = True
        self._failure: Exception | None = None
        self._lock = threading.Lock()
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._is_awaited = False

    @property
    def is_lossless(self) -> bool:
        return self._max_bytes is None

    @property
    def awaits_drain(self) -> bool:
        with self._lock:
            return not all(batch.is_ready for batch in self._queue)

    def admits(self, batch: RecordBatch) -> bool:
        """Returns whether to add a batch, and notes it as missed if there is no room."""
        if self._max_bytes is not None and self.queued_bytes + batch.nbytes > self._max_bytes:
            self.miss(batch, GapReason.QUEUE_FULL)
            return False
        return self._is_open

    def add(self, batch: RecordBatch) -> None:
        with self._lock:
            if self._is_open:
                self._queue.append(batch)
                self.queued_bytes += batch.nbytes
        if batch.is_ready:
            self.wake()

    def miss(self, batch: RecordBatch, reason: GapReason) -> None:
        with self._lock:
            if not self._is_open:
                return
            if self._queue and isinstance(last := self._queue[-1], GapBatch):
                last.extend(batch, reason)
            else:
                self._queue.append(GapBatch(batch, reason))
        self._totals.add_missed(reason, batch.count)
        self.wake()

    def end(self, failure: Exception | None = None) -> None:
        """Takes no more. What is queued can still be read; with a `failure`, only what is ready."""
        with self._lock:
            self._is_open = False
            self._failure = self._failure or failure
        self.wake()

    def wake(self) -> None:
        with self._lock:
            was_awaited, self._is_awaited = self._is_awaited, False
        if was_awaited:
            self._loop.call_soon_threadsafe(self._changed.set)

    async def wait(self) -> bool:
        """Returns true once `take` has something to give, and false once it never will."""
        while True:
            with self._lock:
                if self._queue and self._queue[0].is_ready:
                    return True
                if self._failure:
                    raise self._failure
                if not self._queue and not self._is_open:
                    return False
                self._is_awaited = True
                self._changed.clear()
            await self._changed.wait()

    async def collect(self) -> list[Records]:
        """Ends the subscriber, and gives all that it has been promised."""
        self.end()
        records: list[Records] = []
        while await self.wait():
            records += self.take()
        return records

    def take(self) -> Iterator[Records]:
        """Makes the records that are ready, one by one. Read it to its end."""
        while True:
            with self._lock:
                if not self._queue or not self._queue[0].is_ready:
                    return
                batch = self._queue.popleft()
            readable = batch
            if batch.is_void:
                readable = GapBatch(batch, GapReason.STEP_FAILED)
                self._totals.add_missed(GapReason.STEP_FAILED, batch.count)
            is_gap = isinstance(readable, GapBatch)
            self._totals.records[readable.kind] += 1 if is_gap else batch.count
            yield from readable.records(self._next_sequence)
            self._next_sequence += batch.count  # A gap uses up the numbers of what it stands for.
            with self._lock:
                self.queued_bytes -= batch.nbytes


def fail_all(subscribers: Iterable[Subscriber], error: BaseException) -> None:
    log_fault(logger, "telemetry failed, and its streams are ended", error)
    for subscriber in subscribers:
        subscriber.end(TelemetryFailed(f"telemetry failed: {summary(error)}"))
