"""One kernel computes the indexer's three matmuls. It is bound by reading the keys."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from s1_kernels.gpu.common import cdiv, dot, entries_between, padded

_MAX_GRID = 65_535  # CUDA allows this many programs along a grid's second axis.


@triton.jit(do_not_specialize=["num_entries", "num_sequences", "num_pages", "group"])
def _scores(
    queries: tl.tensor,
    pages: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    num_entries: int,
    num_sequences: int,
    num_pages: int,
    group: int,
    tile_stride: int,
    query_stride: int,
    PAGE_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_PER_ENTRY: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    if TILE_PER_ENTRY:
        start, end = entries_between(offsets, 0, num_sequences, num_entries)
        start, end = tl.maximum(start, tile), tl.minimum(end, tile + 1)
    else:
        start, end = entries_between(offsets, tile, tile + 1, num_entries)
    members = tl.program_id(2).to(tl.int64) * BLOCK_G + tl.arange(0, BLOCK_G)
    queries += tile * tile_stride + members[None, :] * query_stride
    is_member = members[None, :] < group

    # A block's rows run through (entry, key in the page) pairs, so no page size needs padding.
    first = start * KEYS + tl.program_id(1) * BLOCK_K
    for block in range(first, end * KEYS, tl.num_programs(1) * BLOCK_K):
        rows = block + tl.arange(0, BLOCK_K)[:, None].to(tl.int64)
        is_real = rows < end * KEYS
        page = rows // KEYS
        if indices is not None:
            page = tl.load(indices + page, is_real, -1).to(tl.int64)
        exists = is_real & (page >= 0) & (page < num_pages)
        keys = pages + page * PAGE_STRIDE + rows % KEYS * KEY_STRIDE
        acc = tl.zeros((BLOCK_K, BLOCK_G), tl.float32)
        for channel in range(0, DIM, BLOCK_D):
            channels = channel + tl.arange(0, BLOCK_D)
            k = tl.load(keys + channels[None, :], exists & (channels[None, :] < DIM), 0.0)
            q = tl.load(queries + channels[:, None], is_member & (channels[:, None] < DIM), 0.0)
            acc = dot(k, q, acc)
        scores = tl.where(exists, acc, float("nan"))
        tl.store(out + rows * group + members[None, :], scores, is_real & is_member)


def _launch(
    queries: Tensor,
    pages: Tensor,
    indices: Tensor | None,
    offsets: Tensor,
    out: Tensor,
    tile_per_entry: bool,
) -> Tensor:
    (num_tiles, group, dim), (num_entries, keys, _) = queries.shape, out.shape
    if not num_tiles or not num_entries:
        return out
    block_k = min(64, padded(keys)) if tile_per_entry else 64
    block_d = min(32 if pages.dtype == torch.float32 else 128, padded(dim))
    block_g = min(64, padded(group))
    # Each query tile gets a program for each block of an average sequence. Longer sequences loop.
    splits = min(_MAX_GRID, cdiv(num_entries * keys, num_tiles * block_k))
    _scores[num_tiles, splits, cdiv(group, block_g)](
        *(queries, pages, indices, offsets, out, num_entries, len(offsets) - 1, len(pages), group),
        *(*queries.stride()[:2], *pages.stride()[:2], keys, dim, tile_per_entry),
        *(block_k, block_g, block_d),
        num_warps=4,
        num_stages=2,
    )
    return out


mm_bpr = functools.partial(_launch, tile_per_entry=False)
mm_rpr = functools.partial(_launch, tile_per_entry=True)
