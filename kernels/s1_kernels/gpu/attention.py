"""Flash attention, causal over a paged KV cache at any GQA group size, or unmasked for images."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from s1_kernels.gpu.common import (
    IS_HOPPER,
    LOG2_E,
    PAGE,
    PATH_FIELDS,
    cdiv,
    chunk_path,
    chunk_rows,
    dot,
    padded,
    sigmoid,
)
from s1_kernels.gpu.pdl import pdl_skip, pdl_wait
from s1_kernels.gpu.tiles import load_tile, store_tile, tiles
from s1_kernels.tables import StepTables


class Tiling(NamedTuple):
    queries: int
    keys: int  # This divides PAGE, so a tile of keys never straddles two pages.
    warps: int
    stages: int


def _tiling(q: Tensor) -> Tiling:
    if q.dtype == torch.float32:
        return Tiling(32, 16, 4, 1)
    if q.shape[-1] <= (256 if IS_HOPPER else 64):
        return Tiling(64, 64, 4, 3)
    return Tiling(64, 64 if q.shape[-1] <= 128 else 32, 4, 2)


def _exp2_scale(dim: int) -> float:
    return dim**-0.5 * LOG2_E.value


@triton.jit
def _online_softmax(
    scores: tl.tensor,
    v: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    scale: float,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds one tile of scores [M, N] and its values [N, D] to an online softmax."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    acc = dot(weights.to(v.dtype), v, acc * rescale[:, None])
    return new_max, row_sum * rescale + tl.sum(weights, 1), acc


# One binary serves dense and sparse page tables, so selecting every page is bit-equal to dense.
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
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    first_token, head = tl.program_id(0) * BLOCK_M, tl.program_id(1)
    chunk = tl.num_programs(2) - 1 - tl.program_id(2)  # The longest contexts start first.
    first_row, length = chunk_rows(chunks, chunk)
    if first_token >= length:
        pdl_skip()
        return
    kv_head = head // GROUP
    path, pages_before = chunk_path(chunks, chunk, paths + kv_head * paths_stride)
    pdl_wait()
    page = tl.load(path)
    tokens, channels = first_token + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    mask = (tokens < length) & (channels < DIM)
    # Queries are loaded through pointers, because Triton would keep a TMA tile in scarce registers.
    q += first_row * q_stride + head * DIM
    queries = tl.load(q + tokens.to(tl.int64) * q_stride + channels, mask, 0.0)
    if last_queries is not None:
        last_queries += (chunk * KV_HEADS * GROUP + head) * DIM
        tl.store(last_queries + 0 * tokens + channels, queries, mask & (tokens == length - 1))

    row_max = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    span, count = tl.arange(0, BLOCK_N)[None, :], tl.minimum(length - first_token, BLOCK_M)
    for start in range(0, pages_before * PAGE + first_token + count, BLOCK_N):
        index = start // PAGE
        first_key = start - index * PAGE
        k = load_tile(keys, (page * KV_HEADS + kv_head, first_key, 0), (1, BLOCK_N, BLOCK_D))
        v = load_tile(values, (page * KV_HEADS + kv_head, first_key, 0), (1, BLOCK_N, BLOCK_D))
        # The page is read one iteration ahead, or its load would use up a stage of the pipeline.
        page = tl.load(path + tl.minimum((start + BLOCK_N) // PAGE, pages_before) * PATH_FIELDS)
        filled = tl.load(path + index * PATH_FIELDS + 1)
        limit = tl.where(index == pages_before, tokens + 1, filled) - first_key
        scores = tl.where(span < limit, dot(queries, tl.trans(k)), float("-inf"))
        row_max, row_sum, acc = _online_softmax(scores, v, row_max, row_sum, acc, scale)

    acc *= (1 / row_sum)[:, None]
    corner = first_row + first_token, head, 0
    if gate is not None:
        acc *= sigmoid(load_tile(gate, corner, (BLOCK_M, 1, BLOCK_D), count).to(tl.float32))
    store_tile(out, corner, (BLOCK_M, 1, BLOCK_D), acc, count)


def paged_attention(
    q: Tensor,
    gate: Tensor | None,
    keys: Tensor,
    values: Tensor,
    tables: StepTables,
    last_queries: Tensor | None = None,
) -> Tensor:
    heads, (_, kv_heads, page, dim) = q.shape[1], keys.shape
    out = q.new_empty(q.shape)
    tile = _tiling(q)
    by_row, by_key = (tile.queries, 1, padded(dim)), (1, tile.keys, padded(dim))
    _paged_attention[page // tile.queries, heads, len(tables.chunks)](
        *(q, None if gate is None else tiles(gate, by_row, ragged=True)),
        *(tiles(pool.flatten(0, 1), by_key) for pool in (keys, values)),
        *(tiles(out, by_row, ragged=True), last_queries, tables.chunks, tables.paths),
        tables.paths.stride(0) if tables.paths.ndim == 3 else 0,
        *(q.stride(0), _exp2_scale(dim), kv_heads, heads // kv_heads, dim),
        *(padded(dim), tile.queries, tile.keys),
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=IS_HOPPER,
    )
    return out


@triton.jit
def _full_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    length_pointer: tl.tensor,
    q_stride: int,
    scale: float,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    length = tl.load(length_pointer)
    first_row, head = tl.program_id(0).to(tl.int64) * BLOCK_M, tl.program_id(1)
    pdl_wait()
    if first_row >= length:
        return
    rows = first_row + tl.arange(0, BLOCK_M)[:, None]
    channels = tl.arange(0, BLOCK_D)[None, :]
    columns = head * DIM + channels
    mask = (rows < length) & (channels < DIM)
    queries = tl.load(q + rows * q_stride + columns, mask, 0.0)

    row_max = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    # Tiles are aligned to the last key, so padding is never read and only the first needs a mask.
    for key in range(length - tl.cdiv(length, BLOCK_N) * BLOCK_N, length, BLOCK_N):
        scores = dot(queries, tl.trans(load_tile(k, (head, key, 0), (1, BLOCK_N, BLOCK_D))))
        values = load_tile(v, (head, key, 0), (1, BLOCK_N, BLOCK_D))
        if key < 0:
            scores = tl.where(tl.arange(0, BLOCK_N)[None, :] >= -key, scores, float("-inf"))
        row_max, row_sum, acc = _online_softmax(scores, values, row_max, row_sum, acc, scale)
    tl.store(out + rows * (HEADS * DIM) + columns, acc * (1 / row_sum)[:, None], mask)


def full_attention(q: Tensor, k: Tensor, v: Tensor, length: Tensor) -> Tensor:
    rows, heads, dim = q.shape
    out = q.new_empty(q.shape)
    tile = _tiling(q)
    by_head = (tiles(part.transpose(0, 1), (1, tile.keys, padded(dim))) for part in (k, v))
    _full_attention[cdiv(rows, tile.queries), heads](
        *(q, *by_head, out, length, q.stride(0), _exp2_scale(dim)),
        *(heads, dim, padded(dim), tile.queries, tile.keys),
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=IS_HOPPER,
    )
    return out
