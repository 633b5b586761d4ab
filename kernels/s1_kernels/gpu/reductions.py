"""The indexer's reductions: within a tile, over a page's keys, and a softmax over a sequence.

Only block sizes are padded to a power of two. Loads and stores are masked, padding takes the
reduction's identity, and strides and a mean's divisor use the real extent.
"""

import triton
import triton.language as tl
from torch import Tensor

from s1_kernels.gpu.common import cdiv, entries_between, next_power_of_2
from s1_kernels.twins.indexer import Reduction

_TILE = 2048  # A program of four warps handles this many elements at once.


@triton.jit
def _reduce_strided(
    firsts: tl.tensor,
    is_real: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    REDUCTION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """For each pointer of `firsts`, reduces `count` values that start there, STRIDE apart."""
    IS_EXTREME: tl.constexpr = REDUCTION == "max" or REDUCTION == "min"
    SIGN: tl.constexpr = -1.0 if REDUCTION == "min" else 1.0
    acc = tl.full((firsts.shape[0], BLOCK), float("-inf") if IS_EXTREME else 0.0, tl.float32)
    for start in range(0, count, BLOCK):
        steps = start + tl.arange(0, BLOCK)[None, :].to(tl.int64)
        inside = is_real[:, None] & (steps < count)
        x = tl.load(firsts[:, None] + steps * STRIDE, inside, 0.0).to(tl.float32)
        if IS_EXTREME:
            acc = tl.where(inside & ((SIGN * x > acc) | (x != x)), SIGN * x, acc)
        else:
            acc += x * x if REDUCTION == "l2" else x
    if IS_EXTREME:  # `tl.max` would drop a NaN, which PyTorch keeps.
        result = SIGN * tl.max(acc, 1) + tl.sum(tl.where(acc != acc, acc, 0.0), 1)
    elif REDUCTION == "l2":
        result = tl.sqrt(tl.sum(acc, 1))
    elif REDUCTION == "mean":
        result = tl.sum(acc, 1) / count
    else:
        result = tl.sum(acc, 1)
    return result


@triton.jit(do_not_specialize=["num_entries", "num_sequences"])
def _reduce(
    x: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    num_entries: int,
    num_sequences: int,
    KEPT: tl.constexpr,
    KEPT_STRIDE: tl.constexpr,
    REDUCED: tl.constexpr,
    REDUCED_STRIDE: tl.constexpr,
    REDUCTION: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_REDUCED: tl.constexpr,
) -> None:
    start, end = entries_between(offsets, 0, num_sequences, num_entries)
    outputs = tl.program_id(0).to(tl.int64) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    entries = outputs // KEPT
    is_real = (entries >= start) & (entries < end)
    firsts = x + entries * (KEPT * REDUCED) + outputs % KEPT * KEPT_STRIDE
    result = _reduce_strided(firsts, is_real, REDUCED, REDUCED_STRIDE, REDUCTION, BLOCK_REDUCED)
    tl.store(out + outputs, result, is_real)


def reduce_rr(x: Tensor, offsets: Tensor, axis: int, reduction: Reduction, out: Tensor) -> Tensor:
    _, height, width = x.shape
    kept, reduced = ((width, 1), (height, width)) if axis == 1 else ((height, width), (width, 1))
    block = min(next_power_of_2(reduced[0]), 16 if axis == 1 else 256)
    _reduce[(cdiv(out.numel(), _TILE // block),)](
        *(x, offsets, out, len(x), len(offsets) - 1),
        *(*kept, *reduced, reduction, _TILE // block, block),
    )
    return out


@triton.jit(do_not_specialize=["num_pages"])
def _summarize(
    pages: tl.tensor,
    indices: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    num_pages: int,
    out_stride: int,
    PAGE_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    REDUCTION: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    page = tl.load(indices + tl.program_id(0)).to(tl.int64)
    length = tl.minimum(tl.load(lengths + tl.program_id(0)), KEYS)
    if (length <= 0) | (page < 0) | (page >= num_pages):
        return
    channels = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    firsts = pages + page * PAGE_STRIDE + channels
    summary = _reduce_strided(firsts, channels < DIM, length, KEY_STRIDE, REDUCTION, BLOCK_K)
    tl.store(out + page * out_stride + channels, summary, channels < DIM)


def summarize_pages(
    pages: Tensor, indices: Tensor, lengths: Tensor, reduction: Reduction, out: Tensor
) -> Tensor:
    num_pages, keys, dim = pages.shape
    block_d = 64
    _summarize[len(indices), cdiv(dim, block_d)](
        *(pages, indices, lengths, out, num_pages, out.stride(0)),
        *(*pages.stride()[:2], keys, dim, reduction, block_d, _TILE // block_d),
    )
    return out


@triton.jit(do_not_specialize=["num_entries", "reserved_first", "reserved_last"])
def _softmax(
    x: tl.tensor,
    offsets: tl.tensor,
    num_entries: int,
    scale: float,
    reserved_first: int,
    reserved_last: int,
    WIDTH: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    start, end = entries_between(offsets, tl.program_id(0), tl.program_id(0) + 1, num_entries)
    start, end = start + reserved_first, end - reserved_last
    if start >= end:
        return
    entries = tl.arange(0, BLOCK_S)[:, None].to(tl.int64)
    columns = tl.program_id(1) * BLOCK_W + tl.arange(0, BLOCK_W)[None, :]

    # Each thread keeps its own online softmax, so the loop needs no exchange between threads.
    peaks = tl.full((BLOCK_S, BLOCK_W), float("-inf"), tl.float32)
    totals = tl.zeros((BLOCK_S, BLOCK_W), tl.float32)
    for block in range(start, end, BLOCK_S):
        inside = (block + entries < end) & (columns < WIDTH)
        values = tl.load(x + (block + entries) * WIDTH + columns, inside, 0.0).to(tl.float32)
        scores = tl.where(inside, values * scale, float("-inf"))
        new_peaks = tl.maximum(peaks, scores)
        shift = tl.where(new_peaks == float("-inf"), 0.0, new_peaks)
        peaks, totals = new_peaks, totals * tl.exp(peaks - shift) + tl.exp(scores - shift)
    peak = tl.where(columns < WIDTH, tl.max(peaks, 0)[None, :], 0.0)
    total = tl.where(columns < WIDTH, tl.sum(totals * tl.exp(peaks - peak), 0)[None, :], 1.0)

    tl.debug_barrier()  # Every read of the first pass comes before any write.
    for block in range(start, end, BLOCK_S):
        inside = (block + entries < end) & (columns < WIDTH)
        pointers = x + (block + entries) * WIDTH + columns
        scores = tl.where(inside, tl.load(pointers, inside, 0.0).to(tl.float32) * scale, peak)
        tl.store(pointers, tl.exp(scores - peak) / total, inside)


def softmax_inplace_r(x: Tensor, offsets: Tensor, scale: float, first: int, last: int) -> Tensor:
    width = x.shape[1] * x.shape[2]
    block_w = min(64, next_power_of_2(width))
    _softmax[len(offsets) - 1, cdiv(width, block_w)](
        *(x, offsets, len(x), scale, first, last, width, _TILE // block_w, block_w), num_warps=8
    )
    return x
