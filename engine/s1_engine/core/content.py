"""What a state, instructions or a description may be: a string, an object or an array."""

import json
from typing import Any

from s1_engine.core import strict_json
from s1_engine.core.errors import InvalidRequest


class JsonText(str):
    """Structured content, as `strict_json.dumps` spells it.

    Most formats show a model just this text. The type is for those that must tell an object from a
    string that spells one.
    """

    __slots__ = ()


# This tells an empty state, or an empty level of a score, from one that is missing.
EMPTY_STRING = JsonText('""')


def as_text(content: Any, field: str) -> str:
    if isinstance(content, dict | list):
        return JsonText(strict_json.dumps(content))
    if not isinstance(content, str):
        raise InvalidRequest(field, "must be a string, an object or an array")
    return content


def content_of(text: str) -> Any:
    return json.loads(text) if isinstance(text, JsonText) else text


def parse_json_field(text: str, json_text: str, field: str, json_field: str) -> str:
    """Reads a field of the protocol that takes JSON in place of another field's plain text."""
    if text:
        raise InvalidRequest(f"{field}, {json_field}", "both are set; send one of them")
    try:
        return as_text(strict_json.loads(json_text), json_field)
    except ValueError as error:
        raise InvalidRequest(json_field, f"is not valid JSON: {error}") from None
