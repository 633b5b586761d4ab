"""Keeps the engine's work for the calls that will still be there for their answers.

Before each step, the waiting jobs' work and the pace of recent steps say when each would finish.
A job that would miss its deadline is refused. That alone would let an overloaded queue grow until
its first job has no time to share a step. So after a refusal, and for as long again as that call
allowed, a job must also have slack left when its turn comes.

A client that gives no deadline may still hang up. After one has, others like it are expected to
wait as long. That is only a guess, so a job that would be late by it is not refused but put off:
until nothing else waits, or it has proved more patient.
"""

import math
import time
from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from s1_engine.core.errors import CallError, Overloaded, TooSlow
from s1_engine.scheduler.segments import Job
from s1_engine.scheduler.shapes import STEP_ROWS

_SAMPLES = 8  # The estimates follow this many steps, and this many hang-ups.
# Under overload a job must begin with this share of its time left, or else this many steps' worth.
_SLACK_SHARE, _SLACK_STEPS = 0.6, 3
_MARGIN = 1.5  # A job joins a step only if all in it would be in time at this much slower a pace.
_PATIENT = 1.25  # A client that has waited this many times as long as those that left will stay.


class Plan(NamedTuple):
    max_work: dict[Job, float]  # It has the jobs that may run now, and bounds a step with each.
    refused: dict[Job, CallError]


class Deadlines:
    """Times are by `time.perf_counter`. Each method says which thread calls it."""

    def __init__(self, step_overhead: float) -> None:
        """A step takes as long as its work and `step_overhead` more, both in rows."""
        self._overhead = step_overhead
        self._steps: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)  # Pace, and rows.
        self._pace = self._last_finished = 0.0  # The pace is in seconds for a row.
        self._known_work = 0.0  # Small steps do not tell how long more work than this takes.
        self._overloaded_until = self._impatient_until = 0.0
        self._hang_ups: deque[float] = deque(maxlen=_SAMPLES)

    def note_hang_up(self, job: Job) -> None:
        """Runs on the event loop."""
        if job.timeout == math.inf:
            now = time.perf_counter()
            self._hang_ups.append(waited := now - job.arrived)
            self._impatient_until = max(self._impatient_until, now + waited)

    def note_step(self, work: float, started: float, finished: float) -> None:
        """Takes the median pace by rows, which one pause does not move. On the collector thread."""
        rows, seconds = work + self._overhead, finished - max(started, self._last_finished)
        self._last_finished = finished
        self._steps.append((seconds / rows, rows))
        largest = max(rows for _, rows in self._steps) - self._overhead
        self._known_work = largest if largest < STEP_ROWS / 2 else math.inf
        half = sum(rows for _, rows in self._steps) / 2
        for pace, rows in sorted(self._steps):
            if (half := half - rows) <= 0:
                self._pace = pace
                return

    def plan(
        self, queues: Iterable[Mapping[Job, float]], was_idle: bool, work_ahead: float = 0
    ) -> Plan:
        """Takes the scheduler's queues, each with its jobs' work. Runs on the engine thread.

        An idle engine tries its first job, or a pace that is out of date could refuse all for ever.
        """
        now, pace, plan = time.perf_counter(), self._pace, Plan({}, {})
        patience = max(self._hang_ups) if now < self._impatient_until else math.inf
        free_at = now + pace * work_ahead
        put_off: list[Job] = []
        for queue in queues:
            start = free_at
            for job, work in queue.items():
                if job in plan.max_work or job in plan.refused:  # It can be in two queues.
                    continue
                timeout, is_guessed = job.timeout, job.timeout == math.inf
                if is_guessed and now - job.arrived < _PATIENT * patience:
                    timeout = patience
                due, wait = job.arrived + timeout, start - job.arrived
                seconds = pace * (min(work, self._known_work) + self._overhead)
                slack = 0.0
                if is_guessed:
                    slack = _SLACK_SHARE * timeout
                elif due < self._overloaded_until:
                    slack = min(_SLACK_SHARE * timeout, _SLACK_STEPS * pace * STEP_ROWS)
                is_late = start + max(seconds, slack) > due
                if not is_late or (was_idle and not plan.max_work):
                    room = (due - free_at) / (_MARGIN * pace) if pace else math.inf
                    plan.max_work[job] = room - self._overhead
                    start += pace * work
                elif is_guessed:
                    put_off.append(job)
                elif seconds > timeout:
                    plan.refused[job] = TooSlow(_times("takes", seconds, timeout))
                else:
                    self._overloaded_until = max(self._overloaded_until, due + timeout)
                    # The delay outlasts the deadline, since another try would only have less time.
                    cause = _times("would wait", wait, timeout)
                    plan.refused[job] = Overloaded(cause, max(wait, timeout))
        if not plan.max_work:
            plan.max_work.update(dict.fromkeys(put_off, math.inf))
        return plan


def _times(verb: str, seconds: float, timeout: float) -> str:
    return f"this call {verb} about {seconds:.3f} s, and its deadline allows {timeout:.3f} s in all"
