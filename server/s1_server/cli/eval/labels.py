"""Finds the option that a label names, however a person or a spreadsheet has written it."""

import functools
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence

from s1_engine.core.messages import Question
from s1_server.cli.terminal import shortened

_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?(e[+-]?\d+)?")
_NOUL_SPELLINGS = ("false", "true"), ("no", "yes"), ("n", "y"), ("0", "1")
_SHOWN_OPTIONS = 8


def fold(text: str) -> str:
    """Removes the differences that nobody means: of case, blanks and Unicode's forms."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def index_of(label: object, question: Question) -> int:
    if not isinstance(label, str | int | float):
        raise ValueError(f"the label of {question.id!r} must be a string, a number, true or false")
    text = label if isinstance(label, str) else json.dumps(label)
    ids = [option.id for option in question.options]
    for exact in (text, text.strip()):
        if question.type == "choice" and exact in ids:
            return ids.index(exact)
    key = _key(text)
    for names in _folded_names(question):
        if (count := names.count(key)) == 1:
            return names.index(key)
        if count:
            raise ValueError(f"the label {text!r} fits {count} options of {question.id!r}")
    cause = f"is no answer to {question.id!r}, which takes {_described(question)}"
    raise ValueError(f"the label {shortened(text, 60)!r} {cause}")


@functools.lru_cache(maxsize=256)  # Most files ask the same questions in every row.
def _folded_names(question: Question) -> list[list[str | float]]:
    return [list(map(_key, names)) for names in _names(question)]


def _names(question: Question) -> Iterator[Sequence[str]]:
    """Yields each way to name all the options. An earlier one outranks a later."""
    ids, texts = [o.id for o in question.options], [o.label for o in question.options]
    if question.type == "noul":
        yield from _NOUL_SPELLINGS
    elif question.type == "choice":
        yield from (ids, texts)
    elif numbers := _own_numbers(texts) or _own_numbers(ids):
        yield from (texts, numbers, ["" if _NUMBER.fullmatch(id) else id for id in ids])
    else:
        yield from (texts, ids, [str(level) for level in range(len(ids))])


def _own_numbers(levels: list[str]) -> list[str]:
    """Levels such as "1 star" to "5 stars" go by those numbers, and not by their index from 0."""
    starts = [_NUMBER.match(level.strip()) for level in levels]
    numbers = [start[0] for start in starts if start]
    is_run = all(float(b) - float(a) == 1 for a, b in itertools.pairwise(numbers))
    are_bare = numbers == [level.strip() for level in levels]
    return numbers if len(numbers) == len(levels) and (is_run or are_bare) else []


def _key(text: str) -> str | float:
    """A spreadsheet may rewrite 2 as 2.0, or 007 as 7."""
    return float(folded) if _NUMBER.fullmatch(folded := fold(text)) else folded


def _described(question: Question) -> str:
    if question.type == "noul":
        return "yes or no, true or false, or 1 or 0"
    texts, ids = [o.label for o in question.options], [o.id for o in question.options]
    if question.type == "score":
        numbers = _own_numbers(texts) or _own_numbers(ids) or ["0", str(len(ids) - 1)]
        return f"a level's text, or its number from {numbers[0]} to {numbers[-1]}"
    listed = ", ".join(shortened(id, 40) for id in ids[:_SHOWN_OPTIONS])
    return listed + f" and {len(ids) - _SHOWN_OPTIONS} more" * (len(ids) > _SHOWN_OPTIONS)
