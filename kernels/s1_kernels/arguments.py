"""Checks the tensors that a public operator is given. Each error names the argument at fault."""

import contextlib
import operator
from typing import Self

import torch
from torch import Tensor

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_INTEGERS = (torch.int32, torch.int64)
_MAY_BE_EMPTY = ("B", "S", "P")


def whole_number(name: str, value: int, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, not {type(value).__name__}") from None
    if number < least:
        raise ValueError(f"{name} is {number}; it must be at least {least}")
    return number


class ArgumentChecker(contextlib.ExitStack):
    """Checks one call's tensors against named axes, such as "B G D".

    The first tensor that has an axis sets its extent. Run the operator inside the `with` block,
    which selects the device and turns off gradients and autocast. The values of integer tensors are
    checked only on a CPU, because reading them from a GPU would synchronize.
    """

    def __init__(self, **extents: int) -> None:
        super().__init__()
        self._extents = {axis: (extent, "the call") for axis, extent in extents.items()}
        self._tensors: dict[str, Tensor] = {}

    def __enter__(self) -> Self:
        self.enter_context(torch.no_grad())
        return self

    def floats(
        self, name: str, tensor: Tensor, axes: str, *, is_view: bool = False, like: str = ""
    ) -> None:
        """A view needs only its last axis contiguous. `like` names a tensor whose dtype it has."""
        self._check(name, tensor, axes, _FLOATS, is_view, like)

    def integers(self, name: str, tensor: Tensor, axes: str, *, like: str = "") -> None:
        self._check(name, tensor, axes, _INTEGERS, False, like)

    def offsets(self, offsets: Tensor) -> None:
        if "B" in self._extents:
            extent, source = self._extents["B"]
            self._extents["B+1"] = extent + 1, source
        self.integers("offsets", offsets, "B+1")
        self._extents.setdefault("B", (len(offsets) - 1, "offsets"))
        if offsets.is_cpu:
            _check_range("offsets", offsets, self._extent("S"))
            if (offsets.diff() < 0).any():
                raise ValueError("offsets must never decrease")

    def page_table(self, indices: Tensor, offsets: Tensor) -> None:
        self.integers("indices", indices, "S")
        self.offsets(offsets)
        if indices.is_cpu:
            _check_range("indices", indices[offsets[0] : offsets[-1]], self._extent("P") - 1)

    def page_lengths(self, indices: Tensor, lengths: Tensor) -> None:
        self.integers("indices", indices, "S")
        self.integers("lengths", lengths, "S")
        if lengths.is_cpu:
            _check_range("lengths", lengths, self._extent("C"))
            _check_range("indices", indices[lengths > 0], self._extent("P") - 1)

    def out(self, out: Tensor | None, axes: str, *, is_view: bool = False) -> Tensor:
        """Returns `out` once it is checked, or else zeros in the first tensor's dtype."""
        if out is None:
            first = next(iter(self._tensors.values()))
            return first.new_zeros([self._extent(axis) for axis in axes.split()])
        self.floats("out", out, axes, is_view=is_view)
        if len(out) > 1 and out.stride(0) < out.shape[-1]:
            raise ValueError(f"out has strides {out.stride()}, so its rows overlap")
        return out

    def _extent(self, axis: str) -> int:
        return self._extents[axis][0]

    def _check(
        self,
        name: str,
        tensor: Tensor,
        axes: str,
        dtypes: tuple[torch.dtype, ...],
        is_view: bool,
        like: str,
    ) -> None:
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            kind = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"{name} must be a dense tensor, not {kind}")
        if tensor.dtype not in (dtypes := (self._tensors[like].dtype,) if like else dtypes):
            wanted = " or ".join(map(str, dtypes)) + (f", that of {like}" if like else "")
            raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {wanted}")
        self._check_shape(name, list(tensor.shape), axes.split())
        if not (tensor.is_contiguous() or (is_view and 1 in (tensor.stride(-1), tensor.shape[-1]))):
            part = "its last axis" if is_view else "it"
            raise ValueError(f"{name} has strides {tensor.stride()}; {part} must be contiguous")
        if not self._tensors:
            self._select_device(tensor.device)
        self._tensors[name] = tensor
        first_name, first = next(iter(self._tensors.items()))
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} on {first.device}")

    def _select_device(self, device: torch.device) -> None:
        if device.type == "cuda":
            self.enter_context(torch.cuda.device(device))  # Triton launches on the current device.
        elif torch.amp.is_autocast_available(device.type):
            self.enter_context(torch.autocast(device.type, enabled=False))  # Twins must stay fp32.

    def _check_shape(self, name: str, shape: list[int], axes: list[str]) -> None:
        def wrong(cause: str) -> ValueError:
            return ValueError(f"{name} has shape {shape}; it must be [{', '.join(axes)}]{cause}")

        if len(shape) != len(axes):
            raise wrong("")
        for axis, extent in zip(axes, shape, strict=True):
            expected, source = self._extents.setdefault(axis, (extent, name))
            if extent != expected:
                raise wrong(f", where {axis} is {expected} from {source}")
            if not extent and axis not in _MAY_BE_EMPTY:
                raise wrong(f", where {axis} is at least 1")


def _check_range(name: str, values: Tensor, most: int) -> None:
    if len(outside := values[(values < 0) | (values > most)]):
        raise ValueError(f"{name} holds {int(outside[0])}; its values must be from 0 to {most}")
