"""A file of requests. Each line is a PredictRequest in JSON, or a body of the System One API."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.json_format import MessageToDict

from s1.v1.decision_pb2 import Limits, PredictRequest
from s1_engine.core import strict_json
from s1_server.cli.files import check_decoded, read_lines
from s1_server.cli.request import add_images, read_image, read_state_text, request_from_json

_EXCLUSIVE_KEYS = (
    ("image", "image_file", "image_files"),
    ("text", "text_file", "state", "state_json"),
)
_NAMES = {field.json_name: field.name for field in PredictRequest.DESCRIPTOR.fields}
_NAMES |= {"imageFile": "image_file", "imageFiles": "image_files", "textFile": "text_file"}
_NAMES |= {"x_tags": "tags", "x_skip_cache": "skip_cache"}
_NOT_SENT = ("model", "labels")  # The server has one model, and labels are for `s1 eval`.
KEYS = frozenset({*_NAMES.values(), *_NOT_SENT, "state", "assets"})
_BASE64 = re.compile(r"[A-Za-z0-9+/_\r\n-]*[=\r\n]*")
_JSONL_HINT = "each request must be one JSON object on one line, as `jq -c` writes it"


class Line(NamedTuple):
    number: int  # It counts from 1.
    text: str

    @property
    def name(self) -> str:
        return f"line {self.number}"

    def fields(self) -> dict[str, Any]:
        """Returns them by their snake_case names. As in protobuf, null sets nothing."""
        try:
            written = strict_json.loads(check_decoded(self.text, self.number, "the file"))
        except json.JSONDecodeError as error:
            raise ValueError(f"{error.msg}: column {error.colno}; {_JSONL_HINT}") from None
        if not isinstance(written, dict):
            kind = "a list" if isinstance(written, list) else "a single value"
            raise ValueError(f"the line is {kind}; {_JSONL_HINT}")
        fields: dict[str, Any] = {}
        for key, value in written.items():
            if (name := _NAMES.get(key) or key) != key and name in written:
                raise ValueError(f"{key} and {name} are the same field; give one")
            if value is not None:
                fields[name] = value
        return fields


def read(path: Path) -> Iterator[Line]:
    return numbered(read_lines(path))


def numbered(lines: Iterable[str]) -> Iterator[Line]:
    """Yields the lines that are not blank."""
    for number, text in enumerate(lines, 1):
        text = text.removeprefix("\ufeff")  # Concatenated files keep their byte-order marks.
        if text.strip():
            yield Line(number, text)


def to_request(fields: dict[str, Any], defaults: dict[str, Any], folder: Path) -> PredictRequest:
    """Relative paths start at `folder`."""
    for keys in _EXCLUSIVE_KEYS:
        if len(given := [key for key in keys if fields.get(key, "") != ""]) > 1:
            raise ValueError(f"the line has {' and '.join(given)}; give one")
    if fields.get("page_budget") in (0, "0"):  # The server refuses these two without a budget.
        defaults = defaults | {"page_scorer": None, "dense_questions": None}
    inline = {key: value for key, value in (defaults | fields).items() if key not in _NOT_SENT}
    image_file, text_file = inline.pop("image_file", ""), inline.pop("text_file", "")
    if not isinstance(image_files := inline.pop("image_files", []), list):
        raise ValueError("image_files must be a JSON list of paths")
    of_body, entry_files = _take_body(inline), _take_entry_files(inline)
    _check_base64(inline)
    request = request_from_json(inline)
    for index, name in entry_files.items():
        request.images[index].data = read_image(_regular_file("file", name, folder))
    request.MergeFrom(of_body)
    key, names = ("image_files", image_files) if image_file == "" else ("image_file", [image_file])
    add_images(request, [_regular_file(key, name, folder) for name in names])
    if text_file != "":
        request.text = read_state_text(_regular_file("text_file", text_file, folder))
    return request


def to_fields(request: PredictRequest, image_files: Sequence[str]) -> dict[str, Any]:
    """Returns a line's fields, with a file in place of the bytes of each of `request.images`."""
    bare = PredictRequest()
    bare.CopyFrom(request)
    for image in bare.images:
        image.ClearField("data")
    fields = MessageToDict(bare, preserving_proto_field_name=True)
    for entry, file in zip(fields.get("images", []), image_files, strict=True):
        entry["file"] = file
    return fields


def _take_body(inline: dict[str, Any]) -> PredictRequest:
    """Removes the state and images that are given as over HTTP, and reads them as it does."""
    from s1_server.transports.http.images import take_images  # It imports every image decoder.

    if _image_entries(inline) and "state" in inline:  # It may be just a reference to one of those.
        inline["state_json"] = strict_json.dumps(inline.pop("state"))
    body = {key: inline.pop(key) for key in inline.keys() & {"state", "assets"}}
    if isinstance(images := inline.get("images"), list) and set(map(type, images)) == {str}:
        body["images"] = inline.pop("images")
    request = PredictRequest()
    for image in take_images(body, {}, Limits(max_images=sys.maxsize)):  # The server counts them.
        request.images.add(data=image.data, reference=image.reference)
    if "state" in body:
        request.state_json = strict_json.dumps(body["state"])
    return request


def _take_entry_files(inline: dict[str, Any]) -> dict[int, object]:
    """Removes the `file` of each entry of `images`, and returns those by index."""
    files = {}
    for index, entry in _image_entries(inline):
        if "file" in entry:
            if "data" in entry:
                raise ValueError(f"images[{index}] has file and data; give one")
            files[index] = entry.pop("file")
    return files


def _check_base64(inline: dict[str, Any]) -> None:
    """Protobuf would drop the other characters, and send what is left."""
    for text in (inline.get("image"), *(entry.get("data") for _, entry in _image_entries(inline))):
        if isinstance(text, str) and not _BASE64.fullmatch(text):
            raise ValueError("image must be plain base64; a path goes in image_file")


def _image_entries(inline: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
    listed = images if isinstance(images := inline.get("images"), list) else []
    return [(index, entry) for index, entry in enumerate(listed) if isinstance(entry, dict)]


def _regular_file(key: str, name: object, folder: Path) -> Path:
    if not isinstance(name, str):
        raise ValueError(f"{key} must be a path, as a JSON string")
    path = folder / name
    if not path.is_file():  # A pipe might never end, or be the one that holds the other lines.
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise ValueError(f"{key}: {path} {cause}")
    return path
