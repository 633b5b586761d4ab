"""How a step tells the kernels where its segments lie. Imports no torch.

The tables are int32 tensors on the device, so a captured launch serves any lengths. Unused entries
are zero and come last, and a program that finds a zero length returns at once.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

PAGE = 64  # Tokens in a page of keys, and in a chunk of the delta rule.
CONV_TAPS = 4
CONV_HISTORY = CONV_TAPS - 1
WAVES = 2  # Generations that one step can scan: states, then their questions.
NO_SLOT = -1
READERS = 64  # That one tap can serve at once. A row belongs to one of them at most.
ROW_SETS = 3  # Of each reader.
PLACE_FIELDS = ROW_SETS + 1
NO_PLACE = -1


class Chunk(NamedTuple):
    """Up to PAGE consecutive rows of one segment. Their keys make one page."""

    first_row: int
    length: int
    path_start: int  # Where the prompt's pages begin in `paths`.
    pages_before: int  # So the chunk's own page is paths[path_start + pages_before].
    save_slot: int  # Takes the last convolution inputs, or NO_SLOT.
    # The convolution inputs before `first_row`, oldest first: a row of the step, or a `saved_row`.
    history_0: int
    history_1: int
    history_2: int


class Scan(NamedTuple):
    """The rows of one segment, which the delta rule visits in order."""

    first_row: int
    length: int
    first_chunk: int
    from_slot: int
    to_slot: int  # Or NO_SLOT.


class PathEntry(NamedTuple):
    """One page of a prompt."""

    page: int
    length: int


@dataclass(frozen=True)
class StepTables:
    chunks: Tensor  # [chunks, Chunk]
    scans: Tensor  # [WAVES, segments, Scan]; a scan's parent is in an earlier wave or step
    paths: Tensor  # [entries, PathEntry]; `paged_attention` also takes one for each KV head


class TapOutputs(NamedTuple):
    """The addresses of arrays with a place for each row of a set. 0 is nowhere."""

    rounded: int  # [places, width], in the model's dtype
    exact: int  # [places, width], in fp32
    statistics: int  # [places, RowStatistics], in fp32


class RowStatistics(NamedTuple):
    sum_of_squares: float  # Like the next, of the finite values.
    max_abs: float
    num_non_finite: float


SITE_FIELDS = 1 + READERS * ROW_SETS * len(TapOutputs._fields)


@dataclass(frozen=True)
class Tap:
    """Which rows of a layer's output to copy, and where. Addresses can change between replays."""

    site: Tensor  # int64 [SITE_FIELDS]: 0 if nobody watches; then TapOutputs, by reader and set
    # [rows of the step, PLACE_FIELDS]: a row's place in each set, or NO_PLACE; then its reader
    places: Tensor
    rows: Tensor | None = None  # Which rows of the step are being computed, if not all.


def saved_row(slot: int, index: int) -> int:
    """Names a convolution input that an earlier step saved. Negative, unlike a row of the step."""
    return -1 - (slot * CONV_HISTORY + index)
