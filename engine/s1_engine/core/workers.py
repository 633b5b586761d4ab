"""A thread pool for work that is too heavy for the event loop."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_Result = TypeVar("_Result")

_THREADS = 8


class Workers:
    def __init__(self, name: str) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, name)
        self._open: dict[object, Callable[[], Any]] = {}

    @property
    def is_backed_up(self) -> bool:
        return len(self._open) > _THREADS

    def submit(self, function: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        """Cancelling the future frees `arguments`, which the executor's own queue would keep."""
        self._open[key := object()] = functools.partial(function, *arguments)
        future = self._threads.submit(lambda: self._open[key]())
        future.add_done_callback(lambda _: self._open.pop(key))
        return future

    def close(self) -> None:
        self._threads.shutdown(wait=False)
