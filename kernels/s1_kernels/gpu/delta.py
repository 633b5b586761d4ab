"""The chunked gated delta rule, which continues from a saved recurrent state.

The work that does not need the state runs first, for all chunks in parallel. It gives two PAGE x
PAGE matrices, `solve` and `mix`, for each chunk and head. The scan then visits a segment's chunks
in order, with the state in registers. With d the decay since the chunk's start, it computes:

    writes = solve @ (v - d * (k @ state))
    out    = d * scale * (q @ state) + mix @ writes
    state  = d[-1] * state + k.T @ (d[-1] / d * writes)

The scan works on the transposes, so that each matmul's left operand is already in registers.
Triton 3.6's assembler miscompiles the untransposed form for Hopper at several tile sizes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from s1_kernels.gpu.common import (
    CHUNK_FIELDS,
    IS_HOPPER,
    LOG2_E,
    NO_SLOT,
    PAGE,
    SAVE_SLOT,
    cdiv,
    chunk_rows,
    dot,
    padded,
    sigmoid,
)
from s1_kernels.gpu.pdl import pdl_skip, pdl_wait, prefetch
from s1_kernels.gpu.tiles import load_tile, store_tile, tiles
from s1_kernels.tables import Chunk, Scan, StepTables

_SCAN_FIELDS = tl.constexpr(len(Scan._fields))
_NEXT_RUN = tl.constexpr(Chunk._fields.index("next_run"))
# This many scans fill a GPU. Programs loop over the rest, so unused entries cost no programs.
_SCANS_AT_ONCE = 8
# Up to this many scans finish sooner in one serial launch than with a launch for each wave.
_MAX_SERIAL_SCANS = 4
_HALF_STAGES = 3 if IS_HOPPER else 2
# The second wave is mostly questions, of a chunk or two. They gain nothing from a deep pipeline,
# and with this many stages two programs share an SM on Hopper, and hide each other's first loads.
_SECOND_WAVE_STAGES = 2
_DOUBLINGS = tl.constexpr(PAGE.value.bit_length() - 1)


@triton.jit
def _invert_unit_lower(below: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """Inverts I + `below`, where `below` is strictly lower triangular, using only matmuls.

    If X inverts the diagonal blocks of one size, a block of twice that size lacks only its lower
    left corner, which is that part of -X `below` X. Unlike a power series, this has no large terms
    that cancel.
    """
    i, j = tl.arange(0, PAGE)[:, None], tl.arange(0, PAGE)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i >> 1 == j >> 1, -below, 0.0))
    negated = (-below).to(OPERAND)
    # Unrolling makes the masks constants, but unrolled fp32 matmuls take too long to compile.
    UNROLL: tl.constexpr = 1 if OPERAND.is_fp32() else _DOUBLINGS - 1
    for level in tl.range(1, _DOUBLINGS, loop_unroll_factor=UNROLL):
        blocks = inverse.to(OPERAND)
        corners = dot(dot(blocks, negated).to(OPERAND), blocks)
        inverse = tl.where((i >> level) ^ (j >> level) == 1, corners, inverse)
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
    scale: float,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    head, chunk = tl.program_id(0), tl.program_id(1)
    first_row, length = chunk_rows(chunks, chunk)
    if length == 0:
        pdl_skip()
        return
    rate, bias = tl.load(decay_rate + head), tl.load(decay_bias + head)
    pdl_wait()
    tokens = tl.arange(0, PAGE)
    real = tokens < length
    gate = gates + (first_row + tokens) * gates_stride + head
    b, a = tl.load(gate, real, 0.0).to(tl.float32), tl.load(gate + HEADS, real, 0.0) + bias
    i, j = tokens[:, None], tokens[None, :]
    channels = tl.arange(0, BLOCK_K)[None, :]
    inside = (i < length) & (channels < KEY_DIM)
    k += first_row * k_stride + head // GROUP * KEY_DIM
    q += first_row * q_stride + head // GROUP * KEY_DIM
    keys = tl.load(k + i.to(tl.int64) * k_stride + channels, inside, 0.0)
    queries = tl.load(q + i.to(tl.int64) * q_stride + channels, inside, 0.0)

    # Rows past the end neither decay nor write, so the last row's totals are the chunk's.
    beta = tl.where(real, sigmoid(b), 0.0)
    # Adding 1 drops the low bits of `small`, and the ratio corrects for that, as log1p would.
    small = tl.exp(-tl.abs(a))
    kept = (1.0 + small) - 1.0
    log1p = tl.where(kept == 0.0, small, tl.log(1.0 + small) * small / tl.maximum(kept, 1e-30))
    softplus = tl.maximum(a, 0.0) + log1p
    total = tl.cumsum(tl.where(real, -rate * LOG2_E * softplus, 0.0), 0)  # This is log2(d).
    decays = tl.exp2(tl.where(i >= j, total[:, None] - total[None, :], float("-inf")))

    tile = (chunk.to(tl.int64) * HEADS + head) * PAGE
    tl.store(log_decays + tile + tokens, total)
    cells = i * PAGE + j
    tl.store(mixes + tile * PAGE + cells, dot(queries, tl.trans(keys)) * decays * scale)
    below = tl.where(i > j, dot(keys, tl.trans(keys)) * decays * beta[:, None], 0.0)
    tl.store(solves + tile * PAGE + cells, _invert_unit_lower(below, OPERAND) * beta[None, :])


@triton.jit
def _read_scan(scans: tl.tensor, index: tl.tensor, num_scans: int) -> tuple[tl.tensor, ...]:
    """Loads the fields of a `Scan`, with an int64 slot. Past the table's end they are all zero."""
    entry, exists = scans + index * _SCAN_FIELDS, index < num_scans
    return (
        tl.load(entry, exists, 0),
        tl.load(entry + 1, exists, 0),
        tl.load(entry + 2, exists, 0),
        tl.load(entry + 3, exists, 0).to(tl.int64),
    )


@triton.jit(do_not_specialize=["num_scans", "num_waves"], do_not_specialize_on_alignment=["scans"])
def _scan_chunks(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    solves: tl.tensor,
    mixes: tl.tensor,
    log_decays: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    chunks: tl.tensor,
    scans: tl.tensor,
    num_scans: int,
    num_waves: int,
    scale: float,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """If `num_waves` > 1, the grid's last axis must be 1, so that parents run before children."""
    SLOT: tl.constexpr = HEADS * VALUE_DIM * KEY_DIM
    first_value, head, index = tl.program_id(0) * BLOCK_V, tl.program_id(1), tl.program_id(2)
    first_row, length, first_chunk, from_slot = _read_scan(scans, index, num_scans)
    if length == 0:
        pdl_skip()
        return
    states += (head * VALUE_DIM + first_value) * KEY_DIM
    i, j = tl.arange(0, BLOCK_V)[:, None], tl.arange(0, BLOCK_K)[None, :]
    cells, in_state = i * KEY_DIM + j, (i < VALUE_DIM - first_value) & (j < KEY_DIM)
    prefetch(states + from_slot * SLOT, (VALUE_DIM - first_value) * KEY_DIM, BLOCK_V * BLOCK_K)
    pdl_wait()

    state = tl.load(states + from_slot * SLOT + cells, in_state, 0.0)
    while length > 0:  # Each turn takes one run of a scan.
        last_chunk = chunks + (first_chunk + tl.cdiv(length, PAGE) - 1) * CHUNK_FIELDS
        to_slot, next_run = tl.load(last_chunk + SAVE_SLOT), tl.load(last_chunk + _NEXT_RUN)
        for chunk in range(tl.cdiv(length, PAGE)):
            row, left = first_row + chunk * PAGE, tl.minimum(length - chunk * PAGE, PAGE)
            tile = (first_chunk + chunk) * HEADS + head
            keys = load_tile(k, (row, head // GROUP, 0), (PAGE, 1, BLOCK_K), left)
            queries = load_tile(q, (row, head // GROUP, 0), (PAGE, 1, BLOCK_K), left)
            values = load_tile(v, (row, head, first_value), (PAGE, 1, BLOCK_V), left)
            total = tl.load(log_decays + tile * PAGE + tl.arange(0, PAGE)[None, :])
            last = tl.load(log_decays + tile * PAGE + PAGE - 1)

            rounded, decay = state.to(keys.dtype), tl.exp2(total)
            errors = tl.trans(values) - decay * dot(rounded, tl.trans(keys))
            read = decay * scale * dot(rounded, tl.trans(queries))
            solve = load_tile(solves, (tile, 0, 0), (1, PAGE, PAGE))
            writes = dot(errors.to(keys.dtype), tl.trans(solve))
            mix = load_tile(mixes, (tile, 0, 0), (1, PAGE, PAGE))
            read = dot(writes.to(keys.dtype), tl.trans(mix), read)
            store_tile(out, (row, head, first_value), (PAGE, 1, BLOCK_V), tl.trans(read), left)
            faded = (tl.exp2(last - total) * writes).to(keys.dtype)
            state = dot(faded, keys, state * tl.exp2(last))

        if to_slot != NO_SLOT:
            tl.store(states + to_slot.to(tl.int64) * SLOT + cells, state, in_state)
        has_ended = next_run == 0
        index += tl.where(has_ended, tl.num_programs(2), 0)
        if (num_waves > 1) & (_read_scan(scans, index, num_scans)[1] == 0):
            tl.debug_barrier()  # The next wave reads the states that this program has written.
            scans, index, num_waves = scans + num_scans * _SCAN_FIELDS, 0, num_waves - 1
        scan_row, scan_length, scan_chunk, from_slot = _read_scan(scans, index, num_scans)
        first_row = tl.where(has_ended, scan_row, first_row + length)
        first_chunk = tl.where(has_ended, scan_chunk, first_chunk + length // PAGE)
        length = tl.where(has_ended, scan_length, next_run)
        if has_ended & (length > 0) & (from_slot != to_slot):
            state = tl.load(states + from_slot * SLOT + cells, in_state, 0.0)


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
    num_chunks, scale = len(tables.chunks), key_dim**-0.5
    solves = v.new_empty(num_chunks * heads, PAGE.value, PAGE.value)
    mixes = torch.empty_like(solves)
    log_decays = states.new_empty(num_chunks, heads, PAGE.value)
    # No entry of the inverse exceeds 1, so fp16 is safe, and it is eight times finer than bf16.
    operand = tl.float32 if v.dtype == torch.float32 else tl.float16
    block_v, warps, stages = (16, 8, 1) if v.dtype == torch.float32 else (64, 4, _HALF_STAGES)
    _prepare_chunks[heads, num_chunks](
        *(q, k, gates, decay_rate, decay_bias, solves, mixes, log_decays, tables.chunks),
        *(q.stride(0), k.stride(0), gates.stride(0), scale),
        *(heads, group, key_dim, padded(key_dim), operand),
        num_warps=warps,
        launch_pdl=IS_HOPPER,
    )
    out = v.new_empty(v.shape)
    by_key, by_value = (PAGE.value, 1, padded(key_dim)), (PAGE.value, 1, block_v)
    inputs = [tiles(x, by_key, ragged=True) for x in (q, k)]
    values, outputs = (tiles(x, by_value, ragged=True) for x in (v, out))
    squares = [tiles(square, (1, PAGE.value, PAGE.value)) for square in (solves, mixes)]
    num_waves, num_scans, _ = tables.scans.shape
    is_serial = num_scans <= _MAX_SERIAL_SCANS
    at_once = 1 if is_serial else min(num_scans, _SCANS_AT_ONCE)
    for wave, scans in enumerate(tables.scans.split(num_waves if is_serial else 1)):
        _scan_chunks[cdiv(value_dim, block_v), heads, at_once](
            *(*inputs, values, *squares, log_decays, states, outputs),
            *(tables.chunks, scans, num_scans, len(scans), scale),
            *(heads, group, key_dim, value_dim, padded(key_dim), block_v),
            num_warps=warps,
            num_stages=min(stages, _SECOND_WAVE_STAGES) if wave else stages,
            launch_pdl=IS_HOPPER,
        )
    return out
