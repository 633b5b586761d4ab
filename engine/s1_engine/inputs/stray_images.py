"""Finds images that were written into text. A model would read them as noise, and still answer."""

import base64
import contextlib
import json
import re
import string
from collections.abc import Iterator
from typing import Any

from s1_engine.core.errors import InvalidRequest
from s1_engine.core.messages import Request
from s1_engine.inputs.images import looks_like_image

WHERE_IMAGES_GO = (
    "an image goes in `images` or `assets`, or over HTTP in a state that is only "
    '{"image": "data:image/png;base64,..."}'
)
STRAY_IMAGE = f"holds an image, which would be read as text or lost; {WHERE_IMAGES_GO}"

_HEAD = 32  # No image is spelled in fewer characters, and this many tell its type.
_MIN_INLINE = 128  # Within other text, a shorter run is a placeholder or a URL that was cut off.
_ALPHABET = f"{string.ascii_letters}{string.digits}+/-_".encode()
_ALPHABET_AS_A = bytes.maketrans(_ALPHABET, b"A" * len(_ALPHABET))
_RUN = re.compile(
    rf"""(data:image/[^,\s]{{1,99}},)? (?<![\w+/-])
    (?=([\w+/=\r\n-]{{{_MIN_INLINE}}})?)  # It is long, if need be with the lines after it.
    ([\w+/-]{{{_HEAD}}}) [\w+/=-]*""",
    re.ASCII | re.VERBOSE,
)
# A run stays whole when it has been through a JSON writer, or into a URL.
_ESCAPES = {"\\/": "/", "\\n": "\n", "\\r": "\r", "\\t": " ", "%2F": "/", "%2B": "+", "%2C": ","}
_PYTHON_BYTES = re.compile(rf"\\x(89PNG|ff\\xd8\\xff).{{{_MIN_INLINE}}}")
_SDK_REFERENCE = re.compile(r"<image:[0-9a-f]{32}>")  # TypeSafe's SDKs write an image so.
# A chat message's image part may hold just a URL or a file's id.
_PART_TYPES = ("image", "image_url", "input_image")
_PART_SOURCES = {"image", "image_url", "source", "url", "file_id"}
_PART_KEYS = {*_PART_SOURCES, "type", "detail", "mime_type", "mediaType", "source_type"}


def check(request: Request, max_characters: int) -> None:
    """A request with more text than this is about to be refused anyway, so no more is searched."""
    sent = {image.reference for image in request.images}
    for field, whole in _long_texts(request):
        value = text = whole[: max(0, max_characters)]
        max_characters -= len(whole)
        if text.startswith(("{", "[")):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(text)
        if holds_image(value) or not sent.issuperset(_SDK_REFERENCE.findall(text)):
            raise InvalidRequest(field, STRAY_IMAGE)


def holds_image(value: Any) -> bool:
    """Searches any JSON value."""
    unseen = [value]
    while unseen:
        if isinstance(value := unseen.pop(), str):
            if len(value) >= _HEAD and _spells_image(value):
                return True
        elif value and isinstance(value, dict | list):
            items: Any = value
            if isinstance(value, dict):
                if _is_chat_part(value):
                    return True
                unseen += value
                items = list(value.values())  # JavaScript writes an array of bytes as an object.
            if len(items) >= _HEAD and _are_bytes_of_an_image(items[:_HEAD]):
                return True
            unseen += items
    return False


def _long_texts(request: Request) -> Iterator[tuple[str, str]]:
    fields = request.text_field, "app", "task_family"
    yield from zip(fields, (request.text, request.app, request.task_family), strict=True)
    for n, question in enumerate(request.questions):
        if len(question.goal) >= _HEAD:
            yield f"questions[{n}].goal", question.goal
        for option in question.options:
            if max(map(len, option)) >= _HEAD:
                yield from ((f"questions[{n}].options", text) for text in option)


def _spells_image(text: str) -> bool:
    if "\\" in text or "%" in text:
        if _PYTHON_BYTES.search(text):
            return True
        for escape, character in _ESCAPES.items():
            text = text.replace(escape, character)
    # Few texts have a run at all, and this shows that ten times sooner than the pattern does.
    if b"A" * _HEAD not in text.encode(errors="replace").translate(_ALPHABET_AS_A):
        return False
    for match in _RUN.finditer(text):
        is_declared, is_long, head = match.groups()
        if is_long or len(match[0]) >= len(text) - len("\r\n"):
            is_hex = set(head) <= set(string.hexdigits)
            start = bytes.fromhex(head) if is_hex else base64.urlsafe_b64decode(head)
            if is_declared or looks_like_image(start):
                return True
    return False


def _are_bytes_of_an_image(items: list[Any]) -> bool:
    """The bytes may be signed, as Java writes them."""
    is_numbers = all(type(item) is int for item in items)
    return is_numbers and looks_like_image(bytes(item % 256 for item in items))


def _is_chat_part(members: dict[str, Any]) -> bool:
    if members.get("type") not in _PART_TYPES or not members.keys() <= _PART_KEYS:
        return False
    sources = (members[key] for key in members.keys() & _PART_SOURCES)
    return "file_id" in members or any(type(each) is dict or "://" in str(each) for each in sources)
