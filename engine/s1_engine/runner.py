"""The engine thread's loop: plan a step from whatever waits, launch it, and go on to the next.

The next step is planned when the running one is nearly done: early enough to keep the device busy,
and late enough to take in what has arrived meanwhile. A second thread waits for each step's end.
"""

import asyncio
import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import dataclass, field

from s1_engine.executor import Executor, Launched
from s1_engine.messages import Execution
from s1_engine.steps.scheduler import Batch, Scheduler
from s1_engine.steps.segments import Job, Segment
from s1_engine.watching.audience import Audience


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
    audience: Audience | None
    done: asyncio.Future[None]
    outcome: Outcome = field(default_factory=Outcome)


class Runner:
    def __init__(
        self, executor: Executor, engine_thread: futures.Executor, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._executor, self._engine_thread, self._loop = executor, engine_thread, loop
        self._scheduler = Scheduler(executor.pool, executor.step_rows)
        self._tickets: dict[Job, _Ticket] = {}  # Of the jobs that the scheduler has.
        self._orders: deque[Callable[[], None]] = deque()
        self._will_look = False  # A call of `_work` has been submitted, and has yet to begin.
        self._collector = futures.ThreadPoolExecutor(1, "s1-collector", executor.adopt_thread)

    async def run(self, job: Job, audience: Audience | None) -> Outcome:
        """On the event loop. If it is cancelled, no further step is launched for the job."""
        ticket = _Ticket(audience, self._loop.create_future())
        self._order(functools.partial(self._add, job, ticket))
        try:
            await ticket.done
        except BaseException:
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
        while self._orders or self._tickets:
            try:
                task = self._orders.popleft() if self._orders else self._step
                task()
            except Exception as error:  # No one step's fault, so no job can be spared.
                self._fail(list(self._tickets), error)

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
        self._collector.submit(self._collect, batch, tickets, launched, started)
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
            self._loop.call_soon_threadsafe(_end, tickets, error)
        else:
            ended = itertools.compress(tickets, [share.is_last for share in batch.shares])
            self._loop.call_soon_threadsafe(_end, ended, None)

    def _fail(self, jobs: Iterable[Job], error: Exception) -> None:
        """Their handlers will order them dropped as well, but a step could come before that."""
        for job in jobs:
            self._loop.call_soon_threadsafe(_end, [self._tickets[job]], error)
            self._drop(job)


def _end(tickets: Iterable[_Ticket], error: Exception | None) -> None:
    for ticket in tickets:
        if ticket.done.done():  # Cancelled, or failed in an earlier step.
            continue
        if error:
            ticket.done.set_exception(error)
        else:
            ticket.done.set_result(None)
