"""Reads the System One API's questions, which come over HTTP and in users' files."""

from s1_engine.core.content import as_text
from s1_engine.core.errors import InvalidRequest
from s1_engine.core.messages import NOUL_SIDES, Option, Question
from s1_engine.core.validation import UNKNOWN_TYPE

KEYS = ("type", "instructions", "criteria")


def parse_questions(named: object) -> tuple[Question, ...]:
    if not isinstance(named, dict):
        raise InvalidRequest("questions", "must be an object, with a question under each name")
    return tuple(
        _question(name, asked, f"questions[{index}]")
        for index, (name, asked) in enumerate(named.items())
    )


def _question(name: str, asked: object, field: str) -> Question:
    if not isinstance(asked, dict):
        raise InvalidRequest(field, "must be an object")
    type, instructions, criteria = map(asked.get, KEYS)
    goal, place = _text(instructions, f"{field}.instructions"), f"{field}.criteria"
    if type == "choice":
        if not isinstance(criteria, dict):
            raise InvalidRequest(place, "must be an object, with a description under each name")
    elif type == "score":
        if not isinstance(criteria, list) or None in criteria:
            raise InvalidRequest(place, "must be an array of levels, lowest first, and none null")
        criteria = {str(level): text for level, text in enumerate(criteria)}
    elif type == "noul":
        criteria = {} if criteria is None else criteria
        if not isinstance(criteria, dict) or criteria.keys() - NOUL_SIDES:
            raise InvalidRequest(place, 'must be null, or an object of "true", "false" or both')
    else:
        raise InvalidRequest(f"{field}.type", UNKNOWN_TYPE)
    labels = {key: _text(text, f"{place}[{n}]") for n, (key, text) in enumerate(criteria.items())}
    ids = NOUL_SIDES if type == "noul" else labels
    options = tuple([Option(id, labels.get(id, "")) for id in ids])
    return Question(name, goal, options, type, tuple([id for id in ids if id not in labels]))


def _text(value: object, field: str) -> str:
    return "" if value is None else as_text(value, field)
