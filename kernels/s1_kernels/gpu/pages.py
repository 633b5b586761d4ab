"""Before attention, these write each chunk to the KV cache and average its queries for scoring."""

import triton
import triton.language as tl
from torch import Tensor

from s1_kernels.gpu.common import IS_HOPPER, PAGE, PATH_FIELDS, cdiv, chunk_path, chunk_rows, padded
from s1_kernels.gpu.pdl import pdl_skip, pdl_wait
from s1_kernels.tables import StepTables

_STORE_ROWS = 16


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
        pdl_skip()
        return
    path, pages_before = chunk_path(chunks, chunk, paths)
    page = tl.load(path + pages_before * PATH_FIELDS).to(tl.int64)
    pdl_wait()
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
        launch_pdl=IS_HOPPER,
    )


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
    _mean_queries[cdiv(dim, block), heads, len(chunks)](
        q, chunks, out, q.stride(0), group, dim, by_sign, block
    )
    return out
