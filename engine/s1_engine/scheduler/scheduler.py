"""Decides whose rows each step computes. No torch, no clock, and one thread.

A step either *gathers* jobs that fit in it whole, or *spreads* one job that does not. The two take
turns, so a job that fits waits for one step of a long one, and never shares it. Long jobs go in two
lanes by size, which share the spread steps, so that the longest do not hold up the rest either.
"""

import itertools
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from s1_engine.core.settings import Modality
from s1_engine.scheduler.cache_manager import CacheManager
from s1_engine.scheduler.segments import Job, Piece, Segment, Step
from s1_engine.scheduler.step_builder import Demand, StepBuilder

_FAST_LANE_STEPS = 4  # The most steps' worth of rows in a job of the lane for the less long.


class Share(NamedTuple):
    """One job's part in a step."""

    job: Job
    pieces: list[Piece]  # Computed for it. Rows that jobs share are the first one's.
    answers: dict[Segment, Segment]  # For its questions that end here, the one that is computed.
    is_last: bool


class StepRows(NamedTuple):
    """The most in a step."""

    gathered: int  # No job joins another's step if that would take it past this.
    one_job: int
    spread_sparse: int


class Batch(NamedTuple):
    """Its jobs have the same modality and sparsity."""

    step: Step
    shares: list[Share]


@dataclass
class _Lane:
    """Only a lane's open job holds memory between steps."""

    job: Job | None = None
    unfinished: deque[Segment] = field(default_factory=deque)  # Of that job.


class Scheduler:
    def __init__(self, pool: CacheManager, rows: StepRows) -> None:
        assert rows.gathered <= rows.one_job
        self._pool, self._rows = pool, rows
        self._waiting: dict[Job, Demand] = {}  # Oldest first. None of them has begun.
        self._fast, self._slow = _Lane(), _Lane()
        self._lane_of: dict[Job, _Lane] = {}  # Waiting jobs that once fitted in no step, in order.
        self._last_gathered: Modality | None = None
        self._last_spread: _Lane | None = None
        self._is_spreads_turn = False

    def add(self, job: Job) -> None:
        self._waiting[job] = demand = Demand.of(job)
        for state in demand.states:
            self._pool.start_awaiting(state)

    def drop(self, job: Job) -> None:
        """Another job that waits with the same state will finish what this one began of it."""
        self._leave_queues(job)
        for lane in (self._fast, self._slow):
            if lane.job is job:
                lane.job = None
                lane.unfinished.clear()
        self._release()

    def next_batch(self) -> Batch | None:
        """Launch it before any other call: its memory is free to be handed out again."""
        draft = StepBuilder(self._pool)
        short, shares = self._sort(draft), []
        try:
            if self._is_spreads_turn or not short:
                shares = self._spread(draft)
            self._is_spreads_turn = not shares
            shares = shares or self._gather(draft, short)
        except Exception:
            self._forget(draft.step)
            raise
        finally:
            self._release()
        return Batch(draft.step, shares) if shares else None

    def abort(self, failed: Batch) -> list[Job]:
        """Undoes a batch that could not be launched. Gives the jobs that are lost with it."""
        spoilt = {piece.segment.carry for piece in failed.step}
        lost = [share.job for share in failed.shares]
        for job in (self._fast.job, self._slow.job):
            if job and job not in lost and any(segment.carry in spoilt for segment in job.segments):
                lost.append(job)
        self._forget(failed.step)
        for job in lost:
            self.drop(job)
        return lost

    def _sort(self, empty: StepBuilder) -> list[Job]:
        """Gives the jobs that fit, which depends on the cache, and queues the others in lanes."""
        short = []
        for job, demand in self._waiting.items():
            if empty.has_room_for(demand, self._rows.one_job):
                short.append(job)
            elif job not in self._lane_of:
                rows = sum(len(segment.tokens) for segment in job.segments)
                is_fast = rows <= _FAST_LANE_STEPS * self._rows.one_job
                self._lane_of[job] = self._fast if is_fast else self._slow
        return short

    def _gather(self, draft: StepBuilder, short: list[Job]) -> list[Share]:
        """The adapters take turns, and each serves its jobs in order."""
        if not short:
            return []
        first = next((job for job in short if job.modality != self._last_gathered), short[0])
        self._last_gathered = first.modality
        shares: list[Share] = []
        asked: dict[Hashable, Segment] = {}
        for job in short:
            if (job.modality, job.sparsity) != (first.modality, first.sparsity):
                continue
            if shares and not draft.has_room_for(self._waiting[job], self._rows.gathered):
                break
            for state in self._waiting[job].states:  # First, so that none pushes another out.
                self._pool.reuse(state)
            self._leave_queues(job)
            num_before, answers = len(draft.step), {}
            for segment in job.segments:
                if segment.is_question:
                    twin = asked.setdefault((segment.state.carry, tuple(segment.tokens)), segment)
                    answers[segment] = segment if job.is_watched else twin
                if answers.get(segment, segment) is segment:
                    is_whole = draft.place(segment, self._rows.one_job)
                    assert is_whole
            shares.append(Share(job, draft.step[num_before:], answers, is_last=True))
        return shares

    def _spread(self, draft: StepBuilder) -> list[Share]:
        lanes = sorted((self._fast, self._slow), key=lambda lane: lane is self._last_spread)
        for lane, other in itertools.permutations(lanes):
            head = next((job for job, own in self._lane_of.items() if own is lane), None)
            if head and not lane.job and self._can_both_finish(head, other.job):
                lane.job = head
                lane.unfinished.extend(head.segments)
                self._leave_queues(head)
            if job := lane.job:
                max_rows = self._rows.spread_sparse if job.sparsity else self._rows.one_job
                draft.take(lane.unfinished, max_rows)
                assert draft.step, "the pool holds the longest prompt"
                self._last_spread, lane.job = lane, job if lane.unfinished else None
                ended = [piece.segment for piece in draft.step if piece.gives_answer]
                return [Share(job, draft.step, {q: q for q in ended}, is_last=not lane.job)]
        return []

    def _can_both_finish(self, job: Job, other: Job | None) -> bool:
        """Each holds one prompt's pages at most between steps."""
        longest = (max(q.prompt_pages for q in j.answer_segments) for j in (job, other) if j)
        return not other or sum(longest) <= self._pool.num_pages

    def _leave_queues(self, job: Job) -> None:
        if demand := self._waiting.pop(job, None):
            for state in demand.states:
                self._pool.stop_awaiting(state)
        self._lane_of.pop(job, None)

    def _forget(self, unlaunched: Step) -> None:
        for piece in unlaunched:
            self._pool.forget(piece.segment.carry)

    def _release(self) -> None:
        self._pool.release([*self._fast.unfinished, *self._slow.unfinished])
