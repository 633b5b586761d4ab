"""Overlapped launches: on Hopper, a kernel starts while the one before it still runs.

A kernel launched with `launch_pdl=IS_HOPPER` must call `await_inputs` before it writes anything,
and before it reads anything but weights and the lengths that the host uploaded. A program with no
work calls `stand_down` instead. On other cards these functions do nothing.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from s1_kernels.gpu.common import IS_HOPPER

_OVERLAPS = tl.constexpr(IS_HOPPER)
_FETCHED_BITS = tl.constexpr(512)  # By one prefetch.


@triton.jit
def await_inputs() -> None:
    """Waits for the kernel before to end. Once all programs have, the next kernel may start."""
    if _OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def stand_down() -> None:
    """One program still waits, so that this kernel's end implies the end of all before it."""
    if (tl.program_id(0) | tl.program_id(1) | tl.program_id(2)) == 0:
        await_inputs()


@triton.jit
def prefetch(starts: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Starts to fetch `count` values, `BLOCK` at most, from each of `starts` into the L2 cache.

    `starts` is one pointer, or [lines, 1]. This needs no wait.
    """
    if _OVERLAPS:
        STEP: tl.constexpr = _FETCHED_BITS // starts.dtype.element_ty.primitive_bitwidth
        offsets = tl.minimum(STEP * tl.arange(0, BLOCK // STEP), count - 1)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; // $0",
            "=r,l",
            [starts + offsets[None, :]],
            tl.int32,
            is_pure=False,
            pack=1,
        )
