"""What the kernels share: the card, reading the step tables, products, and padded extents."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import current_target

from s1_kernels import tables

# An H100 or H200, with 227 KB of shared memory a block. Other cards are held to 99 KB.
IS_HOPPER = getattr(current_target(), "arch", None) == 90

LOG2_E = tl.constexpr(math.log2(math.e))
PAGE = tl.constexpr(tables.PAGE)
NO_SLOT = tl.constexpr(tables.NO_SLOT)
CHUNK_FIELDS = tl.constexpr(len(tables.Chunk._fields))
PATH_FIELDS = tl.constexpr(len(tables.PathEntry._fields))
_PATH_START = tl.constexpr(tables.Chunk._fields.index("path_start"))


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


# Triton's own pair takes microseconds a call, and an eager step makes hundreds.
def cdiv(extent: int, block: int) -> int:
    return -(-extent // block)


def next_power_of_2(extent: int) -> int:
    return 1 << (extent - 1).bit_length()


def padded(extent: int) -> int:
    """The range that covers `extent`: a power of two, and no less than `tl.dot` takes."""
    return max(16, next_power_of_2(extent))


@triton.jit
def chunk_rows(chunks: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A chunk's first row, as 64 bits since it will be multiplied by strides, and its length."""
    entry = chunks + index * CHUNK_FIELDS
    return tl.load(entry).to(tl.int64), tl.load(entry + 1)


@triton.jit
def chunk_path(
    chunks: tl.tensor, index: tl.tensor, paths: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A pointer to the first entry of a chunk's path, and the number of pages before its own."""
    entry = chunks + index * CHUNK_FIELDS + _PATH_START
    return paths + tl.load(entry) * PATH_FIELDS, tl.load(entry + 1)


@triton.jit
def entries_between(
    offsets: tl.tensor, first: tl.tensor, last: tl.tensor, num_entries: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The ragged entries from one offset to another, kept inside their tensor. In 64 bits."""
    start = tl.maximum(tl.load(offsets + first).to(tl.int64), 0)
    end = tl.minimum(tl.load(offsets + last).to(tl.int64), num_entries)
    return start, tl.maximum(start, end)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """`tl.dot` that keeps fp32 inputs whole. By default it would round them to tf32."""
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Half the instructions of `tl.sigmoid`, whose exp and division also serve subnormals."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)
