"""Triton kernels (`gpu`), each with a twin in plain PyTorch (`twins`). `ops` dispatches by device.

Only the indexer's operators are public, because the other kernels read the engine's step tables.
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
    # The import is lazy because the scheduler imports `tables` and must not load torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("s1_kernels.indexer"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
