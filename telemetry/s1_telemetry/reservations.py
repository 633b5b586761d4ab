"""A record can be reserved now and written later, by the caller or by a CUDA graph's replay."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from s1_telemetry.ring import Entry, Ring

# These are never freed. A graph may outlive its tap, and would read reused memory as addresses.
_captured_targets: dict[int, Tensor] = {}


class Reservation:
    """Holds one record's memory. Write `tensor` on the current stream, and then call `publish`.

    Neither may be used after that. Kernels can write to `tensor.data_ptr()` even when the record
    did not fit in the ring, since it is then in pinned host memory.
    """

    def __init__(self, ring: Ring, entry: Entry, on_filled: Callable[[], None]) -> None:
        self.sequence = entry.sequence
        self.tensor = ring.tensor(entry)
        self._flag = ring.flag(entry.sequence)
        self._on_filled = on_filled

    def publish(self) -> None:
        self._flag.fill_(self.sequence)
        self._on_filled()

    def cancel(self) -> None:
        """Makes the drain skip this record. Call it instead of `publish`."""
        self._flag.fill_(-self.sequence)

    def _arm_on_device(self, target: Tensor) -> None:
        _kernels().arm(target, self.tensor, self._flag, self.sequence)
        self._on_filled()


class Tap:
    """Records the tensor that it is called with, eagerly or in a graph, once after each `arm()`."""

    def __init__(
        self,
        reserve: Callable[[tuple[int, ...], torch.dtype, Any], Reservation | None],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        target: Tensor,
    ) -> None:
        self._reserve, self._shape, self._dtype = reserve, shape, dtype
        self._target = target  # On a GPU, the kernels read the armed record's addresses from here.
        self._armed: Reservation | None = None  # On a CPU, this is the armed record.

    def arm(self, metadata: Any = None) -> None:
        """Reserves the record that the next run on the current stream will write and publish.

        If the tap is still armed from an earlier call, that call's record is cancelled.
        """
        if not (reservation := self._reserve(self._shape, self._dtype, metadata)):
            return
        try:
            if self._target.is_cuda:
                reservation._arm_on_device(self._target)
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
    return importlib.import_module("s1_telemetry.tap_kernels")  # Triton is only on Linux.
