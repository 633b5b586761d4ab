"""Matrix products, alone and with the activation that follows them."""

import torch.nn.functional as F
from torch import Tensor

from s1_kernels.twins.rowwise import swiglu


def pinned_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x` [rows, in] times `weight` [out, in], plus `bias`, in one order for any rows."""
    return F.linear(x, weight, bias)


def fitted_linear(x: Tensor, weight: Tensor, bias: Tensor | None, is_gated: bool) -> Tensor:
    """The same product, and its `swiglu` if `is_gated`, in the fastest way for this many rows.

    The ways differ, so a caller who needs the same bits from all must check that it gets them.
    """
    product = F.linear(x, weight, bias)
    return swiglu(product) if is_gated else product


def gelu_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The product's GELU, in the tanh approximation."""
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


def head_logits(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """Writes `x` [rows, width] times a few rows of the output head, all in fp32, to `out`."""
    out.copy_(F.linear(x, weight))
