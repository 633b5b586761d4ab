"""What sinks receive, and what a producer gets when they no longer can."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Record:
    sequence: int  # From 1, in the order of reservation, which is also the order of delivery.
    step: int  # How many times `begin_step()` had been called by then.
    tensor: Tensor  # On the CPU, in memory of its own.
    metadata: Any  # The very object that came with the tensor.


Sink = Callable[[Record], object]


class DrainError(RuntimeError):
    """The drain has stopped for good. `__cause__` is the original error, if there was one."""
