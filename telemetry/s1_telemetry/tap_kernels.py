"""A tap's kernels read their destination from device memory, so it can change between replays.

That `target` holds three int64 values: the record's address, its flag's address, and its sequence
number. Both addresses are zero while the tap is not armed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096
_MAX_PROGRAMS = 512  # This many fill a GPU, and still cost little when the tap is not armed.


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
    flag, sequence = tl.load(target + 1), tl.load(target + 2)
    tl.debug_barrier()  # Every thread has read the target before any clears it.
    if flag != 0:
        tl.store(flag.to(tl.pointer_type(tl.int64)), sequence)
        tl.store(target + tl.arange(0, 2), 0)


@triton.jit(do_not_specialize=["record", "flag", "sequence"])
def _arm(target: tl.tensor, record: tl.int64, flag: tl.int64, sequence: tl.int64) -> None:
    old_flag, old_sequence = tl.load(target + 1), tl.load(target + 2)
    tl.debug_barrier()
    if old_flag != 0:
        tl.store(old_flag.to(tl.pointer_type(tl.int64)), -old_sequence)
    tl.store(target, record)
    tl.store(target + 1, flag)
    tl.store(target + 2, sequence)


def arm(target: Tensor, record: Tensor, flag: Tensor, sequence: int) -> None:
    """Arms the tap, and cancels the record that it was armed with, if any."""
    with torch.cuda.device_of(target):
        _arm[(1,)](target, record.data_ptr(), flag.data_ptr(), sequence, num_warps=1)


def copy_and_publish(tensor: Tensor, target: Tensor) -> None:
    """Copies `tensor` to the armed record, if there is one, publishes it, and disarms the tap."""
    with torch.cuda.device_of(tensor):
        if nbytes := tensor.nbytes:
            dense = tensor.resolve_conj().resolve_neg().contiguous()
            flat = dense.as_strided([tensor.numel()], [1])
            programs = min(_MAX_PROGRAMS, triton.cdiv(nbytes, _BLOCK))
            _copy[(programs,)](flat.view(torch.uint8), target, nbytes, _BLOCK)
        _publish[(1,)](target, num_warps=1)
