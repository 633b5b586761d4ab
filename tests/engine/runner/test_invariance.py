"""Start-up's choice of a matmul for each linear layer."""

import pytest
import torch
import torch.nn.functional as F

from s1_engine.models.layers import Linear, Matmul
from s1_engine.runner import invariance
from s1_kernels import ops


def steady(x, weight, *_):
    return x[:, : len(weight)].clone()


def varying(x, weight, *_):
    return steady(x, weight) + (len(x) == 128)


@pytest.mark.parametrize(
    ("fitted", "library", "expected"),
    [
        (steady, varying, Matmul.FITTED),
        (varying, steady, Matmul.LIBRARY),
        (varying, varying, Matmul.PINNED),
    ],
)
def test_a_linear_gets_the_fastest_matmul_that_is_batch_invariant(
    monkeypatch, fitted, library, expected
):
    monkeypatch.setattr(ops, "fitted_linear", fitted)
    monkeypatch.setattr(F, "linear", library)
    linears = [Linear(torch.ones(4, 8)) for _ in range(2)]
    pinned = invariance.choose_matmuls(linears)
    assert [linear.matmul for linear in linears] == [expected] * 2
    assert pinned == (["8x4"] if expected is Matmul.PINNED else [])


def test_another_order_of_summing_is_noticed_though_bf16_would_hide_it(monkeypatch):
    def backwards_if_small(x, weight, *_):
        terms = (x.float()[:, None] * weight.float()).unbind(2)
        return sum(terms[:: -1 if len(x) == 64 else 1]).to(x.dtype)

    torch.manual_seed(0)
    x, weight = torch.randn(128, 88).bfloat16(), torch.randn(4, 88).bfloat16()
    assert torch.equal(backwards_if_small(x[:64], weight), backwards_if_small(x, weight)[:64])
    monkeypatch.setattr(ops, "fitted_linear", backwards_if_small)
    monkeypatch.setattr(F, "linear", backwards_if_small)
    assert invariance.choose_matmuls([Linear(weight)]) == ["88x4"]
