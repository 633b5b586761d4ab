"""One subscriber's bounded queue. Any thread may add to it; the event loop reads it."""

import asyncio
import logging
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator

from s1.enums import short_name
from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import TelemetryFailed
from s1_engine.core.faults import log_fault, summary
from s1_engine.observing.batches import MAX_RECORD_BYTES, AddRecord, GapBatch, RecordBatch
from s1_engine.observing.idle_gate import IdleGate
from s1_engine.observing.selections import Selection

logger = logging.getLogger(__name__)

# A message is closed once it reaches either bound. Encoding it then holds the GIL, and so delays
# any request that arrives meanwhile, for about a millisecond at most.
_MESSAGE_RECORDS = 192
_MESSAGE_BYTES = 512 << 10
_RECORDS_AT_ONCE = 8  # Encoding pauses within this many records of a step's end.
_BACKLOG_BATCHES = 32  # A subscriber with this many waiting is several requests behind.
_totals_lock = threading.Lock()


class Subscriber:
    """Queues a stream's records or, without `max_bytes`, a capture's, which may miss nothing."""

    def __init__(
        self, selection: Selection, max_bytes: int | None, totals: pb.TelemetryInfo
    ) -> None:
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

    @property
    def num_unread(self) -> int:
        with self._lock:
            return sum(batch.count for batch in self._queue)

    def admits(self, batch: RecordBatch) -> bool:
        """Returns whether to add a batch, and notes it as missed if there is no room."""
        if self._max_bytes is None:
            return self._is_open
        if batch.unsplit_bytes > MAX_RECORD_BYTES:
            self.miss(batch, pb.GAP_REASON_TOO_LARGE)
        elif self.queued_bytes + batch.nbytes > self._max_bytes:
            self.miss(batch, pb.GAP_REASON_QUEUE_FULL)
        else:
            return self._is_open
        return False

    def add(self, batch: RecordBatch) -> None:
        with self._lock:
            if self._is_open:
                self._queue.append(batch)
                self.queued_bytes += batch.nbytes
            is_next = len(self._queue) == 1
        if is_next and batch.is_ready:
            self.wake()

    def miss(self, batch: RecordBatch, reason: pb.GapReason) -> None:
        with self._lock:
            if not self._is_open:
                return
            if self._queue and isinstance(last := self._queue[-1], GapBatch):
                last.extend(batch, reason)
            else:
                self._queue.append(GapBatch(batch, reason))
        self._count_missed(batch, reason)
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

    async def _wait(self) -> bool:
        """Returns true once `_take` has something to give, and false once it never will."""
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

    async def collect(self, add: AddRecord) -> None:
        """Ends a capture, and writes all the records that it has been promised."""
        self.end()
        while await self._wait():
            for _ in self._take(add, sys.maxsize):
                pass

    async def messages(self, idle_gate: IdleGate) -> AsyncIterator[pb.StreamRecordsResponse]:
        """Encodes a stream's records one message at a time, while no request needs the GIL."""
        message, size = pb.StreamRecordsResponse(), 0

        def add() -> pb.Record:
            return message.records.add()

        while await self._wait():
            await idle_gate.wait()
            for record in self._take(add, _MESSAGE_BYTES):
                size += record.ByteSize()
                count = len(message.records)
                # A tensor's later part ends its message, so streams can be merged between messages.
                if size >= _MESSAGE_BYTES or count == _MESSAGE_RECORDS or record.tensor.offset:
                    yield message
                    message, size = pb.StreamRecordsResponse(), 0
                    await idle_gate.wait()
                elif count % _RECORDS_AT_ONCE == 0 and self._should_pause(idle_gate):
                    await idle_gate.wait()
            if size:
                yield message
                message, size = pb.StreamRecordsResponse(), 0

    def _should_pause(self, idle_gate: IdleGate) -> bool:
        """A fast model's steps leave little time, so one that is behind finishes its message."""
        return len(self._queue) < _BACKLOG_BATCHES and not idle_gate.is_open()

    def _take(self, add: AddRecord, max_data_bytes: int) -> Iterator[pb.Record]:
        """Writes the records that are ready, one by one. Read it to its end."""
        while True:
            with self._lock:
                if not self._queue or not self._queue[0].is_ready:
                    return
                batch = readable = self._queue.popleft()
            if batch.is_void:
                readable = GapBatch(batch, pb.GAP_REASON_STEP_FAILED)
                self._count_missed(batch, pb.GAP_REASON_STEP_FAILED)
            kind = short_name(pb.RecordKind, readable.record.kind)
            self._totals.records[kind] += 1 if kind == "gap" else batch.count
            yield from readable.write(self._next_sequence, add, max_data_bytes)
            self._next_sequence += batch.count  # A gap uses up the numbers of what it stands for.
            with self._lock:
                self.queued_bytes -= batch.nbytes

    def _count_missed(self, batch: RecordBatch, reason: pb.GapReason) -> None:
        with _totals_lock:
            self._totals.missed_records[short_name(pb.GapReason, reason)] += batch.count


def fail_all(subscribers: Iterable[Subscriber], error: BaseException) -> None:
    log_fault(logger, "telemetry failed, and its streams are ended", error)
    for subscriber in subscribers:
        subscriber.end(TelemetryFailed(f"telemetry failed: {summary(error)}"))
