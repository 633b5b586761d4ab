"""System One's questions and states in their awkward forms, and a server with TypeSafe's SDK."""

import contextlib

import pytest
from typesafe_sdk import TypeSafeClient

from s1_client import Client
from s1_server import LocalServer
from s1_server.json_questions import parse_questions


def choice(count, instructions="Which queue?"):
    criteria = {f"queue {n}": f"Tickets of kind {n}" if n % 3 else None for n in range(count)}
    return {"type": "choice", "instructions": instructions, "criteria": criteria}


TICKET = "I was charged twice.\nPlease refund me. "
TYPES = {
    "team": {
        "type": "choice",
        "instructions": {"task": "Route it", "to": ["one", "téam"]},
        "criteria": {"billing": {"owns": ["refunds"]}, "None": None, "N/A ": "", "none.": None},
    },
    "refund": {"type": "noul", "instructions": "Refund?"},
    "one side": {"type": "noul", "criteria": {"true": "They threaten to leave"}},
    "both sides": {
        "type": "noul",
        "instructions": "Late?",
        "criteria": {"true": ["a"], "false": "b"},
    },
    "anger": {
        "type": "score",
        "instructions": "How upset?",
        "criteria": [" -1 : Calm", {"a": 1}, ""],
    },
    "ten": {"type": "score", "instructions": "How long?", "criteria": list("0123456789")},
    "twins": {"type": "score", "instructions": "Which?", "criteria": ["1: same", "2: same", "no"]},
}
COUNTS = {str(count): choice(count) for count in (2, 10, 11, 255)}
LONG_ARRAYS = {
    "seven": list(range(7)),
    "eight": [1, 2.0, None, "é\n\0", [], {}, {"a": 1, "_index": "own"}, {"deep": [[True] * 9] * 8}],
}
STATES = [TICKET, {"b": [1, 1.0], "a": {"é": "😀"}}, LONG_ARRAYS, list("abcdefgh"), "", {}, []]


@contextlib.contextmanager
def serving(settings):
    with (
        LocalServer(settings, http_port=0) as server,
        TypeSafeClient(api_key="any", base_url=server.http_url, timeout=120) as sdk,
        Client(server.address) as client,
    ):
        yield sdk, client


def messages(questions):
    return [question.message() for question in parse_questions(questions)]


def assert_as_decider_answers(sdk, maker, state, questions):
    ours, theirs = (
        sdk.system_one(state=state, questions=questions),
        maker.system_one(state, questions),
    )
    assert (ours.model, ours.usage.input_tokens) == (
        theirs["model"],
        theirs["usage"]["input_tokens"],
    )
    assert list(ours.answers) == list(questions)
    for name, answer in ours.answers.items():
        fields, expected = answer.model_dump(mode="json"), theirs["answers"][name]
        if legend := fields.pop("legend", None):
            assert list(legend.values()) == questions[name]["criteria"]
        assert len(fields) == (2 if answer.type == "noul" else 4)
        for key, value in fields.items():
            assert value == pytest.approx(expected[key], abs=1e-4), (name, key)
