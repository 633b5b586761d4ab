"""Norms, rotary and gates: operators that treat each row by itself."""

import torch
import torch.nn.functional as F
from torch import Tensor

from s1_kernels.tables import Tap
from s1_kernels.twins.tap import tap_rows


def add_norm(
    update: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    out: Tensor,
    variances: Tensor | None,
    tap: Tap | None,
) -> None:
    """Adds `update` to the fp32 `residual` [rows, width] in place, and norms the sum into `out`.

    With a bias it is a layer norm, without one an RMS norm. `variances` [rows] receives the mean
    square that each row was divided by. `tap` sees the sum, and rounds it to `update`'s dtype.
    """
    residual += update
    centred = residual if bias is None else residual - residual.mean(-1, keepdim=True)
    variance = centred.square().mean(-1)
    normed = centred * torch.rsqrt(variance + eps)[:, None] * weight
    out.copy_(normed if bias is None else normed + bias)
    if variances is not None:
        variances.copy_(variance)
    if tap and tap.site[0]:
        tap_rows(residual, tap, update.dtype)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMS-norms each head of `x` [rows, heads, dim] and multiplies by silu(gate)."""
    normed = F.rms_norm(x.float(), x.shape[-1:], weight, eps)
    return (normed * F.silu(gate.float())).to(x.dtype)


def rotate(x: Tensor, turns: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Applies rotary positions to `x` [rows, heads, dim], after an RMS norm if there is a `weight`.

    `weight` is [heads, dim]. `turns` [rows, 2, pairs] holds cosines and sines: channel i turns with
    channel pairs + i, and channels from 2 * pairs on stay as they are.
    """
    heads = x.float()
    if weight is not None:
        heads = F.rms_norm(heads, x.shape[-1:], eps=eps) * weight
    cos, sin = turns[:, None].unbind(2)
    pairs = turns.shape[-1]
    low, high, rest = heads.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(x.dtype)


def swiglu(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, where the two are the halves of `gate_up` [rows, 2 * width]."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype)
