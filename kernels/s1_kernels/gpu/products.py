"""Matrix products that sum in one order, whatever the number of rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from s1_kernels.gpu.common import Tiling, dot, padded


@triton.jit(do_not_specialize=["num_rows"])
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    x_stride: int,
    num_in: int,
    num_out: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, num_in, BLOCK_K):
        across = start + tl.arange(0, BLOCK_K)[None, :]
        down = start + tl.arange(0, BLOCK_K)[:, None]
        a = tl.load(x + rows * x_stride + across, (rows < num_rows) & (across < num_in), 0.0)
        b = tl.load(weight + columns * num_in + down, (columns < num_out) & (down < num_in), 0.0)
        acc = dot(a, b, acc)
    if bias is not None:
        acc += tl.load(bias + columns, columns < num_out, 0.0)
    tl.store(out + rows * num_out + columns, acc, (rows < num_rows) & (columns < num_out))


def pinned_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    num_rows, (num_out, num_in) = len(x), weight.shape
    out = x.new_empty(num_rows, num_out)
    tile, depth = (
        (Tiling(64, 64, 4, 2), 32) if x.dtype == torch.float32 else (Tiling(128, 128, 8, 3), 64)
    )
    _linear[triton.cdiv(num_rows, tile.rows), triton.cdiv(num_out, tile.columns)](
        *(x, weight, bias, out, num_rows, x.stride(0), num_in, num_out),
        *(tile.rows, tile.columns, depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@triton.jit
def _head_logits(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, token = tl.program_id(0), tl.program_id(1)
    columns = tl.arange(0, BLOCK)
    a = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0.0)
    b = tl.load(weight + token * WIDTH + columns, columns < WIDTH, 0.0)
    tl.store(out + row * tl.num_programs(1) + token, tl.sum(a * b))


def head_logits(x: Tensor, weight: Tensor, out: Tensor) -> None:
    tokens, width = weight.shape
    _head_logits[len(x), tokens](x, weight, out, width, padded(width))
