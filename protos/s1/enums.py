"""Gives the protocol's enum values short names, such as "step" for RECORD_KIND_STEP."""

import functools
from typing import Any


@functools.cache
def by_short_name(enum: Any) -> dict[str, int]:
    """Maps short names to numbers, leaving out the unspecified value."""
    prefix = enum.Name(0).removesuffix("UNSPECIFIED")
    return {name.removeprefix(prefix).lower(): number for name, number in enum.items() if number}


@functools.cache
def short_name(enum: Any, number: int) -> str:
    """Returns "" for the unspecified value, and digits for one that only a newer server knows."""
    names = {known: name for name, known in by_short_name(enum).items()}
    return names.get(number, str(number or ""))


def number_of(enum: Any, value: int | str) -> int:
    """Takes a number, a name or a short name."""
    if not isinstance(value, str):
        return value
    numbers = dict(enum.items()) | by_short_name(enum)
    if value not in numbers:
        raise ValueError(f"{value!r} is not one of {', '.join(by_short_name(enum))}")
    return numbers[value]
