"""Chooses each sequence's best pages, whatever its length, without sorting them."""

import triton
import triton.language as tl
from torch import Tensor

from s1_kernels.gpu.common import entries_between
from s1_kernels.twins import indexer

_NO_PAGE = tl.constexpr(indexer.NO_PAGE)
# Below the rank of minus infinity, and above that of infinity.
_ABSENT, _RESERVED = tl.constexpr(-(1 << 31)), tl.constexpr((1 << 31) - 1)
_BLOCK = 1024


@triton.jit
def _ranks(
    scores: tl.tensor, places: tl.tensor, length: tl.tensor, first: tl.tensor, last: tl.tensor
) -> tl.tensor:
    """Integers in the order of the scores."""
    x = tl.load(scores + places, places < length, 0.0).to(tl.float32)
    bits = tl.where(x != x, float("-inf"), x).to(tl.int32, bitcast=True)
    ranks = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # Both zeros get the same rank.
    ranks = tl.where((places < first) | (places >= length - last), _RESERVED, ranks)
    return tl.where(places < length, ranks, _ABSENT)


@triton.jit
def _count_above(
    bar: tl.tensor,
    scores: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    counts = tl.zeros((BLOCK,), tl.int32)
    for block in range(0, length, BLOCK):
        ranks = _ranks(scores, block + tl.arange(0, BLOCK), length, first, last)
        counts += (ranks > bar).to(tl.int32)
    return tl.sum(counts)


@triton.jit(do_not_specialize=["num_entries", "budget", "first", "last"])
def _top_k(
    scores: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    num_entries: int,
    budget: int,
    first: int,
    last: int,
    BLOCK: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    start, end = entries_between(offsets, sequence, sequence + 1, num_entries)
    scores, indices, out = scores + start, indices + start, out + sequence * budget
    length = (end - start).to(tl.int32)

    # Bit by bit, the highest bar that `budget` pages reach. If there are fewer, all are above it.
    wide_bar = tl.full((), _ABSENT, tl.int64)
    step = tl.full((), 1 << 31, tl.int64)
    for _ in range(32):
        reach = _count_above((wide_bar + step - 1).to(tl.int32), scores, length, first, last, BLOCK)
        wide_bar = tl.where(reach >= budget, wide_bar + step, wide_bar)
        step >>= 1
    bar = wide_bar.to(tl.int32)

    ties_left = budget - _count_above(bar, scores, length, first, last, BLOCK)
    num_listed = tl.zeros((), tl.int32)
    for block in range(0, length, BLOCK):
        places = block + tl.arange(0, BLOCK)
        ranks = _ranks(scores, places, length, first, last)
        is_tied = (ranks == bar) & (places < length)
        is_kept = (ranks > bar) | (is_tied & (tl.cumsum(is_tied.to(tl.int32)) <= ties_left))
        slots = num_listed + tl.cumsum(is_kept.to(tl.int32)) - 1
        tl.store(out + slots, tl.load(indices + places, is_kept), is_kept)
        ties_left -= tl.sum(is_tied.to(tl.int32))
        num_listed += tl.sum(is_kept.to(tl.int32))
    for block in range(num_listed, budget, BLOCK):
        spare = block + tl.arange(0, BLOCK)
        tl.store(out + spare, _NO_PAGE, spare < budget)


def top_k_pages(
    scores: Tensor, indices: Tensor, offsets: Tensor, first: int, last: int, out: Tensor
) -> Tensor:
    num_sequences, budget = out.shape
    _top_k[(num_sequences,)](
        scores, indices, offsets, out, len(scores), budget, first, last, _BLOCK
    )
    return out
