"""The Triton kernels. Each function has the signature and the meaning of its twin.

Tile sizes depend on the model's shape and dtype alone, never on timing or on the number of rows,
so a row's bits do not depend on its step. Every kernel fits in 99 KB of shared memory.
"""

from s1_kernels.gpu.attention import full_attention, paged_attention, store_pages
from s1_kernels.gpu.conv import causal_conv
from s1_kernels.gpu.delta import delta_rule
from s1_kernels.gpu.products import head_logits, pinned_linear
from s1_kernels.gpu.rowwise import add_norm, gated_norm, rotate, swiglu

__all__ = [
    "add_norm",
    "causal_conv",
    "delta_rule",
    "full_attention",
    "gated_norm",
    "head_logits",
    "paged_attention",
    "pinned_linear",
    "rotate",
    "store_pages",
    "swiglu",
]
