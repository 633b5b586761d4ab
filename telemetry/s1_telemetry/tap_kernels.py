"""A tap's launches. Those that a graph holds read from device memory where to write.

That `target` is three int64: the record's address, its mark's, and its sequence number. The two
addresses are zero while the tap is not armed.
"""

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


@triton.jit(do_not_specialize=["record", "mark", "sequence"])
def _aim(target: tl.tensor, record: tl.int64, mark: tl.int64, sequence: tl.int64) -> None:
    unused_mark, unused_sequence = tl.load(target + 1), tl.load(target + 2)
    tl.debug_barrier()
    if unused_mark != 0:
        tl.store(unused_mark.to(tl.pointer_type(tl.int64)), -unused_sequence)
    tl.store(target, record)
    tl.store(target + 1, mark)
    tl.store(target + 2, sequence)


def aim(target: Tensor, record: Tensor, mark: Tensor, sequence: int) -> None:
    """Arms the tap, and cancels the record that it was armed with, if any."""
    with torch.cuda.device_of(target):
        _aim[(1,)](target, record.data_ptr(), mark.data_ptr(), sequence, num_warps=1)


def copy_and_publish(tensor: Tensor, target: Tensor) -> None:
    """Does nothing unless the tap is armed, and leaves it unarmed."""
    with torch.cuda.device_of(tensor):
        if nbytes := tensor.nbytes:
            flat = (
                tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
            )
            programs = min(_MAX_PROGRAMS, triton.cdiv(nbytes, _BLOCK))
            _copy[(programs,)](flat.view(torch.uint8), target, nbytes, _BLOCK)
        _publish[(1,)](target, num_warps=1)
