"""Carries a launch's inputs to the device in one copy, without waiting for the device.

Torch's allocator of pinned memory hands a block out again only when its copy has run.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16  # Triton compiles a kernel anew for a pointer that is aligned otherwise.

Table = np.ndarray | memoryview  # Contiguous, and not empty.


def _spans(tables: Sequence[Table]) -> Iterator[slice]:
    start = 0
    for table in tables:
        yield slice(start, start + table.nbytes)
        start += -(-table.nbytes // _ALIGNMENT) * _ALIGNMENT


def _views(memory: Tensor, tables: Sequence[Table]) -> list[Tensor]:
    return [
        memory[span].view(getattr(torch, array.dtype.name)).view(array.shape)
        for array, span in zip(map(np.asarray, tables), _spans(tables), strict=True)
    ]


def _joined(tables: Sequence[Table], device: torch.device) -> Tensor:
    spans = list(_spans(tables))
    joined = torch.empty(spans[-1].stop, dtype=torch.uint8, pin_memory=device.type == "cuda")
    host = joined.numpy().data
    for table, span in zip(tables, spans, strict=True):
        host[span] = (table if isinstance(table, memoryview) else table.data).cast("B")
    return joined


def to_device(tables: Sequence[Table], device: torch.device) -> list[Tensor]:
    """In new memory, for launches that no graph holds."""
    return _views(_joined(tables, device).to(device, non_blocking=True), tables)


class Staging:
    """Addresses that never change, for launches that a graph may hold."""

    def __init__(self, largest: Sequence[Table], device: torch.device) -> None:
        *_, last = _spans(largest)
        self._memory = torch.zeros(last.stop, dtype=torch.uint8, device=device)

    def views(self, tables: Sequence[Table]) -> list[Tensor]:
        """Where `upload` puts tables of these shapes. Only the last may come shorter."""
        return _views(self._memory, tables)

    def upload(self, tables: Sequence[Table]) -> None:
        joined = _joined(tables, self._memory.device)
        self._memory[: len(joined)].copy_(joined, non_blocking=True)
