"""Reads the user's files. A file may hold a secret, so no error quotes its content."""

import codecs
import io
import os
from collections.abc import Iterator
from pathlib import Path

import webencodings

from s1_client.credentials import TOKEN, TOKEN_RULE
from s1_server.cli.terminal import CommandError

# Undecodable bytes become a lone surrogate, which no valid bytes do, and so spoil only their line.
UNDECODABLE = "\udcff"
codecs.register_error(__name__, lambda error: (UNDECODABLE, error.end))  # type: ignore[attr-defined]


def is_regular(path: Path) -> bool:
    """A pipe or standard input has no folder of its own, and cannot be read twice."""
    return path.is_file() and path.parent not in (Path("/dev"), Path("/dev/fd"))


def folder_of(path: Path) -> Path:
    """Returns where the relative paths in a file start."""
    return path.parent if is_regular(path) else Path()


def check_output(flag: str, path: Path, *inputs: Path | None) -> None:
    """Refuses, before any work is done, a file that could not or should not be written."""
    if not path.parent.is_dir():
        raise CommandError(f"{flag} {path}: there is no folder {path.parent}")
    if path.is_dir():
        raise CommandError(f"{path} is a folder; choose another {flag}")
    if path.exists() and any(map(path.samefile, filter(None, inputs))):
        raise CommandError(f"{path} is the input itself; choose another {flag}")


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """Yields each line as it arrives, without its ending. Pass each to `check_decoded`.

    A byte-order mark outranks the encoding. As with `str.split`, a final line ending is
    followed by an empty line.
    """
    newlines, pending = io.IncrementalNewlineDecoder(None, translate=True), ""
    with path.open("rb") as file:
        chunks, _ = webencodings.iter_decode(iter(file.read1, b""), encoding, errors=__name__)
        for chunk in chunks:
            first, *others = newlines.decode(chunk).split("\n")
            pending += first
            for line in others:
                yield pending
                pending = line
    yield from (pending + newlines.decode("", final=True)).split("\n")


def check_decoded(line: str, number: int, source: object) -> str:
    """Returns the line if it is text, and otherwise raises an error that names `source`."""
    if UNDECODABLE in line:
        raise CommandError(f"{source} is not UTF-8 or UTF-16 text, in line {number}")
    if "\0" in line:
        raise CommandError(f"{source} holds NUL bytes; if it is UTF-16, it needs a byte-order mark")
    return line


def read_text(path: Path) -> str:
    return "\n".join(check_decoded(line, n, path) for n, line in enumerate(read_lines(path), 1))


def read_tokens(file: Path | None, variable: str) -> tuple[str, ...]:
    """Reads bearer tokens from the file, or else from the environment variable if it is set.

    An empty source is an error, since it would otherwise turn authentication off.
    """
    if not file and variable not in os.environ:
        return ()
    source, text = (file, read_text(file)) if file else (variable, os.environ[variable])
    tokens = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line.startswith("#"):
            listed = list(filter(None, map(str.strip, line.split(","))))
            if not all(map(TOKEN.fullmatch, listed)):
                raise CommandError(f"{source}, line {number}: {TOKEN_RULE}")
            tokens += listed
    if not tokens:
        raise CommandError(f"{source} holds no token")
    return tuple(tokens)
