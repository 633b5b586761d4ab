"""Start-up's choice of a way to run each product."""

import pytest
import torch
import torch.nn.functional as F

from s1_engine.models.layers import Linear, Product
from s1_engine.steps import invariance
from s1_kernels import ops


def steady(x, weight, *_):
    return x[:, : len(weight)].clone()


def varying(x, weight, *_):
    return steady(x, weight) + (len(x) == 128)


@pytest.mark.parametrize(
    ("fitted", "library", "expected"),
    [
        (steady, varying, Product.FITTED),
        (varying, steady, Product.LIBRARY),
        (varying, varying, Product.PINNED),
    ],
)
def test_a_product_gets_the_fastest_way_that_keeps_its_bits(monkeypatch, fitted, library, expected):
    monkeypatch.setattr(ops, "fitted_linear", fitted)
    monkeypatch.setattr(F, "linear", library)
    linears = [Linear(torch.empty(4, 8)) for _ in range(2)]
    pinned = invariance.pin_varying_products(linears)
    assert [linear.product for linear in linears] == [expected] * 2
    assert pinned == (["8x4"] if expected is Product.PINNED else [])
