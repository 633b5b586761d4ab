"""DeltaNet's causal convolution, fused with its silu and the unit norm of queries and keys."""

import triton
import triton.language as tl
from torch import Tensor

from s1_kernels import tables as layout
from s1_kernels.gpu.common import CHUNK_FIELDS, NO_SLOT, chunk_rows, padded, silu
from s1_kernels.tables import StepTables
from s1_kernels.twins.deltanet import L2_EPS

_TAPS = tl.constexpr(layout.CONV_TAPS)
_HISTORY = tl.constexpr(layout.CONV_HISTORY)
_SAVE_SLOT = tl.constexpr(layout.Chunk._fields.index("save_slot"))
_ROWS = 32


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
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """A chunk's inputs at `tokens` [T, 1]. Negative tokens reach into its history."""
    rows = first_row + tokens
    for back in tl.static_range(1, _TAPS):
        rows = tl.where(tokens == -back, tl.load(entry + CHUNK_FIELDS - back), rows)
    source = tl.where(rows < 0, tails + (-1 - rows) * CHANNELS, x + rows * x_stride)
    return tl.load(source + channels, mask, 0.0)


@triton.jit
def _causal_conv(
    x: tl.tensor,
    weight: tl.tensor,
    tails: tl.tensor,
    out: tl.tensor,
    chunks: tl.tensor,
    x_stride: int,
    eps: float,
    CHANNELS: tl.constexpr,
    UNIT_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    # Values need no norm, so they are simply cut into more blocks as wide as a key head.
    block, first_token, chunk = tl.program_id(0), tl.program_id(1) * BLOCK_T, tl.program_id(2)
    first_row, length = chunk_rows(chunks, chunk)
    if first_token >= length:
        return
    entry = chunks + chunk * CHUNK_FIELDS
    within = tl.arange(0, BLOCK_D)[None, :]
    channels = block * DIM + within
    inside = (within < DIM) & (channels < CHANNELS)
    tokens = first_token + tl.arange(0, BLOCK_T)[:, None]
    real = (tokens < length) & inside

    acc = tl.zeros((BLOCK_T, BLOCK_D), tl.float32)
    for tap in tl.static_range(_TAPS):
        seen = tokens + (tap - _HISTORY)
        inputs = _inputs(x, tails, entry, first_row, seen, channels, real, x_stride, CHANNELS)
        acc += inputs.to(tl.float32) * tl.load(weight + tap * CHANNELS + channels, inside, 0.0)
    acc = silu(acc)
    if block < UNIT_HEADS:
        acc *= tl.rsqrt(tl.sum(acc * acc, 1) + eps)[:, None]
    tl.store(out + (first_row + tokens) * CHANNELS + channels, acc, real)

    # No chunk of this step reads the slot that is written here: it takes those rows from `x`.
    slot = tl.load(entry + _SAVE_SLOT).to(tl.int64)
    if (slot != NO_SLOT) & (first_token == 0):
        kept = tl.arange(0, _TAPS)[:, None]
        wanted = (kept < _HISTORY) & inside
        last = length - _HISTORY + kept
        tail = _inputs(x, tails, entry, first_row, last, channels, wanted, x_stride, CHANNELS)
        tl.store(tails + (slot * _HISTORY + kept) * CHANNELS + channels, tail, wanted)


def causal_conv(
    x: Tensor, weight: Tensor, tails: Tensor, tables: StepTables, key_heads: int, key_dim: int
) -> Tensor:
    out = x.new_empty(x.shape)
    channels = x.shape[1]
    _causal_conv[triton.cdiv(channels, key_dim), layout.PAGE // _ROWS, len(tables.chunks)](
        *(x, weight, tails, out, tables.chunks, x.stride(0), L2_EPS),
        *(channels, 2 * key_heads, key_dim, padded(key_dim), _ROWS),
    )
    return out
