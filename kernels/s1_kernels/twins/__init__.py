"""What each kernel computes, in plain PyTorch. This is also the CPU path.

Inputs may be views with any row stride; within a row they are contiguous. Arithmetic is in fp32,
rounded once. An operator that reads step tables leaves the rows outside every chunk undefined.
"""

from s1_kernels.twins.attention import full_attention, mean_queries, paged_attention, store_pages
from s1_kernels.twins.deltanet import causal_conv, delta_rule
from s1_kernels.twins.indexer import (
    mm_bpr,
    mm_rpr,
    mm_rrr,
    reduce_rr,
    softmax_inplace_r,
    summarize_pages,
    top_k_pages,
)
from s1_kernels.twins.products import fitted_linear, gelu_linear, head_logits, pinned_linear
from s1_kernels.twins.rowwise import add_norm, gated_norm, rotate, swiglu

__all__ = [
    "add_norm",
    "causal_conv",
    "delta_rule",
    "fitted_linear",
    "full_attention",
    "gated_norm",
    "gelu_linear",
    "head_logits",
    "mean_queries",
    "mm_bpr",
    "mm_rpr",
    "mm_rrr",
    "paged_attention",
    "pinned_linear",
    "reduce_rr",
    "rotate",
    "softmax_inplace_r",
    "store_pages",
    "summarize_pages",
    "swiglu",
    "top_k_pages",
]
