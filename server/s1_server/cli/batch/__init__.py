"""Sends many requests concurrently, for `s1 predict --requests`, `s1 eval` and `s1 replay`."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import ThreadPool
from typing import NamedTuple, Protocol, TypeVar

import grpc
from tqdm import tqdm

from s1_engine.core.errors import InvalidRequest
from s1_server.cli.background import read_ahead
from s1_server.cli.batch.sender import ServerGone
from s1_server.cli.terminal import CommandError, shortened

# These are the fault of one item, and leave the others to be sent.
ITEM_ERRORS = ValueError, InvalidRequest, CommandError, OSError, grpc.RpcError
_MAX_MESSAGE_CHARS = 600  # Protobuf's errors quote a bad value in full.
_READ_AHEAD = 4  # This many items for each worker may be read before the oldest is answered.


class Item(Protocol):
    @property
    def name(self) -> str:
        """Says where the item is, such as "line 3"."""


class Failure(NamedTuple):
    code: str
    message: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, grpc.RpcError):
            return cls(error.code().name, error.details() or "")
        return cls("INVALID_ARGUMENT", shortened(str(error), _MAX_MESSAGE_CHARS))


_Item = TypeVar("_Item", bound=Item)
_Result = TypeVar("_Result")


@contextlib.contextmanager
def in_order(
    work: Callable[[_Item], _Result], items: Iterable[_Item], concurrency: int, total: int | None
) -> Iterator[Iterator[tuple[_Item, _Result | Failure]]]:
    """Gives each item with its result, under a progress bar. A bad item affects no other."""

    def attempt(item: _Item) -> tuple[_Item, _Result | Failure]:
        try:
            return item, work(item)
        except ServerGone as error:
            raise CommandError(f"{error}; {item.name} and those after it have no result") from None
        except ITEM_ERRORS as error:
            return item, Failure.of(error)

    def results() -> Iterator[tuple[_Item, _Result | Failure]]:
        calls, num_failed = (pool.apply_async(attempt, (item,)) for item in items), 0
        for call in filter(None, read_ahead(calls, _READ_AHEAD * concurrency)):
            item, result = call.get()
            num_failed += isinstance(result, Failure)
            bar.set_postfix(failed=num_failed, refresh=False)
            bar.update()
            yield item, result

    # The exit would wait for a ThreadPoolExecutor's workers, and so for their retry delays.
    with (
        ThreadPool(concurrency) as pool,
        tqdm(total=total, unit=" requests", leave=False, disable=not sys.stderr.isatty()) as bar,
    ):
        yield results()


def count_for_bar(items: Iterable[object]) -> int | None:
    """Reads the items only if there is a terminal to show the bar."""
    return sum(1 for _ in items) if sys.stderr.isatty() else None
