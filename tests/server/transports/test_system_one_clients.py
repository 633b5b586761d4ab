"""The clients that people have, given nothing but a real server's address and a key."""

import asyncio
import dataclasses
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import langchain_typesafe
import pytest
import typesafe_sdk
from jevcompat import cli as jevcompat
from pydantic import BaseModel, Field
from pydantic_ai import Agent, BinaryContent
from typesafe_sdk import AsyncTypeSafeClient, Image, TypeSafeClient

from s1_client import Client
from s1_engine.runner.model_runner import ModelRunner
from s1_server import Access, LocalServer
from s1_server.json_questions import parse_questions
from s1_server.transports.http import bodies
from support.http_calls import ask
from support.programs import needs_node_with_zstd
from support.records import subscribed
from support.samples import png
from support.waiting import PATIENCE, blocked, until

KEY = "key-1"
TICKET = "I was charged twice, and nobody has replied. " * 30  # The SDKs compress from 1 KiB on.
PHOTO = png(60, 40)
NAMED = {
    "team": {
        "type": "choice",
        "instructions": "Which team?",
        "criteria": {"billing": "Charges", "other": None},
    },
    "refund": {"type": "noul", "instructions": "Refund?"},
    "anger": {"type": "score", "instructions": "How upset?", "criteria": ["Calm", "Furious"]},
}


@pytest.fixture(scope="module")
def server(decider):
    access = Access(predict_tokens=[KEY], watch_tokens=[KEY])
    with LocalServer(decider, access=access, http_port=0) as server:
        yield server


@pytest.fixture(autouse=True)
def pointed_at_it(server, monkeypatch):
    for prefix in ("TYPESAFE", "SYSTEM_ONE"):
        monkeypatch.setenv(f"{prefix}_BASE_URL", server.http_url)
        monkeypatch.setenv(f"{prefix}_API_KEY", KEY)


@pytest.fixture(scope="module")
def expected(server):
    """The values of the three answers about the ticket, and then about the photo, over gRPC."""
    questions = [question.message() for question in parse_questions(NAMED)]
    states = {"text": TICKET}, {"state": {"photo": "@"}, "images": {"@": PHOTO}}
    with Client(server.address, token=KEY) as client:
        answered = [client.predict(questions, **state).answers for state in states]
    return [[a.probabilities["billing"], b.noul, c.score] for a, b, c in answered]


@pytest.fixture
def arrivals(monkeypatch):
    """The encoding and the type of each body that the server reads."""
    seen, read = [], bodies.chunks

    def noting(request, limit):
        seen.append((request.headers.get("Content-Encoding"), request.content_type))
        return read(request, limit)

    monkeypatch.setattr(bodies, "chunks", noting)
    return seen


def typed(module):
    kinds = {"choice": module.Choice, "noul": module.Noul, "score": module.Score}
    return {name: kinds[asked["type"]](**asked) for name, asked in NAMED.items()}


def values(answers):
    team, refund, anger = (dict(answers[name]) for name in NAMED)
    return [team["probabilities"]["billing"], refund["noul"], anger["score"]]


@pytest.mark.slow
@pytest.mark.parametrize("has_tokens", [True, False], ids=["with tokens", "without"])
def test_jevcompat_passes_every_requirement_that_it_can_exercise(decider, tmp_path, has_tokens):
    access, report = Access(predict_tokens=[KEY] * has_tokens), tmp_path / "report.json"
    with LocalServer(decider, access=access, http_port=0) as server:
        flags = [f"--key={KEY}"] * has_tokens
        assert jevcompat.main(["test", server.http_url, f"--json={report}", *flags]) == 0
    results = json.loads(report.read_text())["results"]
    others = {result["id"]: result["status"] for result in results if result["status"] != "pass"}
    auth = (
        ["auth.ignored-when-off"] if has_tokens else ["auth.bearer", "auth.missing", "auth.invalid"]
    )
    # The shape of other errors needs one, and an unknown model gets a validation error here.
    assert len(results) == 48 and others == dict.fromkeys([*auth, "errors.shape"], "skip")


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_the_python_sdk(server, expected, arrivals, is_async):
    states, questions = (TICKET, {"photo": Image(PHOTO)}), typed(typesafe_sdk)

    def blocking():
        with TypeSafeClient() as sdk:
            return [sdk.system_one(state, questions) for state in states], sdk.models.list()

    async def awaiting():
        async with AsyncTypeSafeClient() as sdk:
            replies = [await sdk.system_one(state, questions) for state in states]
            return replies, await sdk.models.list()

    with Client(server.address, token=KEY) as client, subscribed(client, ["decision"]) as stream:
        replies, listed = asyncio.run(awaiting()) if is_async else blocking()
        assert [reply.request_id for reply in replies] == [next(stream).request_id for _ in states]
    assert [values(reply.answers) for reply in replies] == expected
    assert arrivals == [("zstd", "application/json"), ("zstd", "multipart/form-data")]
    assert {reply.model for reply in replies} == {"decider-test"}
    with TypeSafeClient() as sdk:
        for model in listed.models:
            assert sdk.system_one("x", questions, model=model.name).model == "decider-test"


def test_the_python_sdk_raises_its_own_errors_with_our_words():
    with TypeSafeClient(api_key="other") as stranger, TypeSafeClient() as sdk:
        with pytest.raises(typesafe_sdk.TypeSafeAuthenticationError, match="does not know that"):
            stranger.system_one("x", NAMED)
        with pytest.raises(typesafe_sdk.TypeSafeUnprocessableEntityError, match=r"where\.type"):
            sdk.system_one("x", {"where": typesafe_sdk.Box(instructions="The button")})


def test_only_the_cua_format_answers_to_cuas_name(server):
    sent = {"model": "cua-s1-4b-0.2", "state": "x", "questions": NAMED}
    assert ask(server.http_url, sent, token=KEY).cause.startswith("model: must be")


def test_the_python_sdk_retries_until_a_full_queue_has_room(decider, monkeypatch, expected):
    settings = dataclasses.replace(decider, max_queued_requests=1)
    with (
        LocalServer(settings, http_port=0) as server,
        Client(server.address) as client,
        # With the default of two retries, this test would be a race.
        TypeSafeClient(
            base_url=server.http_url, retry=typesafe_sdk.RetryPolicy(max_retries=99)
        ) as sdk,
        ThreadPoolExecutor() as pool,
    ):
        entered, release = blocked(monkeypatch, ModelRunner, "run")
        try:
            pool.submit(ask, server.http_url, {"model": "jev-1", "state": "x", "questions": NAMED})
            assert entered.wait(PATIENCE)
            retried = pool.submit(sdk.system_one, TICKET, NAMED)
            until(lambda: client.server_info().queue.refusals >= 2)
        finally:
            release.set()
        assert values(retried.result().answers) == expected[0]


@pytest.mark.slow
@needs_node_with_zstd()
def test_the_js_sdk(tmp_path, expected, arrivals):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=2 * PATIENCE)
        assert done.returncode == 0, done.stderr
        return done.stdout

    shutil.copy(Path(__file__).with_name("typesafe_sdk.mjs"), tmp_path)
    (tmp_path / "photo.png").write_bytes(PHOTO)
    run("npm", "install", "--prefix=.", "--no-audit", "@typesafe-ai/sdk@^0.7")
    replies, models = json.loads(run("node", "typesafe_sdk.mjs", TICKET, "photo.png"))
    assert [values(reply["answers"]) for reply in replies] == expected
    assert arrivals == [("zstd", "application/json"), ("zstd", "multipart/form-data")]
    assert "jev-latest" in [model["name"] for model in models]


def test_langchain(expected):
    classifier = langchain_typesafe.TypeSafeClassifier()
    reply = classifier.invoke({"state": TICKET, "questions": typed(langchain_typesafe)})
    assert values(reply.answers) == expected[0]


class Triage(BaseModel):
    team: Literal["billing", "other"] = Field(description="Which team?")
    refund: bool = Field(description="Refund?")


@pytest.mark.parametrize(
    ("model", "prompt"),
    [
        ("typesafe:jev-latest", TICKET),
        (
            "typesafe:jev-latest",
            ["Is this our lamp?", BinaryContent(PHOTO, media_type="image/png")],
        ),
        ("system-one:decider-test", TICKET),
        ("system-one:jev-latest", TICKET),
    ],
    ids=["its SDK", "with an image", "its own client", "its own client, by the alias"],
)
def test_pydantic_ai(server, model, prompt):
    with Client(server.address, token=KEY) as client, subscribed(client, ["decision"]) as stream:
        output = asyncio.run(Agent(model, output_type=Triage).run(prompt)).output
        team, refund = next(stream).decision.answers
    assert output == Triage(team=team.choice, refund=refund.noul > 0.5)
