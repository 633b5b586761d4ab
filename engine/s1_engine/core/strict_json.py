"""Parses JSON strictly. Python's parser accepts repeated keys, NaN and lone surrogates."""

import json
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any, NoReturn

# This is a high half with no low half after it, or a low half with no high half before it.
_LONE_SURROGATE = re.compile(
    r"\\u[dD](?:[89abAB]..(?!\\u[dD][c-fC-F])|[c-fC-F](?<!\\u[dD][89abAB]..\\u[dD].)..)"
)
_MAX_DEPTH = 200  # `json.dumps` can recurse this deep wherever it is called from.
_MAX_QUOTED = 80
_CONTAINERS = {dict, list}

# Prompts spell JSON this way.
dumps = json.JSONEncoder(ensure_ascii=False).encode


def loads(text: str) -> Any:
    """Raises a `ValueError` that names the cause."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        _too_deep()
    num_brackets = text.count("[") + text.count("{")  # With few, there is no need to look.
    if num_brackets > _MAX_DEPTH and sum(1 for _ in levels(value)) > _MAX_DEPTH:
        _too_deep()
    if "\\" in text and (half := _LONE_SURROGATE.search(text.replace("\\\\", "  "))):
        place = f"{half[0]} at character {half.start()}"
        raise ValueError(f"{place} is a lone surrogate: half of an emoji, from a string cut in two")
    return value


def levels(value: Any) -> Iterator[list[Any]]:
    """Yields the objects and arrays at each depth, outermost first."""
    level = [[value]]
    while True:
        members = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [v for v in chain.from_iterable(members) if type(v) in _CONTAINERS]):
            return
        yield level


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key[:_MAX_QUOTED]!r} twice")
    return found


def _float(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError(f"{spelling[:_MAX_QUOTED]} is not a finite number")
    return number


def _int(spelling: str) -> int:
    if len(spelling) > sys.float_info.max_10_exp:
        _float(spelling)
    return int(spelling)


def _too_deep() -> NoReturn:
    raise ValueError(f"its JSON is nested too deeply, past {_MAX_DEPTH} levels") from None


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=_float, parse_int=_int, parse_constant=_float
)
