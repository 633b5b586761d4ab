"""Turns too little memory into a refusal. It needs no torch, so it can guard torch's import too."""

import contextlib
import errno
import math
from collections.abc import Iterator
from pathlib import Path

import psutil

from s1_engine.core.errors import LoadError
from s1_engine.core.faults import causes
from s1_engine.core.files import one_line

_FOR_WEIGHTS = "one --modality or --dtype bfloat16 needs less"
_FOR_ALL = f"a smaller --cache-mib or --max-prompt-tokens, {_FOR_WEIGHTS}"
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@contextlib.contextmanager
def refusing_failures() -> Iterator[None]:
    """Turns the ways in which loading runs out of memory into a `LoadError` of one line."""
    try:
        yield
    except (LoadError, ImportError, MemoryError, OSError, RuntimeError) as error:
        cause = causes(error)[-1]  # A shortage may since have been blamed on a file.
        if type(cause).__name__ == "OutOfMemoryError":
            raise LoadError(f"the GPU has too little free memory; {_FOR_ALL}") from error
        if isinstance(cause, MemoryError) or getattr(cause, "errno", None) == errno.ENOMEM:
            raise LoadError(f"this machine has too little free memory; {_FOR_ALL}") from error
        if isinstance(error, LoadError):
            raise
        # Torch's host allocator, cuBLAS and the linker report a shortage only in their own words.
        raise LoadError(f"start-up failed: {type(error).__name__}: {one_line(error)}") from error


def require_host_room(weight_bytes: int, cache_bytes: int = 0) -> None:
    """Linux grants memory that it does not have, and kills the process that comes to use it.

    The weights are written at once. The cache fills slowly, and by then other programs may be gone.
    """
    memory, swap, limit = psutil.virtual_memory(), psutil.swap_memory(), _container_bytes()
    free, total = min(memory.available, limit) + swap.free, min(memory.total, limit) + swap.total
    if weight_bytes > free:
        raise LoadError(
            f"too little memory: the weights take {_gib(weight_bytes)}, "
            f"and {_gib(free)} is free; {_FOR_WEIGHTS}"
        )
    if weight_bytes + cache_bytes > total:
        raise LoadError(
            f"too little memory: weights and cache take {_gib(weight_bytes + cache_bytes)}, "
            f"and there is {_gib(total)} in all; {_FOR_ALL}"
        )


def _gib(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:,.1f} GiB"


def _container_bytes() -> float:
    try:
        return int(CONTAINER_LIMIT.read_text())
    except (OSError, ValueError):  # Without a limit, it is missing or says "max".
        return math.inf
