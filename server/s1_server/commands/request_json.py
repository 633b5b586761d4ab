"""A request from JSON that a person or a script wrote. Each refusal is a `ValueError` of a line."""

import json
import re
from typing import Any, NoReturn

from google.protobuf import json_format

from s1.v1.decision_pb2 import PredictRequest

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_TOO_DEEP = "its JSON is nested too deeply"


def load_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_json_object, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def request_from(fields: dict[str, Any]) -> PredictRequest:
    # Protobuf would take a string for an object, and its letters for field names.
    questions = fields.get("questions", [])
    _check_objects(questions, "questions")
    for index, question in enumerate(questions):
        _check_objects(question.get("options") or [], f"questions[{index}].options")
    for name in ("capture", "rgb_size"):
        if not isinstance(fields.get(name, {}), dict):
            raise ValueError(f"{name} must be a JSON object")
    try:
        return json_format.ParseDict(fields, PredictRequest())
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except (json_format.ParseError, OverflowError) as error:
        raise ValueError(" ".join(str(error).split())) from None


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"an object has the key {key!r} twice")
        # Protobuf crashes on looking up a lone surrogate, as a field's name or an enum's.
        if not key.isprintable():
            raise ValueError(f"there is no field named {key!r}")
        entries = value if isinstance(value, list) else [value]
        if any(map(_has_surrogate, entries)):
            raise ValueError(f"{key} holds a lone surrogate, which is no character")
        found[key] = value
    return found


def _has_surrogate(value: object) -> bool:
    return isinstance(value, str) and not value.isascii() and bool(_SURROGATE.search(value))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def _check_objects(listed: object, name: str) -> None:
    if not (isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed)):
        raise ValueError(f'{name} must be a JSON list of objects, such as [{{"id": "a"}}]')
