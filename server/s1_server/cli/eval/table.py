"""Reads labelled examples from a CSV or TSV file, as spreadsheets save it."""

import csv
import itertools
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from s1_engine.core.settings import Limits
from s1_engine.inputs.images import FILE_SUFFIX
from s1_server.cli.eval.labels import fold
from s1_server.cli.files import UNDECODABLE, folder_of
from s1_server.cli.terminal import CommandError

_DELIMITERS = ",;\t|"
_HEADER_LINES = 50  # A title and notes may stand above the header.
_STATE_COLUMNS = {"text": ("state", "text"), "image_file": ("image", "image_file")}
_IMAGE_PATH = re.compile(rf"[^\n\0]{{1,200}}{FILE_SUFFIX}", re.IGNORECASE)
_SAVE_AS = "save the file as CSV UTF-8"

Cells = list[str] | csv.Error


class Columns(NamedTuple):
    state: dict[str, int]  # A key is the field of a file of requests that the column fills.
    labels: dict[str, int]  # A key is a question's name.
    count_all: int
    folder: Path


class Row(NamedTuple):
    number: int  # It is the one that a spreadsheet shows.
    cells: Cells
    columns: Columns

    @property
    def name(self) -> str:
        return f"row {self.number}"

    def fields(self) -> dict[str, Any]:
        """Returns the row as the fields of a line in a file of requests."""
        cells, (state_columns, label_columns, width, folder) = self.cells, self.columns
        if isinstance(cells, csv.Error):
            raise ValueError(f"its quotes do not pair up ({cells}); in a quoted cell, double each")
        filled = {index: cell for index, cell in enumerate(cells) if cell.strip()}
        state = {key: filled[index] for key, index in state_columns.items() if index in filled}
        labels = {name: filled[index] for name, index in label_columns.items() if index in filled}
        if max(filled) >= width or (len(cells) < width and not labels):
            cause = "a text with a separator or a line break needs quotes around it"
            raise ValueError(f"it has {len(cells)} cells, and the header has {width}; {cause}")
        if any(UNDECODABLE in cell for cell in (*state.values(), *labels.values())):
            raise ValueError(f"it is not UTF-8 or UTF-16 text; {_SAVE_AS}")
        if labels and not state:
            raise ValueError("its state is empty")
        text = state.get("text", "").strip()
        if "image_file" in state:
            state["image_file"] = state["image_file"].strip()
        elif _IMAGE_PATH.fullmatch(text) and os.path.isfile(folder / text):  # noqa: PTH113
            raise ValueError("its state is an image's path, which goes in a column named image")
        return state | {"labels": labels}


def rows(lines: Iterator[str], questions: Sequence[str], path: Path) -> Iterator[Row]:
    """Yields the rows below the header that are not blank."""
    csv.field_size_limit(Limits.max_message_bytes)
    head = list(itertools.islice(lines, _HEADER_LINES))
    delimiter, header_number, columns = _find_header(head, questions, path)
    for number, cells in enumerate(_records(itertools.chain(head, lines), delimiter), 1):
        if number > header_number and (isinstance(cells, csv.Error) or "".join(cells).strip()):
            yield Row(number, cells, columns)


def _find_header(head: list[str], questions: Sequence[str], path: Path) -> tuple[str, int, Columns]:
    """The names that the header must hold tell which row it is, and what separates the cells."""
    wanted = {*map(fold, questions), *itertools.chain(*_STATE_COLUMNS.values())}
    candidates = (
        (delimiter, number, cells if isinstance(cells, list) else [])
        for delimiter in _DELIMITERS
        for number, cells in enumerate(_records(head, delimiter), 1)
    )
    delimiter, number, cells = max(candidates, key=lambda c: len(wanted & {*map(fold, c[2])}))
    if wanted.isdisjoint(map(fold, cells)):
        names = ", ".join(["state or image", *questions])
        raise CommandError(
            f"{path} has no header with the columns {names}; add one, and {_SAVE_AS}"
        )

    def find(names: Sequence[str], among: Iterable[int]) -> int | None:
        found = [index for index in among if fold(cells[index]) in map(fold, names)]
        if len(exact := [index for index in found if [cells[index]] == names]) == 1:
            return exact[0]
        if len(found) > 1:
            both = " and ".join(repr(cells[index]) for index in found)
            raise CommandError(f"{path} has the columns {both}; rename all but one")
        return found[0] if found else None

    labels = {}
    for name in questions:
        if (index := find([name], range(len(cells)))) is None:
            raise CommandError(f"{path} has no column for the question {name!r}, in row {number}")
        labels[name] = index
    others = [index for index in range(len(cells)) if index not in labels.values()]
    found = {key: find(names, others) for key, names in _STATE_COLUMNS.items()}
    if not (state := {key: index for key, index in found.items() if index is not None}):
        raise CommandError(f"{path} has no column named state or image, in row {number}")
    return delimiter, number, Columns(state, labels, len(cells), folder_of(path))


def _records(lines: Iterable[str], delimiter: str) -> Iterator[Cells]:
    """A stray quote spoils only its own line: those that it swallowed are read again."""
    source, unread, taken = iter(lines), deque[str](), []

    def feed() -> Iterator[str]:
        while (line := unread.popleft() if unread else next(source, None)) is not None:
            taken.append(line)
            yield f"{line}\n"

    while True:
        try:
            for cells in csv.reader(
                feed(), delimiter=delimiter, skipinitialspace=True, strict=True
            ):
                taken.clear()
                yield cells
            return
        except csv.Error as error:
            unread.extendleft(reversed(taken[1:]))
            taken.clear()
            yield error
