"""A tap's two launches. They read from device memory where to write, so a graph can hold them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096
_MAX_PROGRAMS = 512  # Enough to fill a card, and few enough to cost nothing when unarmed.


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, nbytes: int, BLOCK: tl.constexpr) -> None:
    address = tl.load(target)
    if address != 0:
        destination = tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), 16)
        for block in range(tl.program_id(0), tl.cdiv(nbytes, BLOCK), tl.num_programs(0)):
            offsets = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            inside = offsets < nbytes
            tl.store(destination + offsets, tl.load(source + offsets, inside), inside)


@triton.jit
def _publish(target: tl.tensor) -> None:
    mark, sequence = tl.load(target + 1), tl.load(target + 2)
    tl.debug_barrier()  # Every thread has read the target before any clears it.
    if mark != 0:
        tl.store(mark.to(tl.pointer_type(tl.int64)), sequence)
        tl.store(target + tl.arange(0, 2), 0)


def copy_and_publish(tensor: Tensor, target: Tensor) -> None:
    """`target` holds two addresses, of the record and of its mark, then its sequence number.

    With zeros for addresses nothing happens, and zeros are what it is left with.
    """
    with torch.cuda.device_of(tensor):
        if nbytes := tensor.nbytes:
            flat = (
                tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
            )
            programs = min(_MAX_PROGRAMS, triton.cdiv(nbytes, _BLOCK))
            _copy[(programs,)](flat.view(torch.uint8), target, nbytes, _BLOCK)
        _publish[(1,)](target, num_warps=1)
