"""The operators that models call: Triton on a GPU, the twin elsewhere. The twins document them."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Concatenate, ParamSpec, TypeVar, cast

from torch import Tensor

from s1_kernels import twins

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# The kernels that use tensor cores, which compilers have been seen to get silently wrong. Running
# any of them twice leaves the same state as running it once.
_CROSS_CHECKED = (
    "delta_rule",
    "fitted_linear",
    "full_attention",
    "mm_bpr",
    "paged_attention",
    "pinned_linear",
)
_MAX_RELATIVE_ERROR = 0.05  # Ten times what rounding to bf16 costs them.
_unchecked: ContextVar[set[str] | None] = ContextVar("unchecked", default=None)


class KernelMismatch(Exception):
    """A kernel, as compiled for this card, does not compute what its twin does."""


@contextlib.contextmanager
def cross_checking() -> Iterator[None]:
    """Holds the first launch of each such kernel against its twin. Inputs must fill every row."""
    token = _unchecked.set(set(_CROSS_CHECKED))
    try:
        yield
    finally:
        _unchecked.reset(token)


def _compare(name: str, ours: Tensor, expected: Tensor) -> None:
    gap, size = (ours.float() - expected.float()).norm(), expected.float().norm()
    if not gap <= _MAX_RELATIVE_ERROR * size:
        raise KernelMismatch(f"the {name} kernel is {gap / size:.0%} off its PyTorch twin")


@functools.cache
def _kernel(name: str) -> Callable:
    # Imported on first use: Triton exists only on Linux.
    return getattr(importlib.import_module("s1_kernels.gpu"), name)


def _by_device(
    twin: Callable[Concatenate[Tensor, _Arguments], _Result],
) -> Callable[Concatenate[Tensor, _Arguments], _Result]:
    name = twin.__name__

    def operator(first: Tensor, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not first.is_cuda:
            return twin(first, *args, **kwargs)
        result = _kernel(name)(first, *args, **kwargs)
        if (unchecked := _unchecked.get()) and name in unchecked:
            unchecked.remove(name)
            ours = result.clone()  # The twin may write to the same place.
            _compare(name, ours, cast(Tensor, twin(first, *args, **kwargs)))
        return result

    return operator


add_norm = _by_device(twins.add_norm)
causal_conv = _by_device(twins.causal_conv)
delta_rule = _by_device(twins.delta_rule)
fitted_linear = _by_device(twins.fitted_linear)
full_attention = _by_device(twins.full_attention)
gated_norm = _by_device(twins.gated_norm)
gelu_linear = _by_device(twins.gelu_linear)
head_logits = _by_device(twins.head_logits)
mean_queries = _by_device(twins.mean_queries)
mm_bpr = _by_device(twins.mm_bpr)
mm_rpr = _by_device(twins.mm_rpr)
mm_rrr = _by_device(twins.mm_rrr)
paged_attention = _by_device(twins.paged_attention)
pinned_linear = _by_device(twins.pinned_linear)
reduce_rr = _by_device(twins.reduce_rr)
rotate = _by_device(twins.rotate)
softmax_inplace_r = _by_device(twins.softmax_inplace_r)
store_pages = _by_device(twins.store_pages)
summarize_pages = _by_device(twins.summarize_pages)
swiglu = _by_device(twins.swiglu)
top_k_pages = _by_device(twins.top_k_pages)
