"""The engine thread's loop: schedule a step from whatever waits, launch it, and go on to the next.

The next step is scheduled when the running one is nearly done: early enough to keep the device
busy, and late enough to take in what has arrived meanwhile. If launches still come late, the next
is scheduled as soon as the last has begun. The collector thread waits for each step's end, so that
the answers of one step need not wait for the launch of the next.
"""

import asyncio
import functools
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field

import numpy as np

from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import StepFailed
from s1_engine.core.faults import log_fault, summary
from s1_engine.runner.deadlines import Deadlines
from s1_engine.runner.model_runner import Launched, ModelRunner
from s1_engine.runner.priority import LaunchPriority
from s1_engine.runner.watchdog import Watchdog
from s1_engine.scheduler.scheduler import Batch, Scheduler
from s1_engine.scheduler.segments import Job, Segment

logger = logging.getLogger(__name__)


@dataclass
class JobOutput:
    """What a job's steps have given so far. The times are by `time.perf_counter`."""

    done: asyncio.Future[None]
    head_outputs: dict[Segment, np.ndarray] = field(default_factory=dict)  # [reads, outputs]
    executions: list[pb.Execution] = field(default_factory=list)
    computed_tokens: int = 0
    last_step: int = 0
    started: float = 0.0
    finished: float = 0.0


class StepLoop:
    """The event loop calls `run` and `post`. Other methods run on the engine thread by default."""

    def __init__(
        self, runner: ModelRunner, engine_thread: futures.Executor, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._runner, self._engine_thread, self._loop = runner, engine_thread, loop
        self._scheduler = Scheduler(runner.kv_cache.manager, runner.budget)
        self._outputs: dict[Job, JobOutput] = {}  # It has the jobs that the scheduler has.
        self._tasks: deque[Callable[[], None]] = deque()
        self._is_work_submitted = self._was_idle = False
        self._deadlines = Deadlines(runner.step_overhead_rows)
        self._priority = LaunchPriority(loop)
        self._work_ahead = 0.0  # The device has about this much to do before the next step.
        self.watchdog = Watchdog(loop)
        self._collector = futures.ThreadPoolExecutor(1, "s1-collector", runner.adopt_thread)

    async def run(self, job: Job) -> JobOutput:
        """If this is cancelled, no further step is launched for the job."""
        output = JobOutput(self._loop.create_future())
        self.post(functools.partial(self._add, unclaimed := [(job, output)]))
        try:
            await output.done
        except BaseException:
            if output.done.cancelled():
                self._deadlines.note_hang_up(job)
            try:
                unclaimed.pop()  # This frees its pixels without waiting for a step.
            except IndexError:
                self.post(functools.partial(self._drop, job))
            raise
        return output

    def post(self, task: Callable[[], None]) -> None:
        """Has the engine thread run `task` before its next step."""
        self._tasks.append(task)
        if not self._is_work_submitted:
            self._is_work_submitted = True
            self._engine_thread.submit(self._work)

    def close(self) -> None:
        self._collector.shutdown()
        self._runner.close()

    def _work(self) -> None:
        """Runs tasks and steps until no work is queued."""
        self._is_work_submitted, self._was_idle, self._work_ahead = False, True, 0
        while not self.watchdog.failure.done() and (task := self._next_task()):
            number = self.watchdog.begin_task()
            try:
                task()
            except Exception as error:  # No one step is at fault, so no job can be spared.
                self._fail(list(self._outputs), error)
            self.watchdog.end_task(number)

    def _next_task(self) -> Callable[[], None] | None:
        try:
            return self._tasks.popleft()
        except IndexError:
            return self._step if self._outputs else None

    def _add(self, unclaimed: list[tuple[Job, JobOutput]]) -> None:
        try:
            job, output = unclaimed.pop()
        except IndexError:  # Its call has been cancelled.
            return
        self._outputs[job] = output
        self._scheduler.add(job)
        self._deadlines.note_arrival()

    def _drop(self, job: Job) -> None:
        if self._outputs.pop(job, None):
            self._scheduler.drop(job)

    def _step(self) -> None:
        started, queues = time.perf_counter(), self._scheduler.queues()
        max_work, refused = self._deadlines.plan(queues.lines(), self._was_idle, self._work_ahead)
        for job, error in refused.items():
            self._loop.call_soon_threadsafe(_end, [self._outputs[job].done], error)
            self._drop(job)
        if not self._outputs:
            return
        batch = self._scheduler.next_batch(queues, max_work)
        assert batch
        outputs = [self._outputs[scheduled.job] for scheduled in batch.jobs]
        try:
            with self._priority.launching():
                launched = self._runner.run(batch)
        except Exception as error:
            self._fail(self._scheduler.abort(batch), error)
            return
        number = self.watchdog.begin_task()
        collected = self._collector.submit(self._collect, batch, outputs, launched, started)
        collected.add_done_callback(lambda _: self.watchdog.end_task(number))
        for scheduled in batch.jobs:
            if scheduled.is_last:
                del self._outputs[scheduled.job]
        if launched.was_late and not self._was_idle and (self._outputs or refused):
            self._priority.turn_on()
        self._was_idle = False
        if self._priority.is_on:
            self._work_ahead = batch.work
            self._runner.wait_until_begun()
        else:
            self._work_ahead = 0
            self._runner.wait_until_nearly_done()

    def _collect(
        self, batch: Batch, outputs: list[JobOutput], launched: Launched, started: float
    ) -> None:
        """Runs on the collector thread, which alone writes to a job's output."""
        try:
            computed, finished, ended = launched.wait(), time.perf_counter(), []
            for scheduled, output, runs in zip(
                batch.jobs, outputs, launched.executions, strict=True
            ):
                for segment, source in scheduled.sources.items():
                    rows, earlier = computed[source], output.head_outputs.get(segment)
                    output.head_outputs[segment] = rows if earlier is None else np.r_[earlier, rows]
                output.executions += runs
                output.computed_tokens += sum(piece.length for piece in scheduled.pieces)
                output.last_step = launched.number
                output.started, output.finished = output.started or started, finished
                if scheduled.is_last:
                    ended.append(output.done)
        except Exception as error:
            self._report([output.done for output in outputs], error)
        else:
            self._loop.call_soon_threadsafe(_end, ended, None)
            self._deadlines.note_step(batch.work, started, finished)

    def _fail(self, jobs: list[Job], error: Exception) -> None:
        """Drops the jobs now, since a step could come before their callers drop them."""
        self._report([self._outputs[job].done for job in jobs], error)
        for job in jobs:
            self._drop(job)

    def _report(self, lost: list[asyncio.Future[None]], error: Exception) -> None:
        """Runs on either thread. `error` is not passed on, as its frames hold the step's memory."""
        log_fault(logger, "a step failed", error)
        try:
            self._runner.check_device()
        except RuntimeError:
            cause = f"the device is lost: {summary(error)}"
            self._loop.call_soon_threadsafe(self.watchdog.halt, cause)
        else:
            self._loop.call_soon_threadsafe(_end, lost, StepFailed(summary(error)))


def _end(awaited: list[asyncio.Future[None]], error: Exception | None) -> None:
    for done in awaited:
        if done.done():  # It was cancelled, or failed in an earlier step.
            continue
        if error:
            done.set_exception(error)
        else:
            done.set_result(None)
