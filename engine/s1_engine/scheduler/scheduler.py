"""Decides whose rows each step computes. It reads no clock, and one thread uses it at a time.

A step is either a batch of jobs that fit in it whole, or a chunk of the prefill of one that does
not. The two kinds alternate, so a short job waits for one chunk of a long one and never shares it.
Long jobs wait in two queues by size, which alternate too, so the longest do not hold up the rest.
Within each of the three queues, callers get equal work.
"""

import itertools
import math
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from s1_engine.scheduler.cache_manager import CacheManager
from s1_engine.scheduler.fair_queue import FairQueue
from s1_engine.scheduler.segments import Job, Piece, Segment, Step
from s1_engine.scheduler.step_builder import JobSize, StepBuilder

_MEDIUM_JOB_STEPS = 4  # A job with more steps' worth of rows waits in the queue of the longest.


class ScheduledJob(NamedTuple):
    """One job's part in a step."""

    job: Job
    pieces: list[Piece]  # Rows that several jobs share belong to the first of them.
    # Maps each of its segments that this step reads to the identical segment that is computed.
    sources: dict[Segment, Segment]
    work: float
    is_last: bool


class StepBudget(NamedTuple):
    batch_rows: int  # No job joins another's step if that would take it past this.
    job_rows: int
    sparse_chunk_rows: int
    reads: int
    image_token_rows: float = 0  # An image's token costs the vision tower this many rows' work.


class Batch(NamedTuple):
    """A step, and the jobs in it. They all have the same `batch_key`."""

    step: Step
    jobs: list[ScheduledJob]
    work: float
    is_chunk: bool  # It is part of a job that fits in no step.


@dataclass(eq=False)
class _PrefillQueue:
    """Runs long jobs one at a time. Only the running job holds memory between steps."""

    running: Job | None = None
    unfinished: deque[Segment] = field(default_factory=deque)
    fair: FairQueue = field(default_factory=FairQueue)


class Queues(NamedTuple):
    """Each maps its jobs, in the order of service, to the work that they have left."""

    short: dict[Job, float]
    medium: dict[Job, float]
    long: dict[Job, float]

    def lines(self) -> list[dict[Job, float]]:
        """Splits off the short jobs that cannot share a step, since those pass each other."""
        by_key: dict[Hashable, dict[Job, float]] = {}
        for job, work in self.short.items():
            by_key.setdefault(job.batch_key, {})[job] = work
        return [*by_key.values(), self.medium, self.long]


class Scheduler:
    def __init__(self, cache: CacheManager, budget: StepBudget) -> None:
        assert budget.batch_rows <= budget.job_rows
        self._cache, self._budget = cache, budget
        self._waiting: dict[Job, JobSize] = {}  # The oldest is first, and none has begun.
        self._short, self._medium, self._long = FairQueue(), _PrefillQueue(), _PrefillQueue()
        self._queue_of: dict[Job, _PrefillQueue] = {}  # These waiting jobs once fitted in no step.
        self._last_weights: str | None = None
        self._last_queue = self._long
        self._is_prefills_turn = False

    def add(self, job: Job) -> None:
        self._waiting[job] = size = JobSize.of(job)
        for state in size.states:
            self._cache.start_awaiting(state)

    def drop(self, job: Job) -> None:
        """Another job that waits with the same state will finish what this one began of it."""
        self._stop_waiting(job)
        for queue in (self._medium, self._long):
            if queue.running is job:
                queue.running = None
                queue.unfinished.clear()
        self._release()
        if not self._waiting:  # Else the next step trims, and `queues` may count on any prefix.
            self._cache.trim()

    def queues(self) -> Queues:
        """A job is short if it fits in a step with today's cache."""
        empty, short = StepBuilder(self._cache, self._budget.reads), []
        for job, size in self._waiting.items():
            if empty.has_room_for(size, self._budget.job_rows):
                short.append(job)
            elif job not in self._queue_of:
                rows = sum(len(segment.tokens) for segment in job.segments)
                is_medium = rows <= _MEDIUM_JOB_STEPS * self._budget.job_rows
                self._queue_of[job] = self._medium if is_medium else self._long
        in_order = self._short.order(self._work_left(short))
        return Queues(in_order, *map(self._prefills_in_order, (self._medium, self._long)))

    def next_batch(self, queues: Queues, max_work: Mapping[Job, float]) -> Batch | None:
        """Starts only the jobs in `max_work`, which bounds the work of a batch that holds each.

        Since `queues` was made, other jobs may have been dropped, but nothing else done.
        Launch the batch before any other call, which may hand its memory out again.
        """
        builder, jobs = StepBuilder(self._cache, self._budget.reads), []
        short, medium, long = ({j: w for j, w in own.items() if j in max_work} for own in queues)
        try:
            if self._is_prefills_turn or not short:
                jobs = self._schedule_chunk(builder, {self._medium: medium, self._long: long})
            self._is_prefills_turn = not jobs
            jobs = jobs or self._schedule_whole(builder, short, max_work)
            self._cache.publish(builder.step)
        except Exception:
            self._forget(builder.step)
            raise
        finally:
            self._release()
            self._cache.trim()
        if not jobs:
            return None
        work = {scheduled.job: scheduled.work for scheduled in jobs}
        (self._short if self._is_prefills_turn else self._last_queue.fair).charge(work)
        return Batch(builder.step, jobs, sum(work.values()), is_chunk=not self._is_prefills_turn)

    def abort(self, failed: Batch) -> list[Job]:
        """Undoes a batch that could not be launched, and returns the jobs that are lost with it."""
        spoilt = {piece.segment.entry for piece in failed.step}
        lost = [scheduled.job for scheduled in failed.jobs]
        for job in (self._medium.running, self._long.running):
            if job and job not in lost and any(segment.entry in spoilt for segment in job.segments):
                lost.append(job)
        self._forget(failed.step)
        for job in lost:
            self.drop(job)
        return lost

    def _prefills_in_order(self, queue: _PrefillQueue) -> dict[Job, float]:
        running = {}
        if job := queue.running:
            running[job] = sum(map(self._work_left_in, queue.unfinished))
        jobs = (job for job, own in self._queue_of.items() if own is queue)
        waiting = self._work_left(jobs, queue.unfinished)
        return running | queue.fair.order(running | waiting)

    def _work_left(self, jobs: Iterable[Job], counted: Iterable[Segment] = ()) -> dict[Job, float]:
        """A state that several jobs bring is the work of the first."""
        work, seen = {}, {segment.key for segment in counted}
        for job in jobs:
            size = self._waiting[job]
            new = [state for state in size.states if state.key is None or state.key not in seen]
            seen.update(state.key for state in new)
            work[job] = size.question_rows + sum(map(self._work_left_in, new))
        return work

    def _work_left_in(self, segment: Segment) -> float:
        so_far = self._cache.find(segment) or segment.entry
        start, stop = so_far.num_scheduled, len(segment.tokens)
        return segment.work(start, stop, so_far.num_reused, self._budget.image_token_rows)

    def _work_of(self, pieces: list[Piece]) -> float:
        token_rows = self._budget.image_token_rows
        return sum(
            segment.work(start, start + length, segment.entry.num_reused, token_rows)
            for segment, start, length, *_ in pieces
        )

    def _schedule_whole(
        self, builder: StepBuilder, short: dict[Job, float], max_work: Mapping[Job, float]
    ) -> list[ScheduledJob]:
        """The caller whose turn it is picks the weights, and alternates among its own."""
        if not short:
            return []
        head = next(iter(short))
        own = (job for job in short if job.caller == head.caller)
        first = next((job for job in own if job.weights != self._last_weights), head)
        self._last_weights, batch_key = first.weights, first.batch_key
        jobs: list[ScheduledJob] = []
        computed: dict[Hashable, Segment] = {}
        work, most = 0.0, math.inf
        # A state that resumes within an image has few rows, so rows alone would not bound the work.
        spare_work = self._budget.batch_rows * (1 + self._budget.image_token_rows)
        for job in (job for job in short if job.batch_key == batch_key):
            work, most = work + short[job], min(most, max_work[job])
            if jobs and not (
                work <= most
                and short[job] <= spare_work
                and builder.has_room_for(self._waiting[job], self._budget.batch_rows)
            ):
                break
            for state in self._waiting[job].states:  # These go first, so that none is evicted.
                self._cache.reuse(state)
            self._stop_waiting(job)
            num_before, sources = len(builder.step), {}
            for segment in job.segments:
                if segment.is_question:
                    content = segment.state.entry, tuple(segment.tokens), tuple(segment.reads)
                    identical = computed.setdefault(content, segment)
                    # A watched question needs rows of its own, for its records.
                    sources[segment] = segment if job.subscribers else identical
                if sources.get(segment, segment) is segment:
                    is_whole = builder.place(segment, self._budget.job_rows)
                    assert is_whole
            pieces = builder.step[num_before:]
            jobs.append(ScheduledJob(job, pieces, sources, self._work_of(pieces), is_last=True))
            spare_work -= jobs[-1].work
        return jobs

    def _schedule_chunk(
        self, builder: StepBuilder, in_order: Mapping[_PrefillQueue, Iterable[Job]]
    ) -> list[ScheduledJob]:
        queues = sorted(in_order, key=lambda queue: queue is self._last_queue)
        for queue, other in itertools.permutations(queues):
            first = next(iter(in_order[queue]), None)
            if first and not queue.running and self._can_both_finish(first, other.running):
                queue.running = first
                queue.unfinished.extend(first.segments)
                self._stop_waiting(first)
            if job := queue.running:
                max_rows = self._budget.sparse_chunk_rows if job.sparsity else self._budget.job_rows
                builder.take(queue.unfinished, max_rows)
                assert builder.step, "the KV cache holds the longest prompt"
                self._last_queue, queue.running = queue, job if queue.unfinished else None
                sources = {piece.segment: piece.segment for piece in builder.step if piece.reads}
                work = self._work_of(builder.step)
                return [ScheduledJob(job, builder.step, sources, work, is_last=not queue.running)]
        return []

    def _can_both_finish(self, job: Job, other: Job | None) -> bool:
        """Rules out a deadlock. Between steps, a running job holds at most one prompt's pages."""
        longest = (max(s.prompt_pages for s in each.segments) for each in (job, other) if each)
        return not other or sum(longest) <= self._cache.num_pages

    def _stop_waiting(self, job: Job) -> None:
        if size := self._waiting.pop(job, None):
            for state in size.states:
                self._cache.stop_awaiting(state)
        self._queue_of.pop(job, None)

    def _forget(self, unlaunched: Step) -> None:
        for piece in unlaunched:
            for entry in (piece.segment.entry, *piece.checkpoints.values()):
                self._cache.forget(entry)

    def _release(self) -> None:
        self._cache.release([*self._medium.unfinished, *self._long.unfinished])
