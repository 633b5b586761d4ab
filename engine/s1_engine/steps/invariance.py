"""Makes sure, at start-up, that a row's products have the same bits in a step of any size."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from s1_engine.models.layers import Linear
from s1_engine.steps.shapes import MAX_STEP_ROWS, buckets_through

_SHIFT = 37  # Moves each row to another place in its tile.


def configure_blas() -> None:
    """Holds for the whole process. It comes before loading, since merging multiplies too."""
    torch.backends.cuda.preferred_blas_library("cublaslt")
    # The second flag forbids split-K, whose number of splits depends on the number of rows.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)


def pin_varying_products(linears: Iterable[Linear]) -> list[str]:
    """Moves each shape of product that cuBLASLt sums differently by bucket to our own kernel.

    Returns those shapes.
    """
    by_shape = defaultdict(list)
    for linear in linears:
        by_shape[linear.weight.shape].append(linear)
    pinned = []
    for (num_out, num_in), alike in by_shape.items():
        if not _is_invariant(alike[0]):
            pinned.append(f"{num_in}x{num_out}")
            for linear in alike:
                linear.is_pinned = True
    return pinned


def _is_invariant(linear: Linear) -> bool:
    weight = linear.weight
    generator = torch.Generator(weight.device).manual_seed(0)
    x = weight.new_empty(MAX_STEP_ROWS, weight.shape[1]).normal_(generator=generator)
    shifted, expected = x.roll(_SHIFT, 0), linear(x).roll(_SHIFT, 0)
    return all(
        torch.equal(linear(shifted[:rows]), expected[:rows])
        for rows in buckets_through(MAX_STEP_ROWS)
    )
