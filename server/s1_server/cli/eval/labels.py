"""Finds the option that a label names, however a person or a spreadsheet has written it."""

import functools
import json
import re
import unicodedata
from collections import defaultdict

from s1_engine.core.messages import Question
from s1_engine.core.validation import MAX_LEVELS
from s1_server.cli.terminal import CommandError, shortened

_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?(e[+-]?\d+)?")
_NOUL_SPELLINGS = ("false", "true"), ("no", "yes"), ("n", "y"), ("0", "1")
_SHOWN_OPTIONS = 8

_Key = str | float


def fold(text: str) -> str:
    """Removes the differences that nobody means: of case, blanks and Unicode's forms."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


class LabelReader:
    """Reads one file's labels, on any thread."""

    def __init__(self) -> None:
        self._numbers: dict[Question, set[float]] = defaultdict(set)  # These are scores' labels.

    def index_of(self, label: object, question: Question) -> int:
        name, ids = question.id, [option.id for option in question.options]
        if not isinstance(label, str | int | float):
            raise ValueError(f"the label of {name!r} must be a string, a number, true or false")
        if not ids:
            raise ValueError(f"the question {name!r} has no options")
        text = label if isinstance(label, str) else json.dumps(label)
        for exact in (text, text.strip()):
            if question.type == "choice" and exact in ids:
                return ids.index(exact)
        if isinstance(key := _key(text), float) and question.type == "score":
            self._numbers[question].add(key)
        for keys in _namings(question):
            if (count := keys.count(key)) == 1:
                return keys.index(key)
            if count:
                raise ValueError(f"the label {text!r} fits {count} options of {name!r}")
        cause = f"is no answer to {name!r}, which takes {_described(question)}"
        raise ValueError(f"the label {shortened(text, 60)!r} {cause}")

    def check_scales(self) -> None:
        """Of labels that count from the wrong end, only one value fails. The rest are misread."""
        for question, seen in self._numbers.items():
            for first in (0, 1):
                other = range(first, first + len(question.options))
                if seen.issubset(other) and not seen.issubset(_level_numbers(question)):
                    raise CommandError(
                        f"the labels of {question.id!r} seem to count from {first}, "
                        f"and it takes {_described(question)}"
                    )


@functools.lru_cache(maxsize=256)  # Most files ask the same questions in every row.
def _namings(question: Question) -> list[list[_Key]]:
    """Lists each way to name all the options. An earlier one outranks a later."""
    if question.type == "noul":
        return [list(map(_key, sides)) for sides in _NOUL_SPELLINGS]
    ids = [_key(option.id) for option in question.options]
    texts = [_key(option.label) for option in question.options]
    if question.type == "choice":
        return [ids, texts]
    return [texts, [*_level_numbers(question)], [id if isinstance(id, str) else "" for id in ids]]


def _level_numbers(question: Question) -> list[float]:
    """Levels such as "1 star" or "P1" go by those numbers, and others by their index from 0."""
    for names in ([o.label for o in question.options], [o.id for o in question.options]):
        if len(bare := [key for key in map(_key, names) if isinstance(key, float)]) == len(names):
            return bare
        ranks = [float(found[0]) for name in names if (found := re.search(r"\d+", name))]
        if len(set(ranks)) == len(names) and max(ranks) <= MAX_LEVELS:
            return ranks
    return list(range(len(question.options)))


def _key(text: str) -> _Key:
    """A spreadsheet may rewrite 2 as 2.0, or 007 as 7."""
    return float(folded) if _NUMBER.fullmatch(folded := fold(text)) else folded


def _described(question: Question) -> str:
    if question.type == "noul":
        return "yes or no, true or false, or 1 or 0"
    if question.type == "score":
        numbers = _level_numbers(question)
        return f"a level's text, or its number from {numbers[0]:g} to {numbers[-1]:g}"
    more = len(question.options) - _SHOWN_OPTIONS
    listed = ", ".join(shortened(option.id, 40) for option in question.options[:_SHOWN_OPTIONS])
    return listed + f" and {more} more" * (more > 0)
