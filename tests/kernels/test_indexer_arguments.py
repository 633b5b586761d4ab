"""The public operators refuse bad arguments by name, and load torch only when first used."""

import subprocess
import sys

import pytest
import torch

from s1_kernels import (
    mm_bpr,
    mm_rpr,
    mm_rrr,
    reduce_rr,
    softmax_inplace_r,
    summarize_pages,
    top_k_pages,
)

ints = torch.IntTensor
Q, PAGES, X = torch.ones(2, 3, 8), torch.ones(5, 4, 8), torch.ones(3, 4, 2)
INDICES, OFFSETS = ints([0, 4, 2]), ints([0, 1, 3])
GOOD = {
    mm_bpr: {"queries": Q, "pages": PAGES, "indices": INDICES, "offsets": OFFSETS},
    mm_rrr: {"queries": PAGES, "pages": PAGES, "offsets": OFFSETS},
    mm_rpr: {"queries": PAGES[:3], "pages": PAGES, "indices": INDICES, "offsets": OFFSETS},
    reduce_rr: {"x": X, "offsets": OFFSETS, "axis": 1, "reduction": "sum"},
    softmax_inplace_r: {"x": X, "offsets": OFFSETS},
    summarize_pages: {"pages": PAGES, "indices": INDICES, "lengths": INDICES, "reduction": "max"},
    top_k_pages: {"scores": torch.ones(3), "indices": INDICES, "offsets": OFFSETS, "budget": 2},
}


@pytest.mark.parametrize(
    ("operator", "name", "value", "message"),
    [
        (mm_bpr, "queries", Q[0], r"has shape \[3, 8\]; it must be \[B, G, D\]"),
        (mm_bpr, "queries", Q[:, :0], "where G is at least 1"),
        (mm_bpr, "queries", Q.double(), "has dtype torch.float64"),
        (mm_bpr, "queries", Q.to_sparse(), "must be a dense tensor"),
        (mm_bpr, "queries", torch.ones(2, 3, 16)[..., ::2], r"has strides \(48, 16, 2\)"),
        (mm_bpr, "pages", PAGES[..., :7], "where D is 8 from queries"),
        (mm_bpr, "pages", PAGES.half(), "must be torch.float32, that of queries"),
        (mm_bpr, "pages", PAGES.to("meta"), "is on meta, but queries on cpu"),
        (mm_bpr, "indices", [0, 4, 2], "must be a dense tensor, not list"),
        (mm_bpr, "indices", INDICES.float(), "must be torch.int32 or torch.int64"),
        (mm_bpr, "indices", ints([0, 5, 2]), "holds 5; its values must be from 0 to 4"),
        (mm_bpr, "indices", ints([0] * 6)[::2], r"has strides \(2,\)"),
        (mm_bpr, "offsets", ints([0, 3]), r"where B\+1 is 3 from queries"),
        (mm_bpr, "offsets", ints([0, 1, 4]), "holds 4"),
        (mm_bpr, "offsets", ints([0, 2, 1]), "must never decrease"),
        (mm_bpr, "out", torch.ones(3, 3, 4), "where C is 4 from pages"),
        (mm_bpr, "out", torch.ones(3, 3, 4).mT, "it must be contiguous"),
        (mm_bpr, "out", torch.ones(3, 4, 3).int(), "has dtype torch.int32"),
        (mm_rrr, "pages", PAGES[:4], "where S is 5 from queries"),
        (mm_rrr, "offsets", ints([]), r"where B\+1 is at least 1"),
        (mm_rpr, "indices", INDICES[:2], "where S is 3 from queries"),
        (mm_rpr, "indices", -INDICES, "holds -4"),
        (reduce_rr, "x", X.mT, "it must be contiguous"),
        (reduce_rr, "axis", 0, "must be 1 or 2"),
        (reduce_rr, "axis", 1.0, "must be 1 or 2"),
        (reduce_rr, "reduction", "median", "one of mean, max, min, l2, sum"),
        (reduce_rr, "out", torch.ones(3, 4), "where D1 is 2 from x"),
        (softmax_inplace_r, "x", X[0], r"must be \[S, D0, D1\]"),
        (softmax_inplace_r, "scale", torch.ones(()), "must be a number"),
        (softmax_inplace_r, "reserved_last", -1, "must be at least 0"),
        (summarize_pages, "reduction", "sum", "one of mean, max, min$"),
        (summarize_pages, "lengths", ints([1, 5, 1]), "holds 5"),
        (summarize_pages, "indices", ints([9, 1, 7]), "holds 7"),
        (summarize_pages, "out", torch.ones(8).expand(5, 8), "its rows overlap"),
        (top_k_pages, "scores", X, r"must be \[S\]"),
        (top_k_pages, "budget", 0, "must be at least 1"),
        (top_k_pages, "budget", 2.5, "must be an int"),
        (top_k_pages, "out", torch.ones(2, 3).int(), "where budget is 2"),
        (top_k_pages, "out", torch.ones(2, 2).long(), "that of indices"),
    ],
)
def test_an_error_names_the_argument_and_its_fault(operator, name, value, message):
    operator(**GOOD[operator])
    with pytest.raises((TypeError, ValueError), match=f"^{name} .*{message}|^{name} {message}"):
        operator(**GOOD[operator] | {name: value})


def test_the_reserved_pages_must_fit_the_budget():
    with pytest.raises(ValueError, match="budget is 2, less than the 3 reserved pages"):
        top_k_pages(**GOOD[top_k_pages], reserved_first=2, reserved_last=1)


def test_torch_is_loaded_by_the_first_operator_and_not_before():
    code = (
        "import sys, s1_kernels.tables; assert 'torch' not in sys.modules\n"
        "from s1_kernels import *; assert 'torch' in sys.modules and callable(mm_bpr)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
