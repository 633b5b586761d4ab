"""The indexer: operators that score pages of keys against a group of queries, and choose pages.

A name's suffix gives its tensors' layouts: b has one tile for each sequence, r is ragged, and p is
paged. A ragged tensor has S entries, of which sequence b holds `offsets[b]:offsets[b + 1]`. Entries
outside every sequence are neither read nor written. In a paged tensor, entry s is the page
`indices[s]`. `docs/kernels.md` gives the rules that all operators share.
"""

import numbers
from typing import Literal, get_args

from torch import Tensor

from s1_kernels import ops
from s1_kernels.arguments import ArgumentChecker, whole_number
from s1_kernels.twins.indexer import Reduction

Summary = Literal["mean", "max", "min"]


def mm_bpr(
    queries: Tensor, pages: Tensor, indices: Tensor, offsets: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Scores each sequence's pages [P, C, D] against its queries [B, G, D]. Returns [S, C, G]."""
    with ArgumentChecker() as check:
        check.floats("queries", queries, "B G D", is_view=True)
        check.floats("pages", pages, "P C D", is_view=True, like="queries")
        check.page_table(indices, offsets)
        return ops.mm_bpr(queries, pages, indices, offsets, check.out(out, "S C G"))


def mm_rrr(queries: Tensor, pages: Tensor, offsets: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Scores each page [S, C, D] against queries of its own [S, G, D]. Returns [S, C, G]."""
    with ArgumentChecker() as check:
        check.floats("queries", queries, "S G D", is_view=True)
        check.floats("pages", pages, "S C D", is_view=True, like="queries")
        check.offsets(offsets)
        return ops.mm_rpr(queries, pages, None, offsets, check.out(out, "S C G"))


def mm_rpr(
    queries: Tensor, pages: Tensor, indices: Tensor, offsets: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Scores each listed page of [P, C, D] against its queries [S, G, D]. Returns [S, C, G]."""
    with ArgumentChecker() as check:
        check.floats("queries", queries, "S G D", is_view=True)
        check.floats("pages", pages, "P C D", is_view=True, like="queries")
        check.page_table(indices, offsets)
        return ops.mm_rpr(queries, pages, indices, offsets, check.out(out, "S C G"))


def reduce_rr(
    x: Tensor, offsets: Tensor, axis: int, reduction: Reduction, *, out: Tensor | None = None
) -> Tensor:
    """Reduces `x` [S, D0, D1] over axis 1 to [S, D1], or over axis 2 to [S, D0]."""
    if not isinstance(axis, numbers.Integral) or axis not in (1, 2, -2, -1):
        raise ValueError(f"axis is {axis!r}; it must be 1 or 2, the axes of an entry's tile")
    _check_reduction(reduction, get_args(Reduction))
    with ArgumentChecker() as check:
        check.floats("x", x, "S D0 D1")
        check.offsets(offsets)
        out = check.out(out, "S D1" if axis % 3 == 1 else "S D0")
        return ops.reduce_rr(x, offsets, int(axis) % 3, reduction, out)


def softmax_inplace_r(
    x: Tensor,
    offsets: Tensor,
    scale: float = 1.0,
    *,
    reserved_first: int = 0,
    reserved_last: int = 0,
) -> Tensor:
    """Replaces `x` [S, D0, D1] with the softmax of `scale * x` over each sequence's entries.

    A sequence's reserved first and last entries take no part, and stay as they are. Returns `x`.
    """
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}")
    reserved = _reserved(reserved_first, reserved_last)
    with ArgumentChecker() as check:
        check.floats("x", x, "S D0 D1")
        check.offsets(offsets)
        return ops.softmax_inplace_r(x, offsets, float(scale), *reserved)


def summarize_pages(
    pages: Tensor,
    indices: Tensor,
    lengths: Tensor,
    reduction: Summary,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Reduces the first `lengths[s]` keys of page `indices[s]` of [P, C, D]. Returns [P, D].

    Row p of the result summarizes page p, so `out[:, None]` is a pool of pages with one key each.
    Entries of length 0 are skipped.
    """
    _check_reduction(reduction, get_args(Summary))
    with ArgumentChecker() as check:
        check.floats("pages", pages, "P C D", is_view=True)
        check.page_lengths(indices, lengths)
        out = check.out(out, "P D", is_view=True)
        return ops.summarize_pages(pages, indices, lengths, reduction, out)


def top_k_pages(
    scores: Tensor,
    indices: Tensor,
    offsets: Tensor,
    budget: int,
    *,
    reserved_first: int = 0,
    reserved_last: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """Selects each sequence's reserved pages and its best others by `scores` [S], as [B, budget].

    A row holds values of `indices` in the sequence's order, padded with -1 if it has too few. A tie
    goes to the earlier page, and NaN counts as minus infinity.
    """
    budget = whole_number("budget", budget, least=1)
    reserved = _reserved(reserved_first, reserved_last)
    if sum(reserved) > budget:
        raise ValueError(f"budget is {budget}, less than the {sum(reserved)} reserved pages")
    with ArgumentChecker(budget=budget) as check:
        check.floats("scores", scores, "S")
        check.integers("indices", indices, "S")
        check.offsets(offsets)
        if out is None:
            out = indices.new_empty(len(offsets) - 1, budget)
        check.integers("out", out, "B budget", like="indices")
        return ops.top_k_pages(scores, indices, offsets, *reserved, out)


def _check_reduction(reduction: str, choices: tuple[str, ...]) -> None:
    if reduction not in choices:
        raise ValueError(f"reduction is {reduction!r}; it must be one of {', '.join(choices)}")


def _reserved(first: int, last: int) -> tuple[int, int]:
    return whole_number("reserved_first", first, 0), whole_number("reserved_last", last, 0)
