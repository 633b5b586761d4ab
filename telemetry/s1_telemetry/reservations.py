"""Records that are written later than they are reserved: by the caller, or by a graph's replay."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from s1_telemetry.ring import Cell, Ring

# Kept for good. A graph may outlive its tap, and would take whatever next lay there for addresses.
_captured_targets: dict[int, Tensor] = {}


class Reservation:
    """A record's memory. Write `tensor` on the current stream, publish, and then let go of both.

    Kernels can write to `tensor.data_ptr()` also when the record has gone to the host.
    """

    def __init__(self, ring: Ring, cell: Cell, on_filled: Callable[[], None]) -> None:
        self.sequence = cell.sequence
        self.tensor = ring.tensor(cell)
        self._mark = ring.mark(cell.sequence)
        self._on_filled = on_filled

    def publish(self) -> None:
        self._mark.fill_(self.sequence)
        self._on_filled()

    def cancel(self) -> None:
        """In place of `publish`: the drain skips the record."""
        self._mark.fill_(-self.sequence)

    def _hand_to_device(self, target: Tensor) -> None:
        _kernels().aim(target, self.tensor, self._mark, self.sequence)
        self._on_filled()


class Tap:
    """Call it with a tensor, eagerly or in a graph. It copies only on the run after an `arm()`."""

    def __init__(
        self,
        reserve: Callable[[tuple[int, ...], torch.dtype, Any], Reservation | None],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        target: Tensor,
    ) -> None:
        self._reserve, self._shape, self._dtype = reserve, shape, dtype
        self._target = target  # What is armed on a GPU, as its kernels read it.
        self._armed: Reservation | None = None  # The same on a CPU.

    def arm(self, metadata: Any = None) -> None:
        """Reserves the record that the next run on the current stream will write and publish.

        If no run has followed the last call, that one's record is cancelled.
        """
        if not (reservation := self._reserve(self._shape, self._dtype, metadata)):
            return
        try:
            if self._target.is_cuda:
                reservation._hand_to_device(self._target)
            else:
                if self._armed:
                    self._armed.cancel()
                self._armed = reservation
        except BaseException:
            reservation.cancel()
            raise

    def __call__(self, tensor: Tensor) -> None:
        given = tuple(tensor.shape), tensor.dtype, tensor.device
        if given != (expected := (self._shape, self._dtype, self._target.device)):
            raise ValueError(f"this tap takes a tensor of {expected}, not of {given}")
        if tensor.is_cuda:
            if torch.cuda.is_current_stream_capturing():
                _captured_targets[id(self._target)] = self._target
            _kernels().copy_and_publish(tensor.detach(), self._target)
        elif reservation := self._armed:
            reservation.tensor.copy_(tensor.detach())
            self._armed = None
            reservation.publish()


def _kernels() -> ModuleType:
    return importlib.import_module("s1_telemetry.tap_kernels")  # Triton exists only on Linux.
