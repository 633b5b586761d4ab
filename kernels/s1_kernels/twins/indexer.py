"""The twins of the indexer's operators, which `s1_kernels.indexer` documents and checks."""

import itertools
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

Reduction = Literal["mean", "max", "min", "l2", "sum"]
NO_PAGE = -1

_REDUCERS: dict[Reduction, Callable[..., Tensor]] = {
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "l2": torch.linalg.vector_norm,
    "sum": torch.sum,
}


def mm_bpr(queries: Tensor, pages: Tensor, indices: Tensor, offsets: Tensor, out: Tensor) -> Tensor:
    for group, own in zip(queries, _sequences(offsets), strict=True):
        out[own] = pages[indices[own]].float() @ group.float().T
    return out


def mm_rpr(
    queries: Tensor, pages: Tensor, indices: Tensor | None, offsets: Tensor, out: Tensor
) -> Tensor:
    """Without `indices`, this is `mm_rrr`."""
    used = _used(offsets)
    out[used] = pages[used if indices is None else indices[used]].float() @ queries[used].float().mT
    return out


def reduce_rr(x: Tensor, offsets: Tensor, axis: int, reduction: Reduction, out: Tensor) -> Tensor:
    used = _used(offsets)
    out[used] = _REDUCERS[reduction](x[used].float(), dim=axis)
    return out


def softmax_inplace_r(x: Tensor, offsets: Tensor, scale: float, first: int, last: int) -> Tensor:
    for own in _sequences(offsets):
        inner = _unreserved(x[own], first, last)
        inner.copy_((inner.float() * scale).softmax(0))
    return x


def summarize_pages(
    pages: Tensor, indices: Tensor, lengths: Tensor, reduction: Reduction, out: Tensor
) -> Tensor:
    for page, length in zip(indices.tolist(), lengths.tolist(), strict=True):
        if length:
            out[page] = _REDUCERS[reduction](pages[page, :length].float(), dim=0)
    return out


def top_k_pages(
    scores: Tensor, indices: Tensor, offsets: Tensor, first: int, last: int, out: Tensor
) -> Tensor:
    out.fill_(NO_PAGE)
    for listed, own in zip(out, _sequences(offsets), strict=True):
        inner = _unreserved(scores[own], first, last)
        ranked = inner.masked_fill(inner.isnan(), -torch.inf).argsort(descending=True, stable=True)
        is_kept = torch.ones_like(indices[own], dtype=torch.bool)
        is_kept[first + ranked[len(listed) - first - last :]] = False
        kept = indices[own][is_kept]
        listed[: len(kept)] = kept
    return out


def _sequences(offsets: Tensor) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(offsets.tolist())))


def _used(offsets: Tensor) -> slice:
    return slice(int(offsets[0]), int(offsets[-1]))


def _unreserved(sequence: Tensor, first: int, last: int) -> Tensor:
    return sequence[first : max(0, len(sequence) - last)]
