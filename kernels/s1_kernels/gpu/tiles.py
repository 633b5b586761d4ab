"""Moves tiles of three-dimensional tensors: by Hopper's copy engine if it can, else by pointers.

The copy engine needs no address or mask for each element, which frees registers and time. Either
way a tile [A, B, C] is a matrix [A * B, C] to the kernel. What lies outside the last two axes reads
as zero and is not written. So does, in a ragged tile, what lies past `count` on the first axis.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from s1_kernels.gpu.common import IS_HOPPER

_ALIGNMENT = 16  # In bytes, of every line that the copy engine moves.


def tiles(tensor: Tensor, shape: tuple[int, int, int], ragged: bool = False) -> object:
    """`tensor` as a kernel's argument, for tiles of `shape`. Ragged ones are given a `count`."""
    strides, size = tensor.stride()[:2], tensor.itemsize
    starts = tensor.data_ptr(), *(stride * size for stride in strides)
    if IS_HOPPER and size == 2 and not any(start % _ALIGNMENT for start in starts):
        describe = create_ragged_descriptor if ragged else TensorDescriptor.from_tensor
        return describe(tensor, list(shape))
    # As constants they spare registers. What can vary with the step must not be one.
    constants = strides[0] if len(tensor) > 1 else 0, strides[1], tensor.shape[2]
    return tensor, tensor.shape[1], *map(tl.constexpr, constants)


@triton.jit
def _coordinates(corner: tl.tuple, count: tl.tensor) -> tl.tuple:
    a, b, c = tl.cast(corner[0], tl.int32), corner[1], corner[2]
    if count is None:
        return a, b, c
    else:  # Triton would compile what follows a bare `return` too.
        outer, inner, first = to_ragged_indices(a, count, 0)
        return outer, inner, first, b, c


@triton.jit
def _pointers(
    tensor: tl.tuple, corner: tl.tuple, SHAPE: tl.constexpr, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    base, b_size, a_stride, b_stride, c_size = tensor
    lines = tl.arange(0, SHAPE[0] * SHAPE[1])[:, None]
    a, b, c = lines // SHAPE[1], lines % SHAPE[1], tl.arange(0, SHAPE[2])[None, :]
    base += tl.cast(corner[0], tl.int64) * a_stride + tl.cast(corner[1], tl.int64) * b_stride
    offsets = a.to(tl.int64) * a_stride + b.to(tl.int64) * b_stride + c
    inside = (b >= -corner[1]) & (b < b_size - corner[1]) & (corner[2] + c < c_size)
    if count is not None:
        inside &= a < count
    return base + corner[2] + offsets, inside


@triton.jit
def load_tile(
    tensor: tl.tensor, corner: tl.tuple, SHAPE: tl.constexpr, count: tl.tensor = None
) -> tl.tensor:
    if isinstance(tensor, tl.tensor_descriptor):
        tile = tensor.load(_coordinates(corner, count)).reshape(SHAPE[0] * SHAPE[1], SHAPE[2])
    else:
        pointers, inside = _pointers(tensor, corner, SHAPE, count)
        tile = tl.load(pointers, inside, 0.0)
    return tile


@triton.jit
def store_tile(
    tensor: tl.tensor,
    corner: tl.tuple,
    SHAPE: tl.constexpr,
    tile: tl.tensor,
    count: tl.tensor = None,
) -> None:
    if isinstance(tensor, tl.tensor_descriptor):
        tensor.store(_coordinates(corner, count), tile.to(tensor.dtype).reshape(tensor.block_shape))
    else:
        pointers, inside = _pointers(tensor, corner, SHAPE, count)
        tl.store(pointers, tile, inside)
