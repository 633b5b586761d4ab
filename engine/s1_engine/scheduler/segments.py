"""Prompts as paths of segments, and steps as pieces of segments. No torch.

A segment continues from its parent's carry: pages of keys for attention layers, and one slot for
DeltaNet's state and last convolution inputs.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from s1_engine.core.messages import Sparsity
from s1_engine.core.settings import Modality
from s1_engine.inputs.pictures import Picture
from s1_engine.scheduler.shapes import pages_for
from s1_kernels.tables import NO_SLOT

BLANK_SLOT = 0  # All zeros, and never written: what a segment without a parent continues from.


@dataclass(eq=False)
class Carry:
    """Equal segments of different requests share one."""

    pages: list[int] = field(default_factory=list)
    slot: int = NO_SLOT  # As it stands after `num_planned` tokens.
    num_planned: int = 0

    @property
    def is_unfinished(self) -> bool:
        return pages_for(self.num_planned) < len(self.pages)


@dataclass(eq=False, slots=True)
class Segment:
    tokens: Sequence[int]
    parent: "Segment | None" = None
    image: Picture | None = None  # Fills the segment's first rows.
    is_question: bool = False  # Its last row is read, and nothing continues from it.
    sparsity: Sparsity | None = None  # A part of what its carry is, like its tokens and its parent.
    key: Hashable = None  # Equal for equal carries. None neither takes from the cache nor gives.
    carry: Carry = field(default_factory=Carry)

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
        return len(self.tokens) + (self.parent.prompt_tokens if self.parent else 0)

    @property
    def prompt_pages(self) -> int:
        return pages_for(len(self.tokens)) + (self.parent.prompt_pages if self.parent else 0)


@dataclass(eq=False, slots=True)
class Job:
    """One request's tree of segments, in which whatever its questions share stands once."""

    modality: Modality
    segments: list[Segment]  # Each state, followed by its questions.
    answer_segments: list[Segment]  # One for each question of the request; equal ones repeat.
    is_watched: bool = False  # Then its questions need rows of their own, for their records.

    @property
    def sparsity(self) -> Sparsity | None:
        return self.segments[0].sparsity

    def exact_page_budget(self, sparsity: Sparsity) -> int:
        """The least that would leave no page out."""
        held_to_it = (s for s in self.segments if not (s.is_question and sparsity.dense_questions))
        return max(segment.prompt_pages for segment in held_to_it)


class Piece(NamedTuple):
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
