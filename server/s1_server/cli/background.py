"""Reads a source that may block, such as a pipe or a stream of records, on another thread."""

import queue
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")


def read_ahead(
    items: Iterable[_Item], max_queued: int, tick_seconds: float | None = None
) -> Iterator[_Item | None]:
    """Yields the items in order, and None each time that `tick_seconds` pass without one.

    The thread is a daemon, so an idle source does not hold up the exit. Its errors are raised here.
    """
    queued: queue.Queue[_Item | Exception] = queue.Queue(max_queued)

    def read_all() -> None:
        try:
            for item in items:
                queued.put(item)
            queued.put(StopIteration())
        except Exception as error:
            queued.put(error)

    threading.Thread(target=read_all, daemon=True).start()
    while True:
        try:
            item = queued.get(timeout=tick_seconds)
        except queue.Empty:
            item = None
        if isinstance(item, StopIteration):
            return
        if isinstance(item, Exception):
            raise item
        yield item
