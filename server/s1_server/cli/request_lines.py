"""What a line of a file of requests means. A bad one raises one of `LINE_ERRORS`."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from s1.v1.decision_pb2 import PredictRequest
from s1_server import strict_json
from s1_server.cli.asking import read_screen
from s1_server.cli.request_json import request_from
from s1_server.cli.terminal import CommandError
from s1_server.cli.text_files import check_line, read_lines, read_text

LINE_ERRORS = (ValueError, CommandError, OSError)

_READERS: dict[str, Callable[[Path], Any]] = {"image": Path.read_bytes, "text": read_text}
_SCREEN_KEYS = ("image", "text", "image_file", "text_file")
_SNAKE_CASE = {
    **{field.json_name: field.name for field in PredictRequest.DESCRIPTOR.fields},
    "imageFile": "image_file",
    "textFile": "text_file",
}
_BASE64 = re.compile(r"[A-Za-z0-9+/_\r\n-]*[=\r\n]*")
_ONE_A_LINE = "each request must be one JSON object on one line, as `jq -c` writes it"


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank."""
    for number, line in enumerate(read_lines(path), 1):
        line = line.removeprefix("\ufeff")  # Files that were joined keep their marks.
        if line.strip():
            yield number, line


def is_stored(path: Path) -> bool:
    """Whether it lies in a folder and can be read twice, unlike a pipe or standard input."""
    return path.is_file() and path.parent not in (Path("/dev"), Path("/dev/fd"))


def fields_of(line: str) -> dict[str, Any]:
    """Those that it sets, by their names in the protocol. As in protobuf, null sets nothing."""
    check_line(line)
    try:
        written = strict_json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg}: column {error.colno}; {_ONE_A_LINE}") from None
    if not isinstance(written, dict):
        kind = "a list" if isinstance(written, list) else "a single value"
        raise ValueError(f"the line is {kind}; {_ONE_A_LINE}")
    fields: dict[str, Any] = {}
    for key, value in written.items():
        if (name := _SNAKE_CASE.get(key) or key) != key and name in written:
            raise ValueError(f"{key} and {name} are the same field; give one")
        if value is not None:
            fields[name] = value
    return fields


def request_of(fields: dict[str, Any], defaults: dict[str, Any], folder: Path) -> PredictRequest:
    if len(screens := [key for key in _SCREEN_KEYS if fields.get(key)]) > 1:
        raise ValueError(f"the line has {' and '.join(screens)}; give one")
    if isinstance(image := fields.get("image"), str) and not _BASE64.fullmatch(image):
        # Protobuf would drop the other characters, and send what is left.
        raise ValueError("image must be plain base64; a path goes in image_file")
    if fields.get("page_budget") in (0, "0"):  # The server refuses these two without a budget.
        defaults = defaults | {"page_scorer": None, "dense_questions": None}
    inline = defaults | fields
    paths = {screen: inline.pop(f"{screen}_file", "") for screen in _READERS}
    request = request_from(inline)
    for screen, path in paths.items():
        if path != "":
            setattr(request, screen, _read_screen_file(screen, path, folder))
    return request


def _read_screen_file(screen: str, name: object, folder: Path) -> bytes | str:
    if not isinstance(name, str):
        raise ValueError(f"{screen}_file must be a path, as a JSON string")
    path = folder / name
    if not path.is_file():  # A pipe might never end, or be the one that holds the other lines.
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise ValueError(f"{screen}_file: {path} {cause}")
    return read_screen(path, _READERS[screen])
