"""Carries a launch's inputs to the device in one copy."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16  # Triton compiles a kernel anew for a pointer that is aligned otherwise.


def _spans(arrays: Sequence[np.ndarray]) -> Iterator[slice]:
    start = 0
    for array in arrays:
        yield slice(start, start + array.nbytes)
        start += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT


def _views(memory: Tensor, arrays: Sequence[np.ndarray]) -> list[Tensor]:
    return [
        memory[span].view(getattr(torch, array.dtype.name)).view(array.shape)
        for array, span in zip(arrays, _spans(arrays), strict=True)
    ]


def _write(memory: Tensor, arrays: Sequence[np.ndarray]) -> int:
    """Gives the number of bytes in use."""
    host, end = memory.numpy(), 0
    for array, span in zip(arrays, _spans(arrays), strict=True):
        host[span], end = array.reshape(-1).view(np.uint8), span.stop
    return end


def to_device(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """In new memory, for launches that no graph holds. Does not wait for the device."""
    *_, last = _spans(arrays)
    host = torch.empty(last.stop, dtype=torch.uint8, pin_memory=device.type == "cuda")
    _write(host, arrays)
    return _views(host.to(device, non_blocking=True), arrays)


class Staging:
    """Addresses that never change, for launches that a graph may hold."""

    def __init__(self, largest: Sequence[np.ndarray], device: torch.device) -> None:
        *_, last = _spans(largest)
        on_gpu = device.type == "cuda"
        self._host = torch.zeros(last.stop, dtype=torch.uint8, pin_memory=on_gpu)
        self._device = self._host.to(device)
        self._copied = torch.cuda.Event() if on_gpu else None

    def views(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        """Where `upload` puts arrays of these shapes. Only the last may come shorter."""
        return _views(self._device, arrays)

    def upload(self, arrays: Sequence[np.ndarray]) -> None:
        if self._copied:
            self._copied.synchronize()  # The last copy may still be reading the host buffer.
        end = _write(self._host, arrays)
        if self._copied:
            self._device[:end].copy_(self._host[:end], non_blocking=True)
            self._copied.record()
