"""Turns too little memory into a refusal. It needs no torch, so it can guard torch's import too."""

import contextlib
import math
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import psutil

from s1_engine.core.errors import LoadError

_FOR_WEIGHTS = "one --modality or --dtype bfloat16 needs less"
_FOR_ALL = f"a smaller --cache-mib, {_FOR_WEIGHTS}"
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# Most of these come as a plain RuntimeError, OSError or ImportError.
_GPU_SHORTAGE = re.compile(r"OutOfMemoryError|CUDA.*out of memory|_ALLOC_FAILED", re.I)
_HOST_SHORTAGE = re.compile(
    r"MemoryError|(can't|cannot) allocate memory|bad_alloc|map segment", re.I
)


@contextlib.contextmanager
def refusing_shortage() -> Iterator[None]:
    """Also where the shortage has since been wrapped in another error, or blamed on a file."""
    try:
        yield
    except Exception as error:
        causes = "".join(_causes(error))
        for shortage, place in ((_GPU_SHORTAGE, "the GPU"), (_HOST_SHORTAGE, "this machine")):
            if shortage.search(causes):
                raise LoadError(f"{place} has too little free memory; {_FOR_ALL}") from error
        raise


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
        return int(_CONTAINER_LIMIT.read_text())
    except (OSError, ValueError):  # Without a limit, it is missing or says "max".
        return math.inf


def _causes(error: BaseException | None) -> Iterator[str]:
    while error:
        if not isinstance(error, LoadError):
            yield from traceback.format_exception_only(error)
        error = error.__cause__ or error.__context__
