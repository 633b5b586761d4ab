"""Goodput under overload, with the real shedder, scheduler and deadlines, on a simulated GPU."""

import asyncio
import contextlib
import itertools
import math
import random
import time
from collections import Counter, deque
from types import SimpleNamespace

import pytest

from s1_client import throttle
from s1_engine.core.errors import Overloaded
from s1_engine.runner import deadlines
from s1_engine.scheduler.cache_manager import CacheManager
from s1_engine.scheduler.scheduler import Scheduler, StepBudget
from s1_engine.scheduler.segments import Job, Segment
from s1_server import shedding

OVERHEAD, BATCH_ROWS, CALLS = 192, 3072, 3000
ROW_SECONDS = 13e-6


class Simulation:
    """A step's time is up to a fifth off what the engine expects."""

    def __init__(self, monkeypatch, rows, callers, has_deadlines):
        self.now, self.ends, self._draw = 0.0, Counter(), random.Random(0)
        clock = SimpleNamespace(perf_counter=lambda: self.now, monotonic=lambda: self.now)
        monkeypatch.setattr(deadlines, "time", clock)
        monkeypatch.setattr(shedding, "time", clock)
        monkeypatch.setattr(throttle, "time", clock)
        self._rows, self._callers, self._has_deadlines = rows, callers, has_deadlines
        cache = CacheManager(range(1000), range(1, 100))
        self._scheduler = Scheduler(cache, StepBudget(BATCH_ROWS, 4096, 8192, 128))
        self._deadlines, self._waiting = deadlines.Deadlines(OVERHEAD), {}
        self._shedder = shedding.Shedder(self._waiting)
        batch = max(1, min(32, BATCH_ROWS // rows))
        self.request_time = ROW_SECONDS * (rows + OVERHEAD * math.ceil(rows / 4096) / batch)
        self.patience = 40 * self.request_time

    def goodput(self, load, calls=CALLS):
        span = calls * self.request_time / load
        arrivals = deque(sorted(self.now + self._draw.uniform(0, span) for _ in range(calls)))
        while arrivals or self._waiting:
            was_idle = not self._waiting and arrivals[0] > self.now
            self._advance(arrivals[0] if was_idle else self.now, arrivals)
            self._step(was_idle, arrivals)
        return self.ends["answered"] * self.request_time / self.now

    def _advance(self, to, arrivals):
        while arrivals and arrivals[0] <= to:
            self.now = arrivals.popleft()
            self._arrive()
        self.now = to
        for job in [job for job in self._waiting if to > job.arrived + self.patience]:
            self.now = job.arrived + self.patience
            self._deadlines.note_hang_up(job)
            self._end(job, "late", asyncio.CancelledError())
        self.now = to

    def _arrive(self):
        state = Segment([0] * (self._rows - 20))
        question = Segment([1] * 20, state, reads=[19])
        job = Job("text", [state, question], [[question]], arrived=self.now)
        job.caller = str(self._draw.randrange(self._callers))
        job.timeout = self.patience if self._has_deadlines else math.inf
        alike = (job.caller, job.timeout) if self._has_deadlines else ("", None)
        try:
            (call := contextlib.ExitStack()).enter_context(self._shedder.attempt(*alike))
        except Overloaded:
            self.ends["shed"] += 1
        else:
            self._waiting[job] = call
            self._scheduler.add(job)
            self._deadlines.note_arrival()

    def _step(self, was_idle, arrivals):
        queues = self._scheduler.queues()
        max_work, refused = self._deadlines.plan(queues.lines(), was_idle)
        for job, error in refused.items():
            self._end(job, "refused", error)
        if batch := self._scheduler.next_batch(queues, max_work):
            started, taken = self.now, (batch.work + OVERHEAD) * self._draw.uniform(0.8, 1.2)
            self._advance(started + ROW_SECONDS * taken, arrivals)
            self._deadlines.note_step(batch.work, started, self.now)
            for scheduled in batch.jobs:
                if scheduled.is_last and scheduled.job in self._waiting:
                    self._end(scheduled.job, "answered")

    def _end(self, job, how, error=None):
        with contextlib.suppress(BaseException), self._waiting.pop(job):
            if error:
                raise error
        self._scheduler.drop(job)
        self.ends[how] += 1


SHAPES = pytest.mark.parametrize("rows", [61, 634, 6000])
CLIENTS = pytest.mark.parametrize(
    ("callers", "has_deadlines"), [(1, True), (10**6, True), (1, False), (10**6, False)]
)


@SHAPES
@CLIENTS
@pytest.mark.parametrize("load", [1.3, 2])
def test_most_of_capacity_is_answered_in_time(monkeypatch, rows, callers, has_deadlines, load):
    simulation = Simulation(monkeypatch, rows, callers, has_deadlines)
    assert simulation.goodput(load) >= 0.8, simulation.ends
    if has_deadlines:
        assert simulation.ends["late"] <= 0.01 * CALLS
    else:
        assert not simulation.ends["refused"]


@SHAPES
@CLIENTS
def test_below_capacity_every_call_is_answered(monkeypatch, rows, callers, has_deadlines):
    simulation = Simulation(monkeypatch, rows, callers, has_deadlines)
    simulation.goodput(0.6)
    assert simulation.ends == {"answered": CALLS}


@pytest.mark.parametrize("has_deadlines", [True, False])
def test_most_of_a_floods_excess_is_never_read(monkeypatch, has_deadlines):
    simulation = Simulation(monkeypatch, 290, 1, has_deadlines)
    simulation.goodput(2)
    assert simulation.ends["shed"] / 3 > simulation.ends["refused"] + simulation.ends["late"]


@pytest.mark.parametrize("rows", [634, 6000])
def test_a_burst_loses_only_what_does_not_fit(monkeypatch, rows):
    simulation = Simulation(monkeypatch, rows, 1, has_deadlines=True)
    simulation.goodput(0.6, calls=20)
    simulation.goodput(1000, calls=50)
    assert 35 <= simulation.ends["answered"] - 20 <= 42


def is_refused(work, step_work, step_seconds):
    """Says whether a job with a minute's deadline is refused after steps that took so long."""
    estimates = deadlines.Deadlines(0)
    for started, finished in itertools.pairwise(itertools.accumulate(step_seconds, initial=0)):
        estimates.note_step(step_work, started, finished)
    job = Job("text", [Segment([0])], [], timeout=60, arrived=time.perf_counter())
    return job in estimates.plan([{job: work}], was_idle=False).refused


def test_one_pause_does_not_make_the_engine_refuse_calls():
    assert not is_refused(3000, 3000, [1, 1, 1000]) and is_refused(3000, 3000, [1, 1000, 1000])


def test_only_large_steps_show_that_a_long_job_would_be_late():
    assert not is_refused(10**6, 100, [1] * 3) and is_refused(10**6, 3000, [1] * 3)
