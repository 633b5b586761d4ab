"""The drain thread copies published records out of the ring and passes them to the sinks."""

import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from s1_telemetry.records import DrainError, Sink
from s1_telemetry.ring import Ring


class DrainRequest(NamedTuple):
    """Asks the drain to deliver the records with sequence numbers up to `through`.

    A sequence number, unlike a count, stays right when a flush has delivered some of them already.
    """

    through: int
    after: torch.cuda.Event | None = None  # The drain waits for this event first.
    must_be_published: bool = False  # If set, a record that is still unpublished fails the drain.
    done: threading.Event | None = None


class Drain:
    def __init__(
        self,
        ring: Ring,
        sinks: Sequence[Sink],
        timer_seconds: float | None,
        on_failure: Callable[[DrainError], object] | None,
    ) -> None:
        self.ring = ring
        self.requests: queue.SimpleQueue[DrainRequest | None] = queue.SimpleQueue()
        self._sinks = sinks
        self._timer_seconds = timer_seconds
        self._on_failure = on_failure
        self._failure: tuple[str, BaseException | None] | None = None
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="s1-drain", daemon=True)
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        """A forked child inherits this object, but not its thread."""
        return os.getpid() != self._process

    def check(self) -> None:
        """Raises if the drain has failed, or if waiting for it here would never end."""
        if self.is_inherited:
            raise RuntimeError("a recorder in use does not survive a fork; make one in the child")
        if threading.current_thread() is self._thread:
            raise RuntimeError("a sink cannot use its own recorder, which would wait for itself")
        if error := self.error():
            raise error

    def error(self) -> DrainError | None:
        """Returns a new exception each time, because raising one adds the caller's frames to it."""
        if not self._failure:
            return None
        error = DrainError(self._failure[0])
        error.__cause__ = self._failure[1]
        return error

    def flush(self, *, must_be_published: bool = False) -> None:
        """Waits for the device, and then for delivery of all published records, granted or not."""
        through, done = self.ring.num_reserved, threading.Event()
        self.ring.link.synchronize()
        self.requests.put(DrainRequest(through, None, must_be_published, done))
        done.wait()
        self.check()

    def stop(self) -> None:
        self.requests.put(None)
        self._thread.join()

    def _run(self) -> None:
        self._attempt(self.ring.link.set_up_thread)
        while request := self._next_request():
            self._attempt(self._deliver, request)
            if request.done:  # This is set after a failure too, so that no producer waits for ever.
                request.done.set()

    def _next_request(self) -> DrainRequest | None:
        try:
            return self.requests.get(timeout=self._timer_seconds)
        except queue.Empty:
            return DrainRequest(self.ring.num_reserved)

    def _attempt(self, work: Callable[..., None], *arguments: object) -> None:
        """Runs `work` unless the drain has failed. Any exception fails the drain permanently."""
        if self._failure:
            return
        try:
            work(*arguments)
        except DrainError as error:
            self._failure = str(error), error.__cause__
        except Exception as error:
            self._failure = f"the ring could not be read: {error!r}", error
        if self._failure and self._on_failure:
            # The callback gets its own thread, where it can neither block the drain nor end it.
            threading.Thread(target=self._on_failure, args=(self.error(),), daemon=True).start()

    def _deliver(self, request: DrainRequest) -> None:
        if request.after:
            request.after.synchronize()
        for record in self.ring.consume(self.ring.pending(request.through)):
            for sink in self._sinks:
                try:
                    sink(record)
                except BaseException as error:
                    message = f"a sink raised {error!r} on record {record.sequence}"
                    raise DrainError(message) from error
        if request.must_be_published and (left := self.ring.pending(request.through)):
            raise DrainError(
                f"record {left[0].sequence} of step {left[0].header.step} was still unpublished "
                "after its event: it was reserved or armed, and then not written on that stream"
            )
