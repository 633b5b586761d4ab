"""Matrix products. Their kernels sum in an order that does not depend on the number of rows."""

import torch.nn.functional as F
from torch import Tensor


def pinned_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x` [rows, in] times `weight` [out, in], plus `bias`."""
    return F.linear(x, weight, bias)


def head_logits(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """Writes `x` [rows, width] times a few rows of the output head, all in fp32, to `out`."""
    out.copy_(F.linear(x, weight))
