"""Parses the lines of a file of requests."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from s1.v1.decision_pb2 import PredictRequest
from s1_engine.core import strict_json
from s1_server.cli.files import check_decoded, read_lines
from s1_server.cli.request import add_images, read_state_text, request_from_json

_EXCLUSIVE_KEYS = (
    ("image", "image_file", "image_files"),
    ("text", "text_file", "state", "state_json"),
)
_SNAKE_CASE = {field.json_name: field.name for field in PredictRequest.DESCRIPTOR.fields}
_SNAKE_CASE |= {"imageFile": "image_file", "imageFiles": "image_files", "textFile": "text_file"}
_BASE64 = re.compile(r"[A-Za-z0-9+/_\r\n-]*[=\r\n]*")
_JSONL_HINT = "each request must be one JSON object on one line, as `jq -c` writes it"


def read(path: Path) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not blank, numbered from 1."""
    for number, text in enumerate(read_lines(path), 1):
        text = text.removeprefix("\ufeff")  # Concatenated files keep their byte-order marks.
        if text.strip():
            yield number, text


def parse(line: str, number: int) -> dict[str, Any]:
    """Returns the line's fields by their snake_case names. As in protobuf, null sets nothing."""
    try:
        written = strict_json.loads(check_decoded(line, number, "the file"))
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg}: column {error.colno}; {_JSONL_HINT}") from None
    if not isinstance(written, dict):
        kind = "a list" if isinstance(written, list) else "a single value"
        raise ValueError(f"the line is {kind}; {_JSONL_HINT}")
    fields: dict[str, Any] = {}
    for key, value in written.items():
        if (name := _SNAKE_CASE.get(key) or key) != key and name in written:
            raise ValueError(f"{key} and {name} are the same field; give one")
        if value is not None:
            fields[name] = value
    return fields


def to_request(fields: dict[str, Any], defaults: dict[str, Any], folder: Path) -> PredictRequest:
    """Relative paths in `image_file`, `image_files` and `text_file` start at `folder`."""
    for keys in _EXCLUSIVE_KEYS:
        if len(given := [key for key in keys if fields.get(key, "") != ""]) > 1:
            raise ValueError(f"the line has {' and '.join(given)}; give one")
    if fields.get("page_budget") in (0, "0"):  # The server refuses these two without a budget.
        defaults = defaults | {"page_scorer": None, "dense_questions": None}
    inline = defaults | fields
    image_file, text_file = inline.pop("image_file", ""), inline.pop("text_file", "")
    if not isinstance(image_files := inline.pop("image_files", []), list):
        raise ValueError("image_files must be a JSON list of paths")
    if "state" in inline:
        inline["state_json"] = strict_json.dumps(inline.pop("state"))
    _check_base64(inline)
    request = request_from_json(inline)
    key, names = ("image_files", image_files) if image_file == "" else ("image_file", [image_file])
    add_images(request, [_regular_file(key, name, folder) for name in names])
    if text_file != "":
        request.text = read_state_text(_regular_file("text_file", text_file, folder))
    return request


def _check_base64(fields: dict[str, Any]) -> None:
    """Protobuf would drop the other characters, and send what is left."""
    listed = images if isinstance(images := fields.get("images"), list) else []
    for text in (fields.get("image"), *(each.get("data") for each in listed if type(each) is dict)):
        if isinstance(text, str) and not _BASE64.fullmatch(text):
            raise ValueError("image must be plain base64; a path goes in image_file")


def _regular_file(key: str, name: object, folder: Path) -> Path:
    if not isinstance(name, str):
        raise ValueError(f"{key} must be a path, as a JSON string")
    path = folder / name
    if not path.is_file():  # A pipe might never end, or be the one that holds the other lines.
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise ValueError(f"{key}: {path} {cause}")
    return path
