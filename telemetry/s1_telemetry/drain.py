"""The drain thread: it serves orders in turn, from the ring to the sinks."""

import os
import queue
import threading
from collections.abc import Callable, Sequence

from s1_telemetry.links import Event
from s1_telemetry.records import DrainError, Sink
from s1_telemetry.ring import Ring

# Deliver through this sequence number, after this event; whether those records must be published
# by then; and whom to tell. Numbers, unlike counts, stay right when a flush has gone ahead.
Order = tuple[int, Event | None, bool, threading.Event | None]


class Drain:
    def __init__(
        self,
        ring: Ring,
        sinks: Sequence[Sink],
        timer_seconds: float | None,
        on_failure: Callable[[DrainError], object] | None,
    ) -> None:
        self.ring = ring
        self.orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._sinks = sinks
        self._timer_seconds = timer_seconds
        self._on_failure = on_failure
        self._failure: tuple[str, BaseException | None] | None = None
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="s1-drain", daemon=True)
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        """In a forked child, where its thread does not exist."""
        return os.getpid() != self._process

    def check(self) -> None:
        """Raises if the caller cannot count on the drain."""
        if self.is_inherited:
            raise RuntimeError("a recorder in use does not survive a fork; make one in the child")
        if threading.current_thread() is self._thread:
            raise RuntimeError("a sink cannot use its own recorder, which would wait for itself")
        if error := self.error():
            raise error

    def error(self) -> DrainError | None:
        """A new one each time, since raising adds the caller's frames to it."""
        if not self._failure:
            return None
        error = DrainError(self._failure[0])
        error.__cause__ = self._failure[1]
        return error

    def flush(self, *, is_owed: bool = False) -> None:
        """Waits until every record that has been launched is delivered, granted or not."""
        through, done = self.ring.num_reserved, threading.Event()
        self.ring.link.synchronize()
        self.orders.put((through, None, is_owed, done))
        done.wait()
        self.check()

    def stop(self) -> None:
        self.orders.put(None)
        self._thread.join()

    def _run(self) -> None:
        self._attempt(self.ring.link.adopt_thread)
        while order := self._next_order():
            *delivery, done = order
            self._attempt(self._deliver, *delivery)
            if done:  # After a failure too, so that nobody is left waiting.
                done.set()

    def _next_order(self) -> Order | None:
        try:
            return self.orders.get(timeout=self._timer_seconds)
        except queue.Empty:
            return self.ring.num_reserved, None, False, None

    def _attempt(self, work: Callable[..., None], *arguments: object) -> None:
        if self._failure:
            return
        try:
            work(*arguments)
            return
        except _Stop as stop:
            self._failure = str(stop), stop.__cause__
        except Exception as error:
            self._failure = f"the ring could not be read: {error!r}", error
        if self._on_failure and (failure := self.error()):
            # On a thread of its own, it can neither block the drain nor end it by raising.
            threading.Thread(target=self._on_failure, args=(failure,), daemon=True).start()

    def _deliver(self, through: int, event: Event | None, is_owed: bool) -> None:
        if event:
            event.synchronize()
        for record in self.ring.take(self.ring.oldest(through)):
            for sink in self._sinks:
                try:
                    sink(record)
                except BaseException as error:
                    raise _Stop(f"a sink raised {error!r} on record {record.sequence}") from error
        if is_owed and (left := self.ring.oldest(through)):
            raise _Stop(
                f"record {left[0].sequence} of step {left[0].contents.step} was still unpublished "
                "after its event: it was reserved or armed, and then not written on that stream"
            )


class _Stop(Exception):
    pass
