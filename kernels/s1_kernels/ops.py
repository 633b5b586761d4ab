"""The operators that models call: Triton on a GPU, the twin elsewhere. The twins document them."""

import functools
import importlib
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from torch import Tensor

from s1_kernels import twins

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@functools.cache
def _kernel(name: str) -> Callable:
    # Imported on first use: Triton exists only on Linux.
    return getattr(importlib.import_module("s1_kernels.gpu"), name)


def _by_device(
    twin: Callable[Concatenate[Tensor, _Arguments], _Result],
) -> Callable[Concatenate[Tensor, _Arguments], _Result]:
    def operator(first: Tensor, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        chosen = _kernel(twin.__name__) if first.is_cuda else twin
        return chosen(first, *args, **kwargs)

    return operator


add_norm = _by_device(twins.add_norm)
causal_conv = _by_device(twins.causal_conv)
delta_rule = _by_device(twins.delta_rule)
full_attention = _by_device(twins.full_attention)
gated_norm = _by_device(twins.gated_norm)
head_logits = _by_device(twins.head_logits)
paged_attention = _by_device(twins.paged_attention)
pinned_linear = _by_device(twins.pinned_linear)
rotate = _by_device(twins.rotate)
store_pages = _by_device(twins.store_pages)
swiglu = _by_device(twins.swiglu)
