"""Matmuls, alone or fused with the activation that follows them."""

import torch.nn.functional as F
from torch import Tensor

from s1_kernels.twins.rowwise import swiglu


def pinned_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Applies `weight` [out, in] and `bias` to `x` [rows, in]. The kernel is batch invariant."""
    return F.linear(x, weight, bias)


def fitted_linear(x: Tensor, weight: Tensor, bias: Tensor | None, is_gated: bool) -> Tensor:
    """Applies a linear layer, and then `swiglu` if `is_gated`.

    On a GPU the number of rows picks a Triton tile or cuBLASLt, whichever is faster. So a caller
    that needs batch invariance must check it at every number of rows that it uses.
    """
    out = F.linear(x, weight, bias)
    return swiglu(out) if is_gated else out


def gelu_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Applies a linear layer, and then the tanh approximation of GELU."""
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


def head_logits(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """Multiplies `x` [rows, width] by a small head [outputs, width] into `out`, all in fp32."""
    out.copy_(F.linear(x, weight))
