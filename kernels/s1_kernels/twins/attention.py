"""Attention is causal over a paged KV cache in the decoder, and unmasked in the vision tower."""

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
    q: Tensor,
    gate: Tensor | None,
    keys: Tensor,
    values: Tensor,
    tables: StepTables,
    last_queries: Tensor | None = None,
) -> Tensor:
    """Each row of `q` [rows, heads, dim] attends to its prompt's keys, up to and including its own.

    Query heads share KV heads in groups of any size. The result is multiplied by sigmoid(gate).
    `last_queries` [chunks, heads, dim] receives each chunk's last row of `q`.
    """
    paths = tables.paths if tables.paths.ndim == 3 else tables.paths[None]
    kv_heads = torch.arange(keys.shape[1], device=q.device)[:, None]
    out = q.new_zeros(q.shape, dtype=torch.float32)
    for index, chunk in enumerate(used_chunks(tables)):
        pages, lengths = paths.narrow(1, chunk.path_start, chunk.pages_before + 1).unbind(2)
        filled = (torch.arange(PAGE, device=q.device) < lengths[..., None]).flatten(1)
        k, v = (pool[pages, kv_heads].flatten(1, 2).float() for pool in (keys, values))
        visible = filled[:, None, None].expand(-1, 1, chunk.length, -1)
        rows = slice(chunk.first_row, chunk.first_row + chunk.length)
        out[rows] = _attend(q[rows], k, v, visible.tril(chunk.pages_before * PAGE))
        if last_queries is not None:
            last_queries[index] = q[rows][-1]
    return (out if gate is None else out * gate.float().sigmoid()).to(q.dtype)


def mean_queries(q: Tensor, chunks: Tensor, kv_heads: int, by_sign: bool) -> Tensor:
    """Averages each chunk's rows of `q` [rows, heads, dim] into [KV heads, chunks, group, dim].

    With `by_sign`, the means of the positive and the negative parts are concatenated on the last
    axis. No chunk may be empty.
    """
    rows = torch.cat([q.clamp(min=0), q.clamp(max=0)], dim=2) if by_sign else q
    spans = (rows.narrow(0, c.first_row, c.length) for c in map(Chunk._make, chunks.tolist()))
    means = [span.float().mean(0).unflatten(0, (kv_heads, -1)) for span in spans]
    return torch.stack(means, dim=1).to(q.dtype)


def full_attention(q: Tensor, k: Tensor, v: Tensor, length: Tensor) -> Tensor:
    """The first `length` rows of [rows, heads, dim] all attend to each other."""
    rows = slice(int(length))
    out = q.new_zeros(q.shape)
    out[rows] = _attend(q[rows], k[rows].transpose(0, 1).float(), v[rows].transpose(0, 1).float())
    return out


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """`q` and the result are [rows, heads, dim]; `k` and `v` are [KV heads, tokens, dim]."""
    groups = q.transpose(0, 1).float().unflatten(0, (len(k), -1))
    out = F.scaled_dot_product_attention(groups, k[:, None], v[:, None], visible, enable_gqa=True)
    return out.flatten(0, 1).transpose(0, 1)
