"""The Triton kernels. Each function has the signature and the meaning of its twin.

Tile sizes depend on the card's architecture and the model's shape and dtype, never on timing. Only
`fitted_linear`'s depend on the number of rows, so in the others a row's bits cannot depend on its
step. The tables' used entries must come first.
"""

from s1_kernels.gpu.attention import full_attention, paged_attention
from s1_kernels.gpu.conv import causal_conv
from s1_kernels.gpu.delta import delta_rule
from s1_kernels.gpu.pages import mean_queries, store_pages
from s1_kernels.gpu.products import fitted_linear, gelu_linear, head_logits, pinned_linear
from s1_kernels.gpu.reductions import reduce_rr, softmax_inplace_r, summarize_pages
from s1_kernels.gpu.rowwise import add_norm, gated_norm, rotate, swiglu
from s1_kernels.gpu.scores import mm_bpr, mm_rpr, mm_rrr
from s1_kernels.gpu.top_k import top_k_pages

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
