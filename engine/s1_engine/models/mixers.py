"""The two ways in which a decoder layer mixes rows: attention and Gated DeltaNet."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from s1_engine.models.layers import Linear
from s1_engine.scheduler.segments import BLANK_SLOT
from s1_kernels import ops
from s1_kernels.tables import CONV_HISTORY, PAGE, StepTables

Carry = tuple[Tensor, ...]  # One layer's part of the pool.


class MixerStep(NamedTuple):
    """What a step gives one layer's mixer, beside the rows. DeltaNet needs only the first two."""

    carry: Carry
    tables: StepTables
    turns: Tensor
    last_queries: Tensor | None  # Receives each chunk's last query, for attention maps.
    # In a sparse step: from the queries, keys and summaries, the tables of the pages to attend to.
    choose_pages: Callable[[Tensor, Tensor, Tensor], StepTables] | None


@dataclass(frozen=True)
class Attention:
    project: Linear  # To heads: queries, keys, values, and a gate for each query if it has them.
    qk_norm: Tensor | None  # [heads + kv_heads, dim]
    out: Linear
    heads: int
    kv_heads: int
    dim: int
    eps: float

    def allocate_carry(self, pages: int, slots: int) -> Carry:
        keys = self.out.weight.new_empty(pages, self.kv_heads, PAGE, self.dim)
        summaries = keys.new_zeros(pages, self.kv_heads, 2 * self.dim)  # Sparse steps write them.
        return keys, torch.empty_like(keys), summaries

    def __call__(self, x: Tensor, step: MixerStep) -> Tensor:
        keys, values, summaries = step.carry
        heads = self.project(x).unflatten(1, (-1, self.dim))
        num_turned = self.heads + self.kv_heads
        turned, v, gate = heads.tensor_split([num_turned, num_turned + self.kv_heads], dim=1)
        q, k = ops.rotate(turned, step.turns, self.qk_norm, self.eps).split(self.heads, dim=1)
        ops.store_pages(k, v, keys, values, step.tables)
        tables = step.choose_pages(q, keys, summaries) if step.choose_pages else step.tables
        gates = gate if gate.numel() else None
        mixed = ops.paged_attention(q, gates, keys, values, tables, step.last_queries)
        return self.out(mixed.flatten(1))


@dataclass(frozen=True)
class DeltaNet:
    project: Linear  # To queries, keys and values; the output gate; b; a.
    conv: Tensor  # [taps, channels of the queries, keys and values]
    decay_rate: Tensor
    decay_bias: Tensor
    norm: Tensor
    out: Linear
    key_heads: int
    key_dim: int
    heads: int
    dim: int
    eps: float

    def allocate_carry(self, pages: int, slots: int) -> Carry:
        states = self.decay_rate.new_empty(slots, self.heads, self.dim, self.key_dim)
        tails = self.out.weight.new_empty(slots, CONV_HISTORY, self.conv.shape[1])
        states[BLANK_SLOT] = tails[BLANK_SLOT] = 0
        return states, tails

    def __call__(self, x: Tensor, step: MixerStep) -> Tensor:
        (states, tails), tables = step.carry, step.tables
        keys, values = self.key_heads * self.key_dim, self.heads * self.dim
        qkv, z, gates = self.project(x).split([2 * keys + values, values, 2 * self.heads], dim=1)
        qkv = ops.causal_conv(qkv, self.conv, tails, tables, self.key_heads, self.key_dim)
        q, k = qkv[:, : 2 * keys].unflatten(1, (2, self.key_heads, -1)).unbind(1)
        v, z = (part.unflatten(1, (self.heads, -1)) for part in (qkv[:, 2 * keys :], z))
        gates = gates.unflatten(1, (2, -1))
        mixed = ops.delta_rule(q, k, v, gates, self.decay_rate, self.decay_bias, states, tables)
        return self.out(ops.gated_norm(mixed, z, self.norm, self.eps).flatten(1))
