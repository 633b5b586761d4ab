"""Goodput under overload, with the real scheduler and deadlines around a simulated device."""

import math
import random
from collections import Counter, deque
from types import SimpleNamespace

import pytest

from s1_engine.core.errors import Overloaded
from s1_engine.runner import deadlines
from s1_engine.scheduler.cache_manager import CacheManager
from s1_engine.scheduler.scheduler import Scheduler, StepBudget
from s1_engine.scheduler.segments import Job, Segment

OVERHEAD, BATCH_ROWS, CALLS = 192, 3072, 3000


class Simulation:
    """Time is counted in rows. A step's time is up to a fifth off what the engine expects."""

    def __init__(self, monkeypatch, rows, callers, has_deadlines):
        self.now, self.ends, self._draw = 0.0, Counter(), random.Random(0)
        monkeypatch.setattr(deadlines, "time", SimpleNamespace(perf_counter=lambda: self.now))
        self._rows, self._callers, self._has_deadlines = rows, callers, has_deadlines
        cache = CacheManager(range(1000), range(1, 100))
        self._scheduler = Scheduler(cache, StepBudget(BATCH_ROWS, 4096, 8192, 128))
        self._deadlines, self._waiting = deadlines.Deadlines(OVERHEAD), {}
        batch = max(1, min(32, BATCH_ROWS // rows))
        self.request_time = rows + OVERHEAD * math.ceil(rows / 4096) / batch
        self.patience = 40 * self.request_time

    def goodput(self, load):
        span = CALLS * self.request_time / load
        arrivals = deque(sorted(self._draw.uniform(0, span) for _ in range(CALLS)))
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
            self._end(job, "late")
        self.now = to

    def _arrive(self):
        state = Segment([0] * (self._rows - 20))
        question = Segment([1] * 20, state, reads=[19])
        job = Job("text", [state, question], [[question]], arrived=self.now)
        job.caller = str(self._draw.randrange(self._callers))
        job.timeout = self.patience if self._has_deadlines else math.inf
        try:
            self._deadlines.check(job.caller, job.timeout)
        except Overloaded:
            self.ends["refused unread"] += 1
        else:
            self._waiting[job] = None
            self._scheduler.add(job)

    def _step(self, was_idle, arrivals):
        queues = self._scheduler.queues()
        max_work, refused = self._deadlines.plan(queues, was_idle)
        for job in refused:
            self._end(job, "refused")
        if batch := self._scheduler.next_batch(queues, max_work):
            started, time = self.now, (batch.work + OVERHEAD) * self._draw.uniform(0.8, 1.2)
            self._advance(started + time, arrivals)
            self._deadlines.note_step(batch.work, started, self.now)
            for scheduled in batch.jobs:
                if scheduled.is_last and scheduled.job in self._waiting:
                    self._end(scheduled.job, "answered")

    def _end(self, job, how):
        del self._waiting[job]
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
        assert simulation.ends.keys() == {"answered", "late"}


@SHAPES
@CLIENTS
def test_below_capacity_every_call_is_answered(monkeypatch, rows, callers, has_deadlines):
    simulation = Simulation(monkeypatch, rows, callers, has_deadlines)
    simulation.goodput(0.6)
    assert simulation.ends == {"answered": CALLS}


def test_most_of_one_callers_refusals_come_before_any_work(monkeypatch):
    simulation = Simulation(monkeypatch, 634, 1, has_deadlines=True)
    simulation.goodput(2)
    assert simulation.ends["refused unread"] > 4 * simulation.ends["refused"]


def test_one_pause_does_not_make_the_engine_refuse_calls():
    estimates, job = deadlines.Deadlines(0), Job("text", [], [], timeout=60)
    for started, finished in ((0, 1), (1, 2), (2, 1000)):
        estimates.note_step(100, started, finished)
    job.arrived = deadlines.time.perf_counter()
    assert not estimates.plan([{job: 100}], was_idle=False).refused
    assert job in estimates.plan([{job: 10_000}], was_idle=False).refused
