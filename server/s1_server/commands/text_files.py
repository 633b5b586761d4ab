"""Reads a text file however its owner's editor or shell has saved it."""

import codecs
from pathlib import Path

from s1_server.commands.terminal import CommandError


def read_text(path: Path) -> str:
    """UTF-8, or what a byte-order mark says, with any line ending.

    The file may hold a secret, so no error quotes it.
    """
    data = path.read_bytes()
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding)
        line = _with_newlines(before).count("\n") + 1
        raise CommandError(f"{path} is not UTF-8 or UTF-16 text, in line {line}") from None
    if "\0" in text:
        raise CommandError(f"{path} holds NUL bytes; if it is UTF-16, it needs a byte-order mark")
    return _with_newlines(text)


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
