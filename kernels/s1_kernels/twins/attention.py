"""Attention: causal over a page table for the decoder, unmasked for the vision tower."""

import torch
import torch.nn.functional as F
from torch import Tensor

from s1_kernels.tables import PAGE, Chunk, StepTables


def used_chunks(tables: StepTables) -> list[Chunk]:
    return [chunk for chunk in map(Chunk._make, tables.chunks.tolist()) if chunk.length]


def store_pages(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, tables: StepTables) -> None:
    """Copies each chunk of `k`, `v` [rows, heads, dim] to its page of [pages, heads, PAGE, dim].

    The rest of the page is zeroed, so attention may load whole pages whatever they held before.
    """
    for chunk in used_chunks(tables):
        page = tables.paths[chunk.path_start + chunk.pages_before, 0]
        for rows, pool in ((k, keys), (v, values)):
            own = rows.narrow(0, chunk.first_row, chunk.length).transpose(0, 1)
            pool[page] = F.pad(own, (0, 0, 0, PAGE - chunk.length))


def paged_attention(
    q: Tensor, gate: Tensor | None, keys: Tensor, values: Tensor, tables: StepTables
) -> Tensor:
    """Each row of `q` [rows, heads, dim] attends to its prompt's keys, up to and with its own.

    Query heads share KV heads in groups of any size. The result is multiplied by sigmoid(gate).
    """
    out = q.new_zeros(q.shape, dtype=torch.float32)
    for chunk in used_chunks(tables):
        pages, lengths = tables.paths.narrow(0, chunk.path_start, chunk.pages_before + 1).unbind(1)
        filled = (torch.arange(PAGE, device=q.device) < lengths[:, None]).flatten()
        seen_keys, seen_values = (
            pool.transpose(0, 1)[:, pages].flatten(1, 2).float() for pool in (keys, values)
        )
        visible = filled.expand(chunk.length, -1).tril(chunk.pages_before * PAGE)
        rows = slice(chunk.first_row, chunk.first_row + chunk.length)
        out[rows] = _attend(q[rows], seen_keys, seen_values, visible)
    return (out if gate is None else out * gate.float().sigmoid()).to(q.dtype)


def full_attention(q: Tensor, k: Tensor, v: Tensor, length: Tensor) -> Tensor:
    """The first `length` rows of [rows, heads, dim] all attend to each other."""
    rows = slice(int(length))
    out = q.new_zeros(q.shape)
    out[rows] = _attend(q[rows], k[rows].transpose(0, 1).float(), v[rows].transpose(0, 1).float())
    return out


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """`q` and the result are [rows, heads, dim]; `k` and `v` are [KV heads, tokens, dim]."""
    by_head = q.transpose(0, 1).float()
    out = F.scaled_dot_product_attention(by_head[None], k[None], v[None], visible, enable_gqa=True)
    return out[0].transpose(0, 1)
