"""Translates the JSON of `POST /v1/systemone` into requests, and responses into JSON."""

import binascii
import json
import re
from typing import Any

from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import InvalidRequest, OverLimit
from s1_engine.core.messages import Option, Question, Request
from s1_engine.core.validation import check_counts
from s1_server import strict_json

_DATA_URL = re.compile(r"data:image/[\w.+-]{1,32};base64,", re.IGNORECASE)
_BARE_BASE64 = ("iVBORw0KGgo", "/9j/4")  # A PNG and a JPEG start like this in base64.
_FRAMING_BYTES = 64  # This bounds the keys and punctuation of one question or option.
_ALWAYS_PARSED_BYTES = 1 << 17
_HTTP_FIELDS = {
    "image": "state.image",
    "text": "state",
    "app": "",
    "task_family": "",
    "request_id": "",
}


class Malformed(InvalidRequest):
    """The body is not a JSON object."""

    def __init__(self, cause: str) -> None:
        super().__init__("body", cause)


def to_request(data: bytes, model: pb.GetServerInfoResponse, tenant: str) -> Request:
    body = _parse(data, model.limits)
    _check_model(body.get("model"), model)
    if not isinstance(named := body.get("questions"), dict):
        raise InvalidRequest("questions", "must be an object, with a question under each name")
    questions = tuple(
        _question(name, asked, f"questions[{index}]")
        for index, (name, asked) in enumerate(named.items())
    )
    # The engine counts too, but pickling a huge request for a replica would delay the refusal.
    check_counts(questions, model.limits)
    state = body.get("state")
    if image := _screenshot(state):
        return Request(questions, image=image, tenant=tenant)
    if not (text := _text(state, "state")) or not state:
        raise InvalidRequest("state", "is missing or empty")
    return Request(questions, text=text, tenant=tenant)


def to_body(request: Request, response: pb.PredictResponse) -> dict[str, Any]:
    answers = {
        question.id: {
            "type": "choice",
            "choice": answer.choice,
            "probabilities": {o.id: answer.probabilities[o.id] for o in question.options},
            "confidence": answer.confidence,
        }
        for question, answer in zip(request.questions, response.answers, strict=True)
    }
    usage = {"input_tokens": response.usage.prompt_tokens, "output_tokens": 0}
    return {"model": response.model, "answers": answers, "usage": usage}


def error_detail(error: InvalidRequest) -> str:
    """Returns the error's message, with the gRPC field names replaced by this API's."""
    fields = (
        _HTTP_FIELDS.get(field, field).replace(".options", ".criteria").replace("].id", "]'s key")
        for field in error.fields
    )
    return f"{', '.join(filter(None, fields))}: {error.cause}"


def _parse(data: bytes, limits: pb.Limits) -> dict[str, Any]:
    most = limits.max_text_bytes + _FRAMING_BYTES * limits.max_questions * (1 + limits.max_options)
    if len(data) > _ALWAYS_PARSED_BYTES and (size := _bytes_outside_strings(data, most)) > most:
        amount = f"has at least {size} bytes of text"
        raise OverLimit("body", amount, "max_text_bytes", limits.max_text_bytes)
    try:
        body = strict_json.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise Malformed(f"is not UTF-8, at byte {error.start}") from None
    except ValueError as error:
        raise Malformed(f"is not valid JSON: {error}") from None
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


def _check_model(name: object, model: pb.GetServerInfoResponse) -> None:
    loaded = sorted(model.models.values())
    family, checkpoint = model.model_alias, loaded[0].rpartition(":")[0]
    if not name or name not in (family, checkpoint, *loaded):
        served = " or ".join(f'"{own}"' for own in (family, checkpoint) if own)
        raise InvalidRequest("model", f"must be {served}, which this server has loaded")


def _question(name: str, asked: object, field: str) -> Question:
    if not isinstance(asked, dict):
        raise InvalidRequest(field, "must be an object")
    if asked.get("type") != "choice":
        raise InvalidRequest(f"{field}.type", 'must be "choice"')
    if "instructions" not in asked:
        raise InvalidRequest(f"{field}.instructions", "is missing; it may be null")
    if not isinstance(criteria := asked.get("criteria"), dict):
        raise InvalidRequest(f"{field}.criteria", "must be an object, with a label under each key")
    options = tuple(
        Option(key, _text(label, f"{field}.criteria[{index}]"))
        for index, (key, label) in enumerate(criteria.items())
    )
    return Question(name, _text(asked["instructions"], f"{field}.instructions"), options)


def _text(value: object, field: str) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    if value is None or isinstance(value, str):
        return value or ""
    raise InvalidRequest(field, "must be a string, an object or an array, not a number or boolean")


def _screenshot(state: object) -> bytes | None:
    """Returns the image file in the state, or None if the state is text."""
    if not (isinstance(state, dict) and len(state) == 1):
        return None
    if not isinstance(url := state.get("image"), str):
        return None
    if url[:5].lower() != "data:" and not url.startswith(_BARE_BASE64):
        return None
    if not (header := _DATA_URL.match(url)):
        raise InvalidRequest("image", 'must start like "data:image/png;base64,"')
    try:
        unwrapped = url[header.end() :].replace("\n", "").replace("\r", "")
        image = binascii.a2b_base64(unwrapped, strict_mode=True)
    except ValueError as error:
        raise InvalidRequest("image", f"is not base64: {error}") from None
    if not image:
        raise InvalidRequest("image", "is empty")
    return image
