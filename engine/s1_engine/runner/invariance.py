"""Makes sure, at start-up, that a row's products have the same bits in a step of any size."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import torch

from s1_engine.models.layers import Linear, Matmul
from s1_engine.scheduler.shapes import MAX_STEP_ROWS, buckets_through

_SHIFT = 37  # Moves each row to another place in its tile.


def configure_blas() -> None:
    """Holds for the whole process. It comes before loading, since merging multiplies too."""
    torch.backends.cuda.preferred_blas_library("cublaslt")
    # The second flag forbids split-K, whose number of splits depends on the number of rows.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)


def pin_varying_products(linears: Iterable[Linear]) -> list[str]:
    """Gives each shape of product the fastest way that sums alike in every bucket.

    Returns the shapes that are left with our pinned kernel. Trying every bucket also compiles
    every kernel that a way uses.
    """
    by_shape = defaultdict(list)
    for linear in linears:
        by_shape[linear.weight.shape, linear.is_gated].append(linear)
    pinned = []
    for ((num_out, num_in), _), alike in by_shape.items():
        ways = (Matmul.FITTED, Matmul.LIBRARY)
        sound = (way for way in ways if _is_invariant(replace(alike[0], product=way)))
        product = next(sound, Matmul.PINNED)
        for linear in alike:
            linear.product = product
        if product is Matmul.PINNED:
            pinned.append(f"{num_in}x{num_out}")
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
