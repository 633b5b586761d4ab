"""A request from JSON that a person or a script wrote. Each refusal is a `ValueError` of a line."""

from typing import Any

from google.protobuf import json_format

from s1.v1.decision_pb2 import PredictRequest


def request_from(fields: dict[str, Any]) -> PredictRequest:
    """Takes what `strict_json` has read: protobuf crashes on looking up a lone surrogate."""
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
    except (json_format.ParseError, OverflowError) as error:
        raise ValueError(" ".join(str(error).split())) from None


def _check_objects(listed: object, name: str) -> None:
    if not (isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed)):
        raise ValueError(f'{name} must be a JSON list of objects, such as [{{"id": "a"}}]')
