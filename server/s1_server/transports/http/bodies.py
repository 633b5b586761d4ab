"""Reads a request's body, and parses it as JSON or as multipart around JSON."""

import json
from collections.abc import AsyncIterator
from typing import Any

import multipart
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from s1.v1 import decision_pb2 as pb
from s1_engine.core import strict_json
from s1_engine.core.errors import InvalidRequest, OverLimit

# These bound the keys and punctuation around one question, and around one option.
_QUESTION_BYTES, _OPTION_BYTES = 96, 16
_ALWAYS_PARSED_BYTES = 1 << 17
_MAX_PARTS = 64  # No model takes as many images, and millions of parts would take seconds.


class Malformed(InvalidRequest):
    """The body cannot be read as a JSON object."""

    def __init__(self, cause: str) -> None:
        super().__init__("body", cause)


class NotJson(Malformed):
    """The body breaks JSON's grammar."""


async def chunks(request: web.Request, limit: int) -> AsyncIterator[bytes]:
    """aiohttp's own `read` would keep a copy for as long as the request waits."""
    if (size := request.content_length or 0) > limit:
        raise OverLimit("body", f"has {size} bytes", "max_message_bytes", limit)
    size = 0
    try:
        async for chunk in request.content.iter_any():  # aiohttp has already inflated these.
            if (size := size + len(chunk)) > limit:
                raise OverLimit("body", f"has at least {size} bytes", "max_message_bytes", limit)
            yield chunk
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise Malformed("is cut short, or not in the encoding that it names") from None


def parse(data: bytes, content_type: str, limits: pb.Limits) -> tuple[Any, dict[str, bytes]]:
    """Returns the JSON object, and a multipart body's other parts by name."""
    kind, options = multipart.parse_options_header(content_type)
    if kind != "multipart/form-data":
        return _json_object(data, limits), {}
    parts = _parts(data, options.get("boundary", ""))
    if "request" not in parts:
        raise Malformed('has no part named "request", which holds the JSON')
    return _json_object(parts.pop("request"), limits), parts


def _parts(data: bytes, boundary: str) -> dict[str, bytes]:
    parts: dict[str, bytes] = {}
    try:
        with multipart.PushMultipartParser(boundary, max_segment_count=_MAX_PARTS) as parser:
            for event in parser.parse(data):
                if isinstance(event, multipart.MultipartSegment):
                    if (name := event.name or "") in parts:
                        raise Malformed("has two parts of one name")
                    parts[name] = b""
                elif event:
                    parts[name] += event
    except UnicodeError:
        raise Malformed("is not valid multipart: its boundary is not text") from None
    except multipart.MultipartError as error:
        raise Malformed(f"is not valid multipart: {error}") from None
    return parts


def _json_object(data: bytes, limits: pb.Limits) -> dict[str, Any]:
    framing = limits.max_questions * (_QUESTION_BYTES + _OPTION_BYTES * limits.max_options)
    most = limits.max_text_bytes + framing
    if len(data) > _ALWAYS_PARSED_BYTES and (size := _bytes_outside_strings(data, most)) > most:
        amount = f"has at least {size} bytes of text"
        raise OverLimit("body", amount, "max_text_bytes", limits.max_text_bytes)
    try:
        body = strict_json.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise Malformed(f"is not UTF-8, at byte {error.start}") from None
    except ValueError as error:
        kind = NotJson if isinstance(error, json.JSONDecodeError) else Malformed
        raise kind(f"is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise Malformed("must be a JSON object")
    return body


def _bytes_outside_strings(data: bytes, enough: int) -> int:
    """Counts the bytes outside strings as a prompt would spell them, stopping past `enough`.

    Parsing 32 MiB of numbers would block the event loop for seconds, unlike one string of that
    length. Counting only commas and brackets is not enough, since long numbers are slow to parse.
    """
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    parts = data.split(b'"', enough + 1)
    around = b"".join(parts[::2]).translate(None, b" \t\r\n")
    return len(parts) - 1 + len(around) + around.count(b",") + around.count(b":")
