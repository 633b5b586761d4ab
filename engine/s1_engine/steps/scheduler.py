"""Plans steps from waiting segments, and owns the pages and slots of their carries. No torch.

A segment continues from its parent's carry: pages of keys for attention layers, and one slot for
DeltaNet's state and last convolution inputs.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from s1_engine.inputs.patches import Patches
from s1_engine.messages import Sparsity
from s1_engine.steps.shapes import MAX_SEGMENTS, MAX_STEP_ROWS, pages_for
from s1_kernels.tables import NO_SLOT, PAGE, WAVES

BLANK_SLOT = 0  # All zeros, and never written: what a segment without a parent continues from.


@dataclass(eq=False)
class Segment:
    tokens: Sequence[int]
    parent: "Segment | None" = None
    image: Patches | None = None  # Fills the segment's first rows.
    is_question: bool = False  # Its last row is read, and nothing continues from it.
    sparsity: Sparsity | None = None  # A part of what its carry is, like its tokens and its parent.

    num_planned: int = 0
    pages: list[int] = field(default_factory=list)
    slot: int = NO_SLOT  # The carry after `num_planned` tokens.

    def lineage(self) -> Iterator["Segment"]:
        """The prompt that ends in this segment, from its first segment on."""
        if self.parent:
            yield from self.parent.lineage()
        yield self

    @property
    def state(self) -> "Segment":
        """Of a question."""
        assert self.is_question and self.parent
        return self.parent

    @property
    def screen_shape(self) -> tuple[int, ...]:
        """Of a state: how its tokens lie. An image's grid leaves out the token that closes it."""
        return self.image.grid[::-1] if self.image else (len(self.tokens),)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(segment.tokens) for segment in self.lineage())

    @property
    def prompt_pages(self) -> int:
        return sum(pages_for(len(segment.tokens)) for segment in self.lineage())


@dataclass(frozen=True, eq=False)
class Piece:
    """The tokens of a segment that one step computes."""

    segment: Segment
    start: int  # A multiple of PAGE, so the delta rule's chunks fall as they would uncut.
    length: int
    first_row: int
    follows: "Piece | None"  # Its parent, if that is in the same step.
    from_slot: int
    to_slot: int

    @property
    def wave(self) -> int:
        return self.follows.wave + 1 if self.follows else 0

    @property
    def gives_answer(self) -> bool:
        return self.segment.is_question and self.start + self.length == len(self.segment.tokens)


Step = list[Piece]


class Scheduler:
    def __init__(
        self, pages: Iterable[int], slots: Iterable[int], max_rows: int = MAX_STEP_ROWS
    ) -> None:
        self._free_pages = list(pages)
        self._free_slots = list(slots)
        self._max_rows = max_rows
        self._waiting: deque[Segment] = deque()
        self._held: list[Segment] = []
        self._spent_slots: list[int] = []

    def add(self, segments: Iterable[Segment]) -> None:
        """Queues segments. Each comes after its parent, unless that is already computed."""
        self._waiting.extend(segments)

    def keep(self, segment: Segment) -> None:
        """Makes a planned segment's carry permanent."""
        self._held.remove(segment)

    def next_step(self) -> Step:
        """As many waiting rows as fit, in order; empty when none wait.

        Call it once the step before has been launched: it hands out that step's memory again.
        """
        self._reclaim()
        pieces: dict[Segment | None, Piece] = {}
        rows = 0
        while self._waiting and len(pieces) < MAX_SEGMENTS:
            segment = self._waiting[0]
            piece = self._take(segment, rows, pieces.get(segment.parent))
            if piece is None:
                break
            pieces[segment] = piece
            rows += piece.length
            if segment.num_planned < len(segment.tokens):
                break
            self._waiting.popleft()
        if self._waiting and not pieces:
            raise MemoryError("the carry pool cannot hold this prompt")
        return list(pieces.values())

    def clear(self) -> None:
        """Drops what waits, and frees every carry that is not kept."""
        self._waiting.clear()
        self._reclaim()

    def _take(self, segment: Segment, first_row: int, follows: Piece | None) -> Piece | None:
        start, room = segment.num_planned, self._max_rows - first_row
        left = len(segment.tokens) - start
        length = left if left <= room else room // PAGE * PAGE
        num_pages = 0 if start else pages_for(left)
        is_continued = length < left or not segment.is_question
        if (
            length == 0
            or (follows and follows.wave + 1 == WAVES)
            or num_pages > len(self._free_pages)
            or (is_continued and not self._free_slots)
        ):
            return None
        if start:
            from_slot = segment.slot
            self._spent_slots.append(from_slot)
        else:
            from_slot = segment.parent.slot if segment.parent else BLANK_SLOT
            segment.pages = [self._free_pages.pop() for _ in range(num_pages)]
            self._held.append(segment)
        segment.slot = self._free_slots.pop() if is_continued else NO_SLOT
        segment.num_planned += length
        return Piece(segment, start, length, first_row, follows, from_slot, segment.slot)

    def _reclaim(self) -> None:
        needed = {ancestor for segment in self._waiting for ancestor in segment.lineage()}
        for segment in self._held:
            if segment not in needed:
                self._free_pages += segment.pages
                if segment.slot != NO_SLOT:
                    self._free_slots.append(segment.slot)
        self._held = [segment for segment in self._held if segment in needed]
        self._free_slots += self._spent_slots
        self._spent_slots.clear()
