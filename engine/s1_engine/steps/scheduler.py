"""Decides whose rows each step computes. No torch, no clock, and one thread.

A step either *gathers* jobs that fit in it whole, or *spreads* one job that does not. The two take
turns. So a short job waits for one step of a long one and never shares it, and only one job at a
time holds memory between steps, which therefore cannot run out.
"""

import itertools
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from s1_engine.settings import Modality
from s1_engine.steps.drafts import Draft
from s1_engine.steps.pool import Pool
from s1_engine.steps.segments import Job, Piece, Segment, Step
from s1_engine.steps.shapes import MAX_STEP_ROWS


class Share(NamedTuple):
    """One job's part in a step."""

    job: Job
    pieces: list[Piece]  # Computed for it. Rows that jobs share are the first one's.
    answers: dict[Segment, Segment]  # For its questions that end here, the one that is computed.
    is_last: bool


class Batch(NamedTuple):
    """Its jobs have the same modality and sparsity."""

    step: Step
    shares: list[Share]


class Scheduler:
    def __init__(self, pool: Pool, max_rows: int = MAX_STEP_ROWS) -> None:
        self._pool, self._max_rows = pool, max_rows
        self._waiting: list[Job] = []  # Oldest first. None of them has begun.
        self._spread_job: Job | None = None
        self._unfinished: deque[Segment] = deque()  # Of that job.
        self._last_gathered: Modality | None = None
        self._turns = deque([self._gather, self._spread])

    def add(self, job: Job) -> None:
        self._waiting.append(job)
        for segment in job.segments:
            self._pool.touch(segment)

    def drop(self, job: Job) -> None:
        """What has been computed of its state stays in the cache, for another job to finish."""
        if job is self._spread_job:
            self._spread_job = None
            self._unfinished.clear()
        elif job in self._waiting:
            self._waiting.remove(job)
        self._release()

    def next_batch(self) -> Batch | None:
        """Launch it before any other call: its memory is free to be handed out again."""
        for _ in range(len(self._turns)):
            plan = self._turns[0]
            self._turns.rotate()
            if shares := plan(draft := Draft(self._pool, self._max_rows)):
                self._release()
                return Batch(draft.step, shares)
        return None

    def abort(self, failed: Batch) -> list[Job]:
        """Undoes a batch that could not be launched. Gives the jobs that are lost with it."""
        spoilt = {piece.segment.carry for piece in failed.step}
        lost = [share.job for share in failed.shares]
        job = self._spread_job
        if job and job not in lost and any(segment.carry in spoilt for segment in job.segments):
            lost.append(job)
        for carry in spoilt:
            self._pool.forget(carry)
        for job in lost:
            self.drop(job)
        return lost

    def _gather(self, draft: Draft) -> list[Share]:
        """The adapters take turns, and each serves its jobs in order."""
        if not (short := self._sift(is_short=True)):
            return []
        first = next((job for job in short if job.modality != self._last_gathered), short[0])
        self._last_gathered = first.modality
        shares: list[Share] = []
        asked: dict[Hashable, Segment] = {}
        for job in short:
            if (job.modality, job.sparsity) != (first.modality, first.sparsity):
                continue
            if shares and not draft.has_room_for(job.segments):
                break
            self._waiting.remove(job)
            for segment in job.segments:  # First, so that no state of its own pushes another out.
                self._pool.reuse(segment)
            num_before, answers = len(draft.step), {}
            for segment in job.segments:
                if segment.is_question:
                    twin = asked.setdefault((segment.state.carry, tuple(segment.tokens)), segment)
                    answers[segment] = segment if job.is_watched else twin
                if answers.get(segment, segment) is segment:
                    draft.place(segment)
            shares.append(Share(job, draft.step[num_before:], answers, is_last=True))
        return shares

    def _spread(self, draft: Draft) -> list[Share]:
        if not (job := self._spread_job):
            if not (long := self._sift(is_short=False)):
                return []
            self._waiting.remove(job := long[0])
            self._unfinished.extend(job.segments)
        draft.take(self._unfinished)
        assert draft.step, "the pool holds the longest prompt"
        self._spread_job = job if self._unfinished else None
        answers = {piece.segment: piece.segment for piece in draft.step if piece.gives_answer}
        return [Share(job, draft.step, answers, is_last=not self._unfinished)]

    def _sift(self, is_short: bool) -> list[Job]:
        """Judged anew for each step, since the cache decides how much a job has to compute."""
        empty = Draft(self._pool, self._max_rows)
        return [job for job in self._waiting if empty.has_room_for(job.segments) == is_short]

    def _release(self) -> None:
        waiting = itertools.chain.from_iterable(job.segments for job in self._waiting)
        self._pool.release(self._unfinished, waiting)
