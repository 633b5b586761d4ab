"""Schedules a step from whatever waits, launches it, and goes on to the next.

The engine thread schedules the next step when the running one is nearly done: early enough to keep
the device busy, and late enough to take in what has arrived meanwhile. If launches still come late,
the next is scheduled as soon as the last has begun, unless that is a chunk of a long prefill.

A job that finds the engine idle would spend much of its time waking threads. So the event loop
schedules that job's first step, and launches it too if replaying a graph or two finishes the job.
"""

import asyncio
import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures

from s1_engine.runner.collector import Collector, JobOutput, ScheduledStep, end
from s1_engine.runner.deadlines import Deadlines
from s1_engine.runner.model_runner import Launched, ModelRunner
from s1_engine.runner.priority import LaunchPriority
from s1_engine.runner.watchdog import Watchdog
from s1_engine.scheduler.scheduler import Scheduler
from s1_engine.scheduler.segments import Job


class StepLoop:
    """The event loop calls the public methods. It may use the scheduler only while `_is_idle`."""

    def __init__(
        self, runner: ModelRunner, engine_thread: futures.Executor, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._runner, self._engine_thread, self._loop = runner, engine_thread, loop
        self._scheduler = Scheduler(runner.kv_cache.manager, runner.budget)
        self._outputs: dict[Job, JobOutput] = {}  # It has the jobs that the scheduler has.
        self._tasks: deque[Callable[[], None]] = deque()
        self._last_work: futures.Future[None] | None = None
        self._is_work_submitted = self._was_idle = False
        self._deadlines = Deadlines(runner.step_overhead_rows)
        self._priority = LaunchPriority(loop)
        self._work_ahead = 0.0  # The device has about this much to do before the next step.
        self.watchdog = Watchdog(loop)
        self._collector = Collector(runner, loop, self.watchdog, self._deadlines)
        loop.call_soon_threadsafe(runner.adopt_thread)

    @contextlib.contextmanager
    def run(self, job: Job) -> Iterator[JobOutput]:
        """Await the output's `done` inside. After an exception, the job gets no further step."""
        output = JobOutput(self._loop.create_future())
        unclaimed = [(job, output)]
        if self._is_idle():
            self._perform(functools.partial(self._step_from_idle, unclaimed))
        else:
            self.post(functools.partial(self._add, unclaimed))
        try:
            yield output
        except BaseException:
            if output.done.cancelled():
                self._deadlines.note_hang_up(job)
            try:
                unclaimed.pop()  # This frees its pixels without waiting for a step.
            except IndexError:
                self.post(functools.partial(self._drop, job))
            raise

    def post(self, task: Callable[[], None]) -> None:
        """Has the engine thread run `task` before its next step."""
        self.make_way()
        self._queue(task)

    def make_way(self) -> None:
        """Stops polling for a lone step, since preparing or launching another needs the GIL."""
        if self._collector.hand_over():
            self._queue(self._wait_until_nearly_done)

    def close(self) -> futures.Future[None]:
        """Frees the model once the work in flight is done."""

        def free() -> None:
            self._collector.close()
            self._runner.close()

        self._collector.hand_over()
        self._last_work = self._engine_thread.submit(free)
        return self._last_work

    def _queue(self, task: Callable[[], None]) -> None:
        self._tasks.append(task)
        if not self._is_work_submitted:
            self._is_work_submitted = True
            self._last_work = self._engine_thread.submit(self._work)

    def _is_idle(self) -> bool:
        is_working = self._last_work and not self._last_work.done()
        return not (is_working or self.watchdog.has_open_tasks or self.watchdog.failure.done())

    def _step_from_idle(self, unclaimed: list[tuple[Job, JobOutput]]) -> None:
        self._add(unclaimed)
        self._was_idle, self._work_ahead = True, 0
        step = self._schedule()
        assert step, "an idle engine refuses no lone job"
        if not (step.batch.jobs[0].is_last and self._runner.only_replays(step.batch)):
            self.post(functools.partial(self._launch_and_wait, step))
        elif launched := self._launch(step):
            self._collector.poll(step, launched)

    def _work(self) -> None:
        """Runs on the engine thread until no work is queued."""
        self._is_work_submitted, self._was_idle, self._work_ahead = False, True, 0
        while not self.watchdog.failure.done() and (task := self._next_task()):
            self._perform(task)

    def _next_task(self) -> Callable[[], None] | None:
        try:
            return self._tasks.popleft()
        except IndexError:
            return self._step if self._outputs else None

    def _perform(self, task: Callable[[], None]) -> None:
        number = self.watchdog.begin_task()
        try:
            task()
        except Exception as error:  # No one step is at fault, so no job can be spared.
            self._fail(list(self._outputs), error)
        self.watchdog.end_task(number)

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
        num_jobs = len(self._outputs)
        if step := self._schedule():
            self._launch_and_wait(step, has_refused=len(self._outputs) < num_jobs)

    def _schedule(self) -> ScheduledStep | None:
        started, queues = time.perf_counter(), self._scheduler.queues()
        max_work, refused = self._deadlines.plan(queues.lines(), self._was_idle, self._work_ahead)
        for job, error in refused.items():
            self._loop.call_soon_threadsafe(end, [self._outputs[job]], error)
            self._drop(job)
        if not self._outputs:
            return None
        batch = self._scheduler.next_batch(queues, max_work)
        assert batch
        return ScheduledStep(batch, [self._outputs[each.job] for each in batch.jobs], started)

    def _launch(self, step: ScheduledStep) -> Launched | None:
        try:
            with self._priority.launching():
                launched = self._runner.run(step.batch)
        except Exception as error:
            self._fail(self._scheduler.abort(step.batch), error)
            return None
        for scheduled in step.batch.jobs:
            if scheduled.is_last:
                del self._outputs[scheduled.job]
        return launched

    def _launch_and_wait(self, step: ScheduledStep, has_refused: bool = False) -> None:
        """Returns when it is time to schedule the next step."""
        if not (launched := self._launch(step)):
            return
        self._collector.submit(step, launched)
        if launched.was_late and not self._was_idle and (self._outputs or has_refused):
            self._priority.turn_on()
        # Scheduling a step ahead of a chunk would make a short job wait for the next chunk too.
        if self._priority.is_on and not step.batch.is_chunk:
            self._was_idle, self._work_ahead = False, step.batch.work
            self._runner.wait_until_begun()
        else:
            self._wait_until_nearly_done()

    def _wait_until_nearly_done(self) -> None:
        self._was_idle, self._work_ahead = False, 0
        self._runner.wait_until_nearly_done()

    def _fail(self, jobs: list[Job], error: Exception) -> None:
        """Drops the jobs now, since a step could come before their callers drop them."""
        self._collector.fail([self._outputs[job] for job in jobs], error)
        for job in jobs:
            self._drop(job)
