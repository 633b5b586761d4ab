"""The Triton kernels. Each function has the signature and the meaning of its twin.

Tile sizes depend on the model's shape and dtype alone, never on timing or on the number of rows,
so a row's bits do not depend on its step. Every kernel fits in 99 KB of shared memory.
"""

from s1_kernels.gpu.attention import full_attention, mean_queries, paged_attention, store_pages
from s1_kernels.gpu.conv import causal_conv
from s1_kernels.gpu.delta import delta_rule
from s1_kernels.gpu.products import head_logits, pinned_linear
from s1_kernels.gpu.reductions import reduce_rr, softmax_inplace_r, summarize_pages
from s1_kernels.gpu.rowwise import add_norm, gated_norm, rotate, swiglu
from s1_kernels.gpu.scores import mm_bpr, mm_rpr, mm_rrr
from s1_kernels.gpu.top_k import top_k_pages

__all__ = [
    "add_norm",
    "causal_conv",
    "delta_rule",
    "full_attention",
    "gated_norm",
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
