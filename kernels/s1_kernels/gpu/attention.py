"""Flash attention: causal over a page table at any group size, and unmasked for images."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from s1_kernels.gpu.common import PAGE, PATH_FIELDS, Tiling, chunk_path, chunk_rows, dot, padded
from s1_kernels.tables import StepTables

_STORE_ROWS = 16


def _tiling(q: Tensor) -> Tiling:
    """Query rows by keys. The keys of a tile never straddle pages."""
    if q.dtype == torch.float32:
        return Tiling(32, 16, 4, 1)
    if q.shape[-1] <= 64:
        return Tiling(64, 64, 4, 3)
    return Tiling(64, 64 if q.shape[-1] <= 128 else 32, 4, 2)


def _exp2_scale(dim: int) -> float:
    return dim**-0.5 * math.log2(math.e)


@triton.jit
def _store_pages(
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    chunks: tl.tensor,
    paths: tl.tensor,
    k_stride: int,
    v_stride: int,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    chunk, head = tl.program_id(0), tl.program_id(1)
    first_row, length = chunk_rows(chunks, chunk)
    if length == 0:
        return
    path, pages_before = chunk_path(chunks, chunk, paths)
    page = tl.load(path + pages_before * PATH_FIELDS).to(tl.int64)
    tokens = tl.program_id(2) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    channels = tl.arange(0, BLOCK_D)[None, :]
    real = (tokens < length) & (channels < DIM)
    rows, columns = first_row + tokens, head * DIM + channels
    target = ((page * tl.num_programs(1) + head) * PAGE + tokens) * DIM + channels
    tl.store(keys + target, tl.load(k + rows * k_stride + columns, real, 0.0), channels < DIM)
    tl.store(values + target, tl.load(v + rows * v_stride + columns, real, 0.0), channels < DIM)


def store_pages(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, tables: StepTables) -> None:
    _, heads, page, dim = keys.shape
    _store_pages[len(tables.chunks), heads, page // _STORE_ROWS](
        *(k, v, keys, values, tables.chunks, tables.paths, k.stride(0), v.stride(0)),
        *(dim, padded(dim), _STORE_ROWS),
    )


@triton.jit
def _absorb(
    scores: tl.tensor, v: tl.tensor, peak: tl.tensor, total: tl.tensor, acc: tl.tensor, scale: float
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Folds one tile of scores [M, N] and its values [N, D] into a running softmax."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    fade = tl.exp2(peak - new_peak)
    acc = dot(weights.to(v.dtype), v, acc * fade[:, None])
    return new_peak, total * fade + tl.sum(weights, 1), acc


# One binary serves dense and sparse tables, so a list of every page gives dense attention's bits.
@triton.jit(do_not_specialize=["paths_stride"])
def _paged_attention(
    q: tl.tensor,
    gate: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    last_queries: tl.tensor,
    chunks: tl.tensor,
    paths: tl.tensor,
    paths_stride: int,
    q_stride: int,
    gate_stride: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = KV_HEADS * GROUP * DIM
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    chunk = tl.num_programs(2) - 1 - tl.program_id(2)  # The longest paths start first.
    first_row, length = chunk_rows(chunks, chunk)
    if tile * BLOCK_M >= length * GROUP:
        return
    path, pages_before = chunk_path(chunks, chunk, paths + kv_head * paths_stride)

    # A tile's rows run through (token, head in the group) pairs, so no group size needs padding.
    pairs = tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    tokens = pairs // GROUP
    channels = tl.arange(0, BLOCK_D)[None, :]
    rows, columns = first_row + tokens, (kv_head * GROUP + pairs % GROUP) * DIM + channels
    real = (tokens < length) & (channels < DIM)
    queries = tl.load(q + rows * q_stride + columns, real, 0.0)
    if last_queries is not None:
        tl.store(last_queries + chunk * WIDTH + columns, queries, real & (tokens == length - 1))

    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    span = tl.arange(0, BLOCK_N)
    own_keys = tl.minimum(length, tl.cdiv((tile + 1) * BLOCK_M, GROUP))
    for start in range(0, pages_before * PAGE + own_keys, BLOCK_N):
        index = start // PAGE
        first_key = start - index * PAGE
        page = tl.load(path + index * PATH_FIELDS).to(tl.int64)
        filled = tl.load(path + index * PATH_FIELDS + 1)
        base = ((page * KV_HEADS + kv_head) * PAGE + first_key) * DIM
        offsets = span[:, None] * DIM + channels
        k = tl.load(keys + base + offsets, channels < DIM, 0.0)
        v = tl.load(values + base + offsets, channels < DIM, 0.0)
        limit = tl.where(index == pages_before, tokens + 1, filled) - first_key
        scores = tl.where(span[None, :] < limit, dot(queries, tl.trans(k)), float("-inf"))
        peak, total, acc = _absorb(scores, v, peak, total, acc, scale)

    acc /= total[:, None]
    if gate is not None:
        acc *= tl.sigmoid(tl.load(gate + rows * gate_stride + columns, real, 0.0).to(tl.float32))
    tl.store(out + rows * WIDTH + columns, acc, real)


def paged_attention(
    q: Tensor,
    gate: Tensor | None,
    keys: Tensor,
    values: Tensor,
    tables: StepTables,
    last_queries: Tensor | None = None,
) -> Tensor:
    _, kv_heads, page, dim = keys.shape
    group = q.shape[1] // kv_heads
    out = q.new_empty(q.shape)
    tile = _tiling(q)
    _paged_attention[triton.cdiv(page * group, tile.rows), kv_heads, len(tables.chunks)](
        *(q, gate, keys, values, out, last_queries, tables.chunks, tables.paths),
        tables.paths.stride(0) if tables.paths.ndim == 3 else 0,
        *(q.stride(0), 0 if gate is None else gate.stride(0), _exp2_scale(dim)),
        *(kv_heads, group, dim, padded(dim), tile.rows, tile.columns),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@triton.jit
def _mean_queries(
    q: tl.tensor,
    chunks: tl.tensor,
    out: tl.tensor,
    q_stride: int,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BY_SIGN: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    head, chunk = tl.program_id(1), tl.program_id(2)
    first_row, length = chunk_rows(chunks, chunk)
    tokens = tl.arange(0, PAGE)[:, None]
    channels = tl.program_id(0) * BLOCK_D + tl.arange(0, BLOCK_D)
    sources = q + (first_row + tokens) * q_stride + head * DIM + channels[None, :]
    rows = tl.load(sources, (tokens < length) & (channels[None, :] < DIM), 0.0).to(tl.float32)
    member = (head // GROUP * tl.num_programs(2) + chunk) * GROUP + head % GROUP
    if BY_SIGN:
        targets = out + member * 2 * DIM + channels
        tl.store(targets, tl.sum(tl.maximum(rows, 0.0), 0) / length, channels < DIM)
        tl.store(targets + DIM, tl.sum(tl.minimum(rows, 0.0), 0) / length, channels < DIM)
    else:
        tl.store(out + member * DIM + channels, tl.sum(rows, 0) / length, channels < DIM)


def mean_queries(q: Tensor, chunks: Tensor, kv_heads: int, by_sign: bool) -> Tensor:
    _, heads, dim = q.shape
    group, block = heads // kv_heads, min(128, padded(dim))
    out = q.new_empty(kv_heads, len(chunks), group, 2 * dim if by_sign else dim)
    _mean_queries[triton.cdiv(dim, block), heads, len(chunks)](
        q, chunks, out, q.stride(0), group, dim, by_sign, block
    )
    return out


@triton.jit
def _full_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    length_in_memory: tl.tensor,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    scale: float,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    length = tl.load(length_in_memory)
    first_row = tl.program_id(0).to(tl.int64) * BLOCK_M
    if first_row >= length:
        return
    rows = first_row + tl.arange(0, BLOCK_M)[:, None]
    channels = tl.arange(0, BLOCK_D)[None, :]
    columns = tl.program_id(1) * DIM + channels
    real = (rows < length) & (channels < DIM)
    queries = tl.load(q + rows * q_stride + columns, real, 0.0)

    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    span = tl.arange(0, BLOCK_N)
    k += span[:, None] * k_stride + columns
    v += span[:, None] * v_stride + columns
    # Only the last tile pays for a mask.
    whole_tiles = (length - 1) // BLOCK_N
    for _ in range(whole_tiles):
        scores = dot(queries, tl.trans(tl.load(k, channels < DIM, 0.0)))
        peak, total, acc = _absorb(scores, tl.load(v, channels < DIM, 0.0), peak, total, acc, scale)
        k += BLOCK_N * k_stride
        v += BLOCK_N * v_stride
    left = span < length - whole_tiles * BLOCK_N
    inside = left[:, None] & (channels < DIM)
    scores = tl.where(left[None, :], dot(queries, tl.trans(tl.load(k, inside, 0.0))), float("-inf"))
    peak, total, acc = _absorb(scores, tl.load(v, inside, 0.0), peak, total, acc, scale)
    tl.store(out + rows * (HEADS * DIM) + columns, acc / total[:, None], real)


def full_attention(q: Tensor, k: Tensor, v: Tensor, length: Tensor) -> Tensor:
    rows, heads, dim = q.shape
    out = q.new_empty(q.shape)
    tile = _tiling(q)
    _full_attention[triton.cdiv(rows, tile.rows), heads](
        *(q, k, v, out, length, q.stride(0), k.stride(0), v.stride(0), _exp2_scale(dim)),
        *(heads, dim, padded(dim), tile.rows, tile.columns),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
