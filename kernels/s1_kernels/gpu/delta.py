"""The chunked gated delta rule with carried state.

Whatever does not need the state is done first, for all chunks at once: two PAGE x PAGE matrices
for each chunk and head. The scan then visits a segment's chunks in order, with the state in
registers. With d the decay from the chunk's start:

    writes = solve @ (v - d * (k @ state))
    out    = d * (q @ state) + mix @ writes
    state  = d[-1] * state + k.T @ (d[-1] / d * writes)

The scan works on the transposes, so that each product's left operand is already in registers. The
other way round, Triton 3.6's assembler miscompiles it for Hopper at several tile sizes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from s1_kernels import tables as layout
from s1_kernels.gpu.common import NO_SLOT, PAGE, chunk_rows, dot, padded
from s1_kernels.tables import StepTables

_SCAN_FIELDS = tl.constexpr(len(layout.Scan._fields))
_DOUBLINGS = tl.constexpr(layout.PAGE.bit_length() - 1)


@triton.jit
def _invert_unit_lower(below: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """The inverse of I + `below`, which is strictly lower triangular, by products alone.

    With the diagonal blocks of one size inverted in X, those of twice the size are X - X C X, where
    C holds the corners that join them. Unlike a power series, this has no large terms that cancel.
    """
    i, j = tl.arange(0, PAGE)[:, None], tl.arange(0, PAGE)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -below, 0.0))
    for level in range(1, _DOUBLINGS):
        corners = tl.where((i ^ j) >> level == 1, -below, 0.0).to(OPERAND)
        blocks = inverse.to(OPERAND)
        inverse = dot(dot(blocks, corners).to(OPERAND), blocks, inverse)
    return inverse


@triton.jit
def _prepare_chunks(
    q: tl.tensor,
    k: tl.tensor,
    gates: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    solves: tl.tensor,
    mixes: tl.tensor,
    log_decays: tl.tensor,
    chunks: tl.tensor,
    q_stride: int,
    k_stride: int,
    gates_stride: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    head, chunk = tl.program_id(0), tl.program_id(1)
    first_row, length = chunk_rows(chunks, chunk)
    if length == 0:
        return
    tokens = tl.arange(0, PAGE)
    rows, real = first_row + tokens, tokens < length

    # Rows past the end neither decay nor write, so the last row's totals are the chunk's.
    gate = gates + rows * gates_stride + head
    beta = tl.where(real, tl.sigmoid(tl.load(gate, real, 0.0).to(tl.float32)), 0.0)
    a = tl.load(gate + HEADS, real, 0.0).to(tl.float32) + tl.load(decay_bias + head)
    # 1 + small loses small's low bits; the ratio puts them back, as log1p would.
    small = tl.exp(-tl.abs(a))
    kept = (1.0 + small) - 1.0
    log1p = tl.where(kept == 0.0, small, tl.log(1.0 + small) * small / tl.maximum(kept, 1e-30))
    softplus = tl.maximum(a, 0.0) + log1p
    total = tl.cumsum(tl.where(real, -tl.load(decay_rate + head) * softplus, 0.0), 0)
    i, j = tokens[:, None], tokens[None, :]
    between = tl.exp(tl.where(i >= j, total[:, None] - total[None, :], float("-inf")))

    channels = tl.arange(0, BLOCK_K)[None, :]
    columns, inside = head // GROUP * KEY_DIM + channels, real[:, None] & (channels < KEY_DIM)
    keys = tl.load(k + rows[:, None] * k_stride + columns, inside, 0.0)
    queries = tl.load(q + rows[:, None] * q_stride + columns, inside, 0.0)
    tile = (chunk.to(tl.int64) * HEADS + head) * PAGE
    tl.store(log_decays + tile + tokens, total)
    tl.store(mixes + (tile + i) * PAGE + j, dot(queries, tl.trans(keys)) * between)
    below = tl.where(i > j, dot(keys, tl.trans(keys)) * between * beta[:, None], 0.0)
    tl.store(solves + (tile + i) * PAGE + j, _invert_unit_lower(below, OPERAND) * beta[None, :])


@triton.jit
def _scan_chunks(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    solves: tl.tensor,
    mixes: tl.tensor,
    log_decays: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    scans: tl.tensor,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    scale: float,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    entry = scans + tl.program_id(2) * _SCAN_FIELDS
    first_row, length = tl.load(entry).to(tl.int64), tl.load(entry + 1)
    if length == 0:
        return
    first_chunk = tl.load(entry + 2).to(tl.int64)
    from_slot, to_slot = tl.load(entry + 3).to(tl.int64), tl.load(entry + 4).to(tl.int64)

    key_channels = tl.arange(0, BLOCK_K)[None, :]
    value_channels = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    key_columns = head // GROUP * KEY_DIM + key_channels
    value_columns = head * VALUE_DIM + value_channels
    cells = value_columns * KEY_DIM + key_channels
    in_state = (key_channels < KEY_DIM) & (value_channels < VALUE_DIM)
    state = tl.load(states + from_slot * (HEADS * VALUE_DIM * KEY_DIM) + cells, in_state, 0.0)

    i, j = tl.arange(0, PAGE)[:, None], tl.arange(0, PAGE)[None, :]
    for chunk in range(tl.cdiv(length, PAGE)):
        row, left = first_row + chunk * PAGE, length - chunk * PAGE
        real_keys = (i < left) & (key_channels < KEY_DIM)  # [PAGE, BLOCK_K]
        real_values = (j < left) & (value_channels < VALUE_DIM)  # [BLOCK_V, PAGE]
        tile = ((first_chunk + chunk) * HEADS + head) * PAGE
        keys = tl.load(k + (row + i) * k_stride + key_columns, real_keys, 0.0)
        queries = tl.load(q + (row + i) * q_stride + key_columns, real_keys, 0.0)
        values = tl.load(v + (row + j) * v_stride + value_columns, real_values, 0.0)
        total = tl.load(log_decays + tile + j)
        last = tl.load(log_decays + tile + PAGE - 1)

        rounded = state.to(keys.dtype)
        decay = tl.exp(total)
        read = decay * dot(rounded, tl.trans(queries))
        errors = (values - decay * dot(rounded, tl.trans(keys))).to(keys.dtype)
        writes = dot(errors, tl.load(solves + (tile + j) * PAGE + i))
        read = dot(writes.to(keys.dtype), tl.load(mixes + (tile + j) * PAGE + i), read)
        tl.store(out + (row + j) * (HEADS * VALUE_DIM) + value_columns, read * scale, real_values)
        faded = (tl.exp(last - total) * writes).to(keys.dtype)
        state = dot(faded, keys, state * tl.exp(last))

    if to_slot != NO_SLOT:
        tl.store(states + to_slot * (HEADS * VALUE_DIM * KEY_DIM) + cells, state, in_state)


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Tensor,
    decay_rate: Tensor,
    decay_bias: Tensor,
    states: Tensor,
    tables: StepTables,
) -> Tensor:
    _, heads, value_dim, key_dim = states.shape
    group = heads // k.shape[1]
    num_chunks = len(tables.chunks)
    solves = v.new_empty(num_chunks, heads, layout.PAGE, layout.PAGE)
    mixes = torch.empty_like(solves)
    log_decays = states.new_empty(num_chunks, heads, layout.PAGE)
    # No entry of the inverse exceeds 1, so fp16 is safe for it, and eight times finer than bf16.
    operand = tl.float32 if v.dtype == torch.float32 else tl.float16
    block_v, warps, stages = (16, 8, 1) if v.dtype == torch.float32 else (64, 4, 2)
    _prepare_chunks[heads, num_chunks](
        *(q, k, gates, decay_rate, decay_bias, solves, mixes, log_decays, tables.chunks),
        *(q.stride(0), k.stride(0), gates.stride(0)),
        *(heads, group, key_dim, padded(key_dim), operand),
        num_warps=warps,
    )
    out = v.new_empty(v.shape)
    for scans in tables.scans:
        _scan_chunks[triton.cdiv(value_dim, block_v), heads, len(scans)](
            *(q, k, v, solves, mixes, log_decays, states, out, scans),
            *(q.stride(0), k.stride(0), v.stride(0), key_dim**-0.5),
            *(heads, group, key_dim, value_dim, padded(key_dim), block_v),
            num_warps=warps,
            num_stages=stages,
        )
    return out
