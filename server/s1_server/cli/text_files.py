"""Reads a text file however its owner's editor or shell has saved it.

That is UTF-8, or what a byte-order mark says, with any line ending. A file may hold a secret, so
no error quotes it.
"""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

from s1_server.cli.terminal import CommandError

_ENCODINGS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
    b"": "utf-8",
}
_UNDECODABLE = "\udcff"  # Stands for bad bytes. No good ones decode to a lone surrogate.
_NOT_TEXT = "is not UTF-8 or UTF-16 text"
_HAS_NUL = "holds NUL bytes; if it is UTF-16, it needs a byte-order mark"


def _mark_undecodable(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return _UNDECODABLE, error.end


codecs.register_error(__name__, _mark_undecodable)


def read_text(path: Path) -> str:
    text = "".join(_decoded_pieces(path))
    if _UNDECODABLE in text:
        line = text.count("\n", 0, text.index(_UNDECODABLE)) + 1
        raise CommandError(f"{path} {_NOT_TEXT}, in line {line}")
    if "\0" in text:
        raise CommandError(f"{path} {_HAS_NUL}")
    return text


def read_lines(path: Path) -> Iterator[str]:
    """Each as soon as it has arrived. Bad bytes spoil only their line, which `check_line` tells."""
    unfinished: list[str] = []
    for piece in _decoded_pieces(path):
        *endings, rest = piece.split("\n")
        for ending in endings:
            yield "".join([*unfinished, ending])
            unfinished.clear()
        unfinished.append(rest)
    if last := "".join(unfinished):
        yield last


def check_line(line: str) -> None:
    if _UNDECODABLE in line:
        raise CommandError(f"the line {_NOT_TEXT}")
    if "\0" in line:
        raise CommandError(f"the file {_HAS_NUL}")


def _decoded_pieces(path: Path) -> Iterator[str]:
    """`TextIOWrapper` would need the encoding first, and a pipe cannot be rewound after a look."""
    with path.open("rb") as file:
        head = file.read(len(codecs.BOM_UTF32))
        mark = next(filter(head.startswith, _ENCODINGS))
        characters = codecs.getincrementaldecoder(_ENCODINGS[mark])(errors=__name__)
        decoder = io.IncrementalNewlineDecoder(characters, translate=True)
        yield decoder.decode(head.removeprefix(mark))
        while data := file.read1():
            yield decoder.decode(data)
        yield decoder.decode(b"", final=True)
