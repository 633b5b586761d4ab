"""Carries a launch's inputs to the device in one copy, without waiting for the device.

Torch's allocator of pinned memory hands a block out again only when its copy has run.
"""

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


def _joined(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    spans = list(_spans(arrays))
    joined = torch.empty(spans[-1].stop, dtype=torch.uint8, pin_memory=device.type == "cuda")
    host = joined.numpy()
    for array, span in zip(arrays, spans, strict=True):
        host[span] = array.reshape(-1).view(np.uint8)
    return joined


def to_device(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """In new memory, for launches that no graph holds."""
    return _views(_joined(arrays, device).to(device, non_blocking=True), arrays)


class Staging:
    """Addresses that never change, for launches that a graph may hold."""

    def __init__(self, largest: Sequence[np.ndarray], device: torch.device) -> None:
        *_, last = _spans(largest)
        self._memory = torch.zeros(last.stop, dtype=torch.uint8, device=device)

    def views(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        """Where `upload` puts arrays of these shapes. Only the last may come shorter."""
        return _views(self._memory, arrays)

    def upload(self, arrays: Sequence[np.ndarray]) -> None:
        joined = _joined(arrays, self._memory.device)
        self._memory[: len(joined)].copy_(joined, non_blocking=True)
