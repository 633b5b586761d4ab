"""The engine thread's loop: plan a step from whatever waits, launch it, and go on to the next.

The next step is planned when the running one is nearly done: early enough to keep the device busy,
and late enough to take in what has arrived meanwhile. A second thread waits for each step's end.
"""

import asyncio
import functools
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field

from s1_engine.core.errors import StepFailed
from s1_engine.core.faults import log_fault, summary
from s1_engine.core.messages import Execution
from s1_engine.observing.request_subscribers import RequestSubscribers
from s1_engine.runner.model_runner import Launched, ModelRunner
from s1_engine.runner.watchdog import Watchdog
from s1_engine.scheduler.scheduler import Batch, Scheduler
from s1_engine.scheduler.segments import Job, Segment

logger = logging.getLogger(__name__)


@dataclass
class Outcome:
    letter_logits: dict[Segment, list[float]] = field(default_factory=dict)
    executions: list[Execution] = field(default_factory=list)
    computed_tokens: int = 0
    last_step: int = 0
    started: float = 0.0  # Like the next, by `time.perf_counter`.
    finished: float = 0.0


@dataclass
class _Ticket:
    audience: RequestSubscribers | None
    done: asyncio.Future[None]
    outcome: Outcome = field(default_factory=Outcome)


class StepLoop:
    def __init__(
        self,
        executor: ModelRunner,
        engine_thread: futures.Executor,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._executor, self._engine_thread, self._loop = executor, engine_thread, loop
        self._scheduler = Scheduler(executor.pool, executor.step_rows)
        self._tickets: dict[Job, _Ticket] = {}  # Of the jobs that the scheduler has.
        self._orders: deque[Callable[[], None]] = deque()
        self._will_look = False  # A call of `_work` has been submitted, and has yet to begin.
        self.watchdog = Watchdog(loop)
        self._collector = futures.ThreadPoolExecutor(1, "s1-collector", executor.adopt_thread)

    async def run(self, job: Job, audience: RequestSubscribers | None) -> Outcome:
        """On the event loop. If it is cancelled, no further step is launched for the job."""
        ticket = _Ticket(audience, self._loop.create_future())
        self._order(addition := functools.partial(self._add, job, ticket))
        try:
            await ticket.done
        except BaseException:
            try:
                self._orders.remove(addition)  # Or a long step would keep every such job's pixels.
            except ValueError:
                self._order(functools.partial(self._drop, job))
            raise
        return ticket.outcome

    def close(self) -> None:
        self._collector.shutdown()

    def _order(self, order: Callable[[], None]) -> None:
        self._orders.append(order)
        if not self._will_look:
            self._will_look = True
            self._engine_thread.submit(self._work)

    def _work(self) -> None:
        """Like the rest but `_collect`, on the engine thread. Returns when nothing waits."""
        self._will_look = False
        while not self.watchdog.failure.done() and (task := self._next_task()):
            number = self.watchdog.begin_task()
            try:
                task()
            except Exception as error:  # No one step's fault, so no job can be spared.
                self._fail(list(self._tickets), error)
            self.watchdog.end_task(number)

    def _next_task(self) -> Callable[[], None] | None:
        try:
            return self._orders.popleft()
        except IndexError:
            return self._step if self._tickets else None

    def _add(self, job: Job, ticket: _Ticket) -> None:
        self._tickets[job] = ticket
        self._scheduler.add(job)

    def _drop(self, job: Job) -> None:
        if self._tickets.pop(job, None):
            self._scheduler.drop(job)

    def _step(self) -> None:
        started, batch = time.perf_counter(), self._scheduler.next_batch()
        assert batch
        tickets = [self._tickets[share.job] for share in batch.shares]
        try:
            launched = self._executor.run(batch, [ticket.audience for ticket in tickets])
        except Exception as error:
            self._fail(self._scheduler.abort(batch), error)
            return
        number = self.watchdog.begin_task()
        collected = self._collector.submit(self._collect, batch, tickets, launched, started)
        collected.add_done_callback(lambda _: self.watchdog.end_task(number))
        for share in batch.shares:
            if share.is_last:
                del self._tickets[share.job]
        self._executor.wait_until_nearly_done()

    def _collect(
        self, batch: Batch, tickets: list[_Ticket], launched: Launched, started: float
    ) -> None:
        """On the collector's thread, which alone writes to outcomes."""
        try:
            logits, finished = launched.wait(), time.perf_counter()
            for share, ticket, runs in zip(batch.shares, tickets, launched.by_share, strict=True):
                outcome = ticket.outcome
                outcome.letter_logits |= {own: logits[twin] for own, twin in share.answers.items()}
                outcome.executions += runs
                outcome.computed_tokens += sum(piece.length for piece in share.pieces)
                outcome.last_step = launched.number
                outcome.started, outcome.finished = outcome.started or started, finished
        except Exception as error:
            self._report([ticket.done for ticket in tickets], error)
        else:
            ended = [
                t.done for t, share in zip(tickets, batch.shares, strict=True) if share.is_last
            ]
            self._loop.call_soon_threadsafe(_end, ended, None)

    def _fail(self, jobs: list[Job], error: Exception) -> None:
        """Their handlers will order them dropped as well, but a step could come before that."""
        self._report([self._tickets[job].done for job in jobs], error)
        for job in jobs:
            self._drop(job)

    def _report(self, lost: list[asyncio.Future[None]], error: Exception) -> None:
        """On either thread. `error` goes no further, since its frames hold the step's memory."""
        log_fault(logger, "a step failed", error)
        try:
            self._executor.check_device()
        except RuntimeError:
            cause = f"the device is lost: {summary(error)}"
            self._loop.call_soon_threadsafe(self.watchdog.halt, cause)
        else:
            self._loop.call_soon_threadsafe(_end, lost, StepFailed(summary(error)))


def _end(awaited: list[asyncio.Future[None]], error: Exception | None) -> None:
    for done in awaited:
        if done.done():  # Cancelled, or failed in an earlier step.
            continue
        if error:
            done.set_exception(error)
        else:
            done.set_result(None)
