"""What the formats' readers have in common."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from s1_engine.core.errors import InvalidRequest

_Part = TypeVar("_Part")

# Takes a width and a height, and raises if they are past a limit. It precedes any allocation.
SizeCheck = Callable[[int, int], None]


class Stored(NamedTuple):
    pixels: Image.Image | np.ndarray  # An array is uint8 [height, width, 3 or 4]: RGB or RGBA.
    orientation: int = 1  # As EXIF numbers them.


def damaged(how: str) -> InvalidRequest:
    return InvalidRequest("image", f"is damaged or cut short ({how})")


def several_frames() -> InvalidRequest:
    return InvalidRequest("image", "has several frames; send one")


def unsupported(what: str) -> InvalidRequest:
    return InvalidRequest("image", f"is {what}, which is not supported; send a plain PNG")


def too_many(limit: int, parts: str) -> InvalidRequest:
    return InvalidRequest("image", f"has more than {limit} {parts}, the limit; send a plain PNG")


def at_most(limit: int, name: str, parts: Iterable[_Part]) -> Iterator[_Part]:
    """A part may take only a few bytes, and a file of millions would hold a worker for seconds."""
    remaining = iter(parts)
    yield from itertools.islice(remaining, limit)
    for _ in remaining:
        raise too_many(limit, name)
