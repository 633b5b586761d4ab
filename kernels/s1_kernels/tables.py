"""The tables that tell the kernels where a step's segments lie. This module imports no torch.

The tables are int32 tensors on the device, so one captured launch serves any lengths. Unused
entries are zero and come last, and a program that finds a zero length returns at once.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

PAGE = 64  # A page of the KV cache holds this many tokens, and so does a chunk of the delta rule.
CONV_TAPS = 4  # This is the kernel size of DeltaNet's convolution.
CONV_HISTORY = CONV_TAPS - 1
WAVES = 2  # One step can scan this many levels of the segment tree: parents, then their children.
NO_SLOT = -1
READERS = 80  # A tap serves this many readers at once. A row belongs to at most one of them.
ROW_SETS = 3  # Each reader can select this many sets of rows, each with its own outputs.
PLACE_FIELDS = ROW_SETS + 1
NO_PLACE = -1


class Chunk(NamedTuple):
    """Describes up to PAGE consecutive rows of one segment, whose keys and values fill one page."""

    first_row: int
    length: int
    path_start: int  # The prompt's page table begins at this entry of `paths`.
    pages_before: int  # The chunk's own page is paths[path_start + pages_before].
    save_slot: int  # This slot receives the chunk's last convolution inputs, unless it is NO_SLOT.
    # These locate the convolution inputs before `first_row`, oldest first. Each is a row of the
    # step, or a `saved_row`.
    history_0: int
    history_1: int
    history_2: int


class Scan(NamedTuple):
    """Describes the rows of one segment, which the delta rule visits in order."""

    first_row: int
    length: int
    first_chunk: int
    from_slot: int  # The initial recurrent state is read from this slot.
    to_slot: int  # The final state is written to this slot, unless it is NO_SLOT.


class PathEntry(NamedTuple):
    """Names one page in a prompt's page table, and the number of tokens that it holds."""

    page: int
    length: int


@dataclass(frozen=True)
class StepTables:
    chunks: Tensor  # [chunks, Chunk]
    scans: Tensor  # [WAVES, segments, Scan]. A scan's parent is in an earlier wave or step.
    paths: Tensor  # [entries, PathEntry]. `paged_attention` also takes [KV heads, entries, ...].


class TapOutputs(NamedTuple):
    """Holds the addresses that one set of rows is written to. An address of 0 is skipped."""

    rounded: int  # [rows of the set, width], in the model's dtype
    exact: int  # [rows of the set, width], in fp32
    statistics: int  # [rows of the set, RowStatistics], in fp32


class RowStatistics(NamedTuple):
    """Summarizes one row. The first two fields cover only its finite values."""

    sum_of_squares: float
    max_abs: float
    num_non_finite: float


SITE_FIELDS = 1 + READERS * ROW_SETS * len(TapOutputs._fields)


@dataclass(frozen=True)
class Tap:
    """Says which rows of a layer's output to copy, and where. Both can change between replays."""

    # int64 [SITE_FIELDS]. The first field is 0 if the layer is not watched. The rest are a
    # TapOutputs for each reader and set.
    site: Tensor
    # [rows of the step, PLACE_FIELDS]. A row has its index in each set, or NO_PLACE, and then its
    # reader.
    places: Tensor
    rows: Tensor | None = None  # If only some rows of the step are computed, this lists them.


def saved_row(slot: int, index: int) -> int:
    """Refers to a convolution input saved in a slot. Unlike a row of the step, it is negative."""
    return -1 - (slot * CONV_HISTORY + index)
