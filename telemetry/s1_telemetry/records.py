"""Sinks receive a `Record`, and producers get a `DrainError` once delivery has failed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Record:
    sequence: int  # Records are numbered from 1 as they are reserved, and delivered in that order.
    step: int  # This counts the calls of `begin_step()` before the record was reserved.
    tensor: Tensor  # The tensor is on the CPU and owns its memory, so a sink may keep it.
    metadata: Any  # This is the object that the producer passed, not a copy.


Sink = Callable[[Record], object]


class DrainError(RuntimeError):
    """The drain has stopped permanently. `__cause__` is the original error, if there was one."""
