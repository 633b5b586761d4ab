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
    linears = [Linear(torch.empty(4, 8)) for _ in range(2)]
    pinned = invariance.choose_matmuls(linears)
    assert [linear.matmul for linear in linears] == [expected] * 2
    assert pinned == (["8x4"] if expected is Matmul.PINNED else [])
