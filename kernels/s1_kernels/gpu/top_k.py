"""Selects each sequence's top-k pages by bisecting on a cutoff, so no length needs a sort."""

import triton
import triton.language as tl
from torch import Tensor

from s1_kernels.gpu.common import entries_between
from s1_kernels.twins import indexer

_NO_PAGE = tl.constexpr(indexer.NO_PAGE)
# An absent page ranks below minus infinity, and a reserved page ranks above infinity.
_ABSENT, _RESERVED = tl.constexpr(-(1 << 31)), tl.constexpr((1 << 31) - 1)
_BLOCK = 1024


@triton.jit
def _ranks(
    scores: tl.tensor, positions: tl.tensor, length: tl.tensor, first: tl.tensor, last: tl.tensor
) -> tl.tensor:
    """Maps the scores at `positions` to int32 values that sort in the same order."""
    x = tl.load(scores + positions, positions < length, 0.0).to(tl.float32)
    bits = tl.where(x != x, float("-inf"), x).to(tl.int32, bitcast=True)
    ranks = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # Both zeros get the same rank.
    ranks = tl.where((positions < first) | (positions >= length - last), _RESERVED, ranks)
    return tl.where(positions < length, ranks, _ABSENT)


@triton.jit
def _count_above(
    cutoff: tl.tensor,
    scores: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    counts = tl.zeros((BLOCK,), tl.int32)
    for block in range(0, length, BLOCK):
        ranks = _ranks(scores, block + tl.arange(0, BLOCK), length, first, last)
        counts += (ranks > cutoff).to(tl.int32)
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

    # This finds, bit by bit, the highest cutoff that `budget` pages reach. If the sequence has
    # fewer pages, all of them are above the cutoff.
    cutoff64 = tl.full((), _ABSENT, tl.int64)
    step = tl.full((), 1 << 31, tl.int64)
    for _ in range(32):
        trial = (cutoff64 + step - 1).to(tl.int32)
        reach = _count_above(trial, scores, length, first, last, BLOCK)
        cutoff64 = tl.where(reach >= budget, cutoff64 + step, cutoff64)
        step >>= 1
    cutoff = cutoff64.to(tl.int32)

    ties_left = budget - _count_above(cutoff, scores, length, first, last, BLOCK)
    num_listed = tl.zeros((), tl.int32)
    for block in range(0, length, BLOCK):
        positions = block + tl.arange(0, BLOCK)
        ranks = _ranks(scores, positions, length, first, last)
        is_tied = (ranks == cutoff) & (positions < length)
        is_kept = (ranks > cutoff) | (is_tied & (tl.cumsum(is_tied.to(tl.int32)) <= ties_left))
        targets = num_listed + tl.cumsum(is_kept.to(tl.int32)) - 1
        tl.store(out + targets, tl.load(indices + positions, is_kept), is_kept)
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
