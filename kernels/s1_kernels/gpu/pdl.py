"""Programmatic dependent launch (PDL) lets a kernel start while the previous one still runs.

A kernel launched with `launch_pdl=IS_HOPPER` must call `pdl_wait` before it writes anything, and
before it reads anything but weights and the tables that the host uploaded. A program with no work
calls `pdl_skip` instead. These functions do nothing on GPUs other than Hopper.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from s1_kernels.gpu.common import IS_HOPPER

_HAS_PDL = tl.constexpr(IS_HOPPER)
_BITS_PER_PREFETCH = tl.constexpr(512)


@triton.jit
def pdl_wait() -> None:
    """Waits for the previous kernel to end. The next may start once every program has waited."""
    if _HAS_PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def pdl_skip() -> None:
    """Waits in the first program only, so that this kernel cannot end before the previous one."""
    if (tl.program_id(0) | tl.program_id(1) | tl.program_id(2)) == 0:
        pdl_wait()


@triton.jit
def prefetch(starts: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Prefetches `count` values, and at most `BLOCK`, from each of `starts` into the L2 cache.

    `starts` is one pointer, or [rows, 1] of them. It is safe to call this before `pdl_wait`.
    """
    if _HAS_PDL:
        STEP: tl.constexpr = _BITS_PER_PREFETCH // starts.dtype.element_ty.primitive_bitwidth
        offsets = tl.minimum(STEP * tl.arange(0, BLOCK // STEP), count - 1)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; // $0",
            "=r,l",
            [starts + offsets[None, :]],
            tl.int32,
            is_pure=False,
            pack=1,
        )
