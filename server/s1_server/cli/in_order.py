"""A concurrent `map` over a source that may be endless, or may keep its reader waiting.

`ThreadPoolExecutor.map` reads all of its source first, and its threads hold up the program's exit.
Here one daemon thread reads the source, and each call has its own.
"""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_LEAD = 4  # Times the concurrency: the calls that may start while an earlier result is awaited.


def map_in_order(
    function: Callable[[_Item], _Result], items: Iterable[_Item], concurrency: int
) -> Iterator[_Result]:
    """An exception, of the function or of the source, is raised in its turn."""
    turns: queue.Queue[Future[_Result] | Exception | None] = queue.Queue(_LEAD * concurrency)
    vacancies = threading.Semaphore(concurrency)

    def call(item: _Item, future: Future[_Result]) -> None:
        try:
            future.set_result(function(item))
        except Exception as error:
            future.set_exception(error)
        vacancies.release()

    def start_calls() -> None:
        try:
            for item in items:
                vacancies.acquire()
                future: Future[_Result] = Future()
                threading.Thread(target=call, args=(item, future), daemon=True).start()
                turns.put(future)
            turns.put(None)
        except Exception as error:
            turns.put(error)

    threading.Thread(target=start_calls, daemon=True).start()
    while (turn := turns.get()) is not None:
        if isinstance(turn, Exception):
            raise turn
        yield turn.result()
