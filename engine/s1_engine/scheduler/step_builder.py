"""Fills one step with pieces of segments, as far as its rows and the pool allow. No torch."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from s1_engine.scheduler.cache_manager import CacheManager
from s1_engine.scheduler.segments import BLANK_SLOT, Carry, Job, Piece, Segment, Step
from s1_engine.scheduler.shapes import MAX_SEGMENTS, MAX_STEP_ROWS, pages_for
from s1_kernels.tables import PAGE, WAVES


class Demand(NamedTuple):
    """What a job that has not begun asks of a step. Only its states' part depends on the cache."""

    states: list[Segment]
    num_questions: int
    question_rows: int
    question_pages: int

    @classmethod
    def of(cls, job: Job) -> "Demand":
        lengths = [len(segment.tokens) for segment in job.segments if segment.is_question]
        states = [segment for segment in job.segments if not segment.is_question]
        return cls(states, len(lengths), sum(lengths), sum(map(pages_for, lengths)))


class StepBuilder:
    def __init__(self, pool: CacheManager) -> None:
        self.step: Step = []
        self._pool = pool
        self._rows = 0
        self._pieces: dict[Carry, Piece] = {}

    def has_room_for(self, demand: Demand, max_rows: int) -> bool:
        pool, slots = self._pool, 0
        rows, pieces = self._rows + demand.question_rows, len(self.step) + demand.num_questions
        pages = demand.question_pages
        for state in demand.states[:MAX_SEGMENTS]:  # With more, it has too many questions too.
            left = len(state.tokens)
            if kept := pool.find(state):
                left -= kept.num_planned
            if not (kept and pool.is_held(kept)):
                pages += pages_for(len(state.tokens))
                slots += bool(kept)
            if left:
                rows, pieces, slots = rows + left, pieces + 1, slots + 1
        return (
            rows <= max_rows
            and pieces <= MAX_SEGMENTS
            and pages <= pool.spare_pages
            and slots <= pool.spare_slots
        )

    def take(self, segments: deque[Segment], max_rows: int) -> None:
        """Takes from the left, and leaves what it could not finish. Parents must come first."""
        while segments and self.place(segments[0], max_rows):
            segments.popleft()

    def place(self, segment: Segment, max_rows: int) -> bool:
        """Adds as much of a segment as fits. True if nothing of it is left."""
        pool = self._pool
        pool.reuse(segment)
        carry, parent = segment.carry, segment.parent
        start, room = carry.num_planned, max_rows - self._rows
        if not (left := len(segment.tokens) - start):
            return True
        length = left if left <= room else room // PAGE * PAGE
        follows = self._pieces.get(parent.carry) if parent else None
        is_continued = length < left or not segment.is_question
        if (
            length == 0
            or len(self.step) == MAX_SEGMENTS
            or (follows and follows.wave + 1 == WAVES)
            or (not start and pages_for(left) > pool.spare_pages)
            or (is_continued and not pool.spare_slots)
        ):
            return False
        from_slot = carry.slot if start else parent.carry.slot if parent else BLANK_SLOT
        if not start:
            pool.begin(segment, pages_for(left))
        pool.renew_slot(carry, is_continued)
        carry.num_planned += length
        piece = Piece(segment, start, length, self._rows, follows, from_slot, carry.slot)
        self._pieces[carry] = piece
        self.step.append(piece)
        self._rows += length
        return length == left


def steps_for(
    segments: Iterable[Segment], pool: CacheManager, max_rows: int = MAX_STEP_ROWS
) -> Iterator[Step]:
    """For segments that have the pool to themselves. Launch each step before taking the next."""
    left = deque(segments)
    while left:
        (draft := StepBuilder(pool)).take(left, max_rows)
        if not draft.step:
            raise MemoryError("the pool cannot hold this prompt")
        pool.release(left)
        yield draft.step
