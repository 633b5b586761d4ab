"""Triton kernels (`gpu`), each with a plain PyTorch twin (`twins`). `ops` picks by device.

The indexer's operators are public. The other kernels read the engine's own step tables.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from s1_kernels.indexer import (
        mm_bpr,
        mm_rpr,
        mm_rrr,
        reduce_rr,
        softmax_inplace_r,
        summarize_pages,
        top_k_pages,
    )

__all__ = [
    "mm_bpr",
    "mm_rpr",
    "mm_rrr",
    "reduce_rr",
    "softmax_inplace_r",
    "summarize_pages",
    "top_k_pages",
]


def __getattr__(name: str) -> Any:
    # On first use, since the parts of the engine that import `tables` must not load torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("s1_kernels.indexer"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
