"""Reads labelled examples from a CSV or TSV file, as spreadsheets save it."""

import csv
import itertools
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
_QUOTE_IT = "a text with a separator or a line break needs quotes around it"
_SAVE_AS = "save the file as CSV UTF-8"

Cells = list[str] | csv.Error


class Columns(NamedTuple):
    header: list[str]
    state: dict[str, int]  # A key is the field of a file of requests that the column fills.
    labels: dict[str, int]  # A key is a question's name.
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
        cells, (header, state_columns, label_columns, _) = self.cells, self.columns
        if isinstance(cells, csv.Error):
            rule = "a quoted cell ends at its closing quote, and any quote inside is doubled"
            raise ValueError(f"its quotes do not pair up; {rule}")
        filled = {index: cell for index, cell in enumerate(cells) if cell.strip()}
        state = {key: filled[index] for key, index in state_columns.items() if index in filled}
        labels = {name: filled[index] for name, index in label_columns.items() if index in filled}
        if max(filled) >= len(header) or (len(cells) < len(header) and not labels):
            counts = f"it has {len(cells)} cells, and the header has {len(header)}"
            raise ValueError(f"{counts}; {_QUOTE_IT}")
        if "text" in state and (n := state_columns["text"] + 1) in filled and not header[n].strip():
            raise ValueError(f"its state runs on into a column without a name; {_QUOTE_IT}")
        if any(UNDECODABLE in cell for cell in (*state.values(), *labels.values())):
            raise ValueError(f"it is not UTF-8; {_SAVE_AS}, or give --encoding windows-1252 or so")
        if labels and not state:
            raise ValueError("its state is empty")
        if "image_file" in state:
            state["image_file"] = state["image_file"].strip()
        else:
            self._check_for_images(filled)
        return state | {"labels": labels}

    def _check_for_images(self, filled: dict[int, str]) -> None:
        for index, cell in filled.items():
            if index in self.columns.labels.values() or not _IMAGE_PATH.fullmatch(cell.strip()):
                continue
            if (self.columns.folder / cell.strip()).is_file():
                cause = "is an image's path, which is sent only in a column named image"
                raise ValueError(f"its {self.columns.header[index]!r} {cause}")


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
    return delimiter, number, Columns(cells, state, labels, folder_of(path))


def _records(lines: Iterable[str], delimiter: str) -> Iterator[Cells]:
    """A stray quote spoils only its own line: those that it swallowed are read again."""
    source, unread, taken = iter(lines), deque[str](), []

    def feed() -> Iterator[str]:
        while (line := unread.popleft() if unread else next(source, None)) is not None:
            taken.append(line)
            yield f"{line}\n"

    while True:
        taken.clear()
        reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells: Cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = error
        # Many programs write TSV without quoting, so there a quote may be just a character.
        tabs = {line.count("\t") for line in taken}
        are_whole_rows = delimiter == "\t" and len(taken) > 1 and len(tabs) == 1
        if isinstance(cells, csv.Error) or are_whole_rows:
            unread.extendleft(reversed(taken[1:]))
            cells = taken[0].split("\t") if delimiter == "\t" else cells
        yield cells
