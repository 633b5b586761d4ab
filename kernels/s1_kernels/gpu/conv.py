"""DeltaNet's causal convolution, fused with its silu and the unit norm of queries and keys."""

import triton
import triton.language as tl
from torch import Tensor

from s1_kernels import tables as layout
from s1_kernels.gpu.common import (
    CHUNK_FIELDS,
    IS_HOPPER,
    NO_SLOT,
    PAGE,
    cdiv,
    chunk_rows,
    padded,
    silu,
)
from s1_kernels.gpu.overlap import await_inputs, stand_down
from s1_kernels.tables import StepTables
from s1_kernels.twins.deltanet import L2_EPS

_TAPS = tl.constexpr(layout.CONV_TAPS)
_HISTORY = tl.constexpr(layout.CONV_HISTORY)
_SAVE_SLOT = tl.constexpr(layout.Chunk._fields.index("save_slot"))
_RUNS, _RUN = 8, 4  # A thread takes a run of tokens, which share most of their inputs.
_CHUNKS_AT_ONCE = 8  # Enough to fill a card. Most of a table is unused, and needs no programs.


@triton.jit
def _inputs(
    x: tl.tensor,
    tails: tl.tensor,
    entry: tl.tensor,
    first_row: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    x_stride: int,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A chunk's inputs at `tokens` [T, 1]. Negative tokens reach into its history."""
    rows = first_row + tokens
    for back in tl.static_range(1, _TAPS):
        rows = tl.where(tokens == -back, tl.load(entry + CHUNK_FIELDS - back), rows)
    saved = tl.load(tails + (-1 - rows) * WIDTH + channels, mask & (rows < 0), 0.0)
    return tl.where(
        rows < 0, saved, tl.load(x + rows * x_stride + channels, mask & (rows >= 0), 0.0)
    )


@triton.jit(do_not_specialize=["num_chunks"])
def _causal_conv(
    x: tl.tensor,
    weight: tl.tensor,
    tails: tl.tensor,
    out: tl.tensor,
    chunks: tl.tensor,
    num_chunks: int,
    x_stride: int,
    eps: float,
    WIDTH: tl.constexpr,
    UNIT_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    # Values need no norm, so they are simply cut into more blocks as wide as a key head.
    block, first_token, chunk = tl.program_id(0), tl.program_id(1) * RUNS * RUN, tl.program_id(2)
    first_row, length = chunk_rows(chunks, chunk)
    if length == 0:
        stand_down()
        return
    within = tl.arange(0, BLOCK_D)[None, :]
    channels = block * DIM + within
    inside = (within < DIM) & (channels < WIDTH)
    starts = first_token + RUN * tl.arange(0, RUNS)[:, None]
    taps = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(_TAPS):
        # The mask gives them the inputs' shape, and with it their layout.
        taps += (tl.load(weight + tap * WIDTH + channels, inside & (starts < PAGE), 0.0),)
    await_inputs()

    while length > 0:
        entry = chunks + chunk * CHUNK_FIELDS
        slot = tl.load(entry + _SAVE_SLOT).to(tl.int64)
        window = ()  # type: tuple[tl.tensor, ...]
        for step in tl.static_range(-_HISTORY, RUN):
            seen = starts + step
            real = (seen < length) & inside
            if step < 0:
                inputs = _inputs(x, tails, entry, first_row, seen, channels, real, x_stride, WIDTH)
            else:
                inputs = tl.load(x + (first_row + seen) * x_stride + channels, real, 0.0)
            window += (inputs,)

        for step in tl.static_range(RUN):
            acc = window[step].to(tl.float32) * taps[0]
            for tap in tl.static_range(1, _TAPS):
                acc = tl.fma(window[step + tap].to(tl.float32), taps[tap], acc)
            acc = silu(acc)
            if block < UNIT_HEADS:
                acc *= tl.rsqrt(tl.sum(acc * acc, 1) + eps)[:, None]
            tokens = starts + step
            tl.store(out + (first_row + tokens) * WIDTH + channels, acc, (tokens < length) & inside)

        # No chunk of this step reads the slot that is written here: it takes those rows from `x`.
        if (slot != NO_SLOT) & (first_token == 0):
            kept = tl.arange(0, _TAPS)[:, None]
            wanted = (kept < _HISTORY) & inside
            last = length - _HISTORY + kept
            tail = _inputs(x, tails, entry, first_row, last, channels, wanted, x_stride, WIDTH)
            tl.store(tails + (slot * _HISTORY + kept) * WIDTH + channels, tail, wanted)

        chunk += tl.num_programs(2)
        first_row, length = chunk_rows(chunks, tl.minimum(chunk, num_chunks - 1))
        length = tl.where(chunk < num_chunks, length, 0)


def causal_conv(
    x: Tensor, weight: Tensor, tails: Tensor, tables: StepTables, key_heads: int, key_dim: int
) -> Tensor:
    out = x.new_empty(x.shape)
    channels = x.shape[1]
    parts, at_once = layout.PAGE // (_RUNS * _RUN), min(len(tables.chunks), _CHUNKS_AT_ONCE)
    _causal_conv[cdiv(channels, key_dim), parts, at_once](
        *(x, weight, tails, out, tables.chunks, len(tables.chunks), x.stride(0), L2_EPS),
        *(channels, 2 * key_heads, key_dim, padded(key_dim), _RUNS, _RUN),
        launch_pdl=IS_HOPPER,
    )
    return out
