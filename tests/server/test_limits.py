"""Each limit is a flag, holds to the last unit, and is named when it is passed."""

import asyncio
import dataclasses
import gc
import random
import re
import tracemalloc

import grpc
import pytest
from google.rpc.error_details_pb2 import BadRequest, RetryInfo
from tokenizers import Tokenizer

from s1.v1.decision_pb2 import PredictRequest, StreamRecordsRequest
from s1_client import Client
from s1_engine import LoadError, Settings
from s1_engine.core.errors import OverLimit
from s1_engine.core.messages import Request
from s1_engine.core.settings import Limits
from s1_engine.engine import Engine
from s1_engine.formats.base import Folders
from s1_engine.formats.cua import Cua
from s1_engine.inputs import token_limits
from s1_engine.inputs.parts import spell
from s1_engine.inputs.tokenizer import PlainTokenizer
from s1_server import LocalServer
from s1_server.transports.grpc import parsing
from support import checkpoints
from support.calls import PREDICT, detail, refused
from support.samples import QUESTIONS, ROOT, SHARED, needs_shared, png, question, serve, tree
from support.waiting import PATIENCE, until

ONE = [question("", "a", id="q")]
DEPENDENT_DEFAULTS = {"max_prompt_tokens": 65_536, "max_options": 26, "max_step_seconds": 3600}
SMALL = Limits(
    max_message_bytes=100_000,
    max_sent_pixels=10_000,
    max_text_bytes=5_000,
    max_expanded_text_bytes=6_000,
    max_prompt_tokens=1_000,
    max_request_tokens=2_500,
    max_questions=5,
    max_options=4,
    max_capture_bytes=50_000,
    max_queued_requests=7,
    max_queued_bytes=200_000,
    max_subscribers=2,
    max_step_seconds=500.5,
)


@pytest.fixture(scope="module")
def strict(tiny):
    with serve(tiny, **vars(SMALL)) as client:
        yield client


def goals(count):
    return [question(str(number), "a") for number in range(count)]


def assert_over(error, name, limit):
    """Gives the value that it names."""
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    fields, cause = error.details().split(": ", 1)
    amount, ending = cause.split("; ")
    assert ending == f"the limit is {limit} ({name})"
    violations = [
        (v.field, v.description, v.reason) for v in detail(error, BadRequest).field_violations
    ]
    assert violations == [(field, cause, name.upper()) for field in fields.split(", ")]
    return max(map(int, re.findall(r"\d+", amount)))


def test_server_info_and_the_docs_list_every_limit(client, strict):
    defaults, page = client.server_info().limits, (ROOT / "docs/operations.md").read_text()
    for name, value in vars(SMALL).items():
        assert getattr(strict.server_info().limits, name) == value
        assert getattr(defaults, name) == (getattr(Limits, name) or DEPENDENT_DEFAULTS[name])
        [row] = re.findall(rf"^\| `--{name.replace('_', '-')}` \|(.*?)\|", page, re.M)
        assert f"{int(getattr(defaults, name)):,}" in row


BY_SIZE = {
    "max_questions": lambda n: {"questions": goals(n), "text": "x"},
    "max_options": lambda n: {"questions": [question("", *map(str, range(n)))], "text": "x"},
    "max_text_bytes": lambda n: {
        "questions": [{"id": "q", "options": [{"id": "o" * (n - 5), "label": "a"}]}],
        "text": "é",
        "request_id": "r",
    },
}


@pytest.mark.parametrize("name", BY_SIZE)
def test_a_limit_holds_to_the_last_unit(strict, name):
    limit = getattr(SMALL, name)
    assert strict.predict(**BY_SIZE[name](limit)).answers
    assert (
        assert_over(refused(strict.predict, **BY_SIZE[name](limit + 1)), name, limit) == limit + 1
    )


def test_the_limits_on_pixels_expanded_text_and_captures(strict):
    assert strict.predict(ONE, image=png(100, 100)).answers
    over = refused(strict.predict, ONE, image=png(101, 100))
    assert assert_over(over, "max_sent_pixels", 10_000) == 10_100
    over = refused(strict.predict, goals(3), text="x" * 2001)
    assert assert_over(over, "max_expanded_text_bytes", 6_000) == 6_003
    every_row = {"kinds": "hidden_state", "rows": "all"}
    over = refused(strict.predict, ONE, text=tree(200), capture=every_row)
    assert assert_over(over, "max_capture_bytes", 50_000) > 50_000


def test_the_limits_on_tokens_hold_to_the_last_one(strict):
    digits = 1_001 - strict.predict(ONE, text="7").usage.prompt_tokens
    assert strict.predict(ONE, text="7" * digits).usage.prompt_tokens == 1_000
    over = refused(strict.predict, ONE, text="7" * (digits + 1))
    assert assert_over(over, "max_prompt_tokens", 1_000) == 1_001

    spare = 2_500 - strict.predict(goals(4), text="7" * 400).usage.computed_tokens
    asked = goals(4)
    asked[0].goal += "7" * (spare % 4)
    text = "7" * (400 + spare // 4)
    assert strict.predict(asked, text=text).usage.computed_tokens == 2_500
    asked[0].goal += "7"
    assert (
        assert_over(refused(strict.predict, asked, text=text), "max_request_tokens", 2_500) == 2_501
    )


def test_grpc_refuses_an_oversized_message_and_attaches_no_delay(client, strict):
    for own, limit in ((strict, 100_000), (client, 32 << 20)):
        error = refused(own.predict, ONE, image=bytes(limit))
        assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert str(limit) in error.details() and not detail(error, RetryInfo)
        until(lambda own=own: own.server_info().queue.requests == 0)


def test_a_compressed_message_is_held_to_the_limit_once_inflated(address):
    with grpc.insecure_channel(address, compression=grpc.Compression.Gzip) as channel:
        error = refused(channel.unary_unary(PREDICT), bytes(33 << 20))
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and not detail(error, RetryInfo)


def test_subscribers_are_bounded(strict):
    with strict.stream_records(), strict.stream_records():
        error = refused(strict.stream_records)
        assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert error.details() == "there are 2 subscribers; the limit is 2 (max_subscribers)"
        assert strict.predict(ONE, text="x", capture={}).records
    until(lambda: strict.server_info().telemetry.subscribers == 0)
    strict.stream_records().close()


def test_limits_can_be_raised(tmp_path):
    config = checkpoints.tiny_config(layer_types=[checkpoints.LINEAR])
    base, _ = checkpoints.write(tmp_path, config)
    raised = {"max_prompt_tokens": 70_000, "max_questions": 300, "max_capture_bytes": 8 << 20}
    with serve(
        Settings(model=str(base), format="cua", modality="text", device="cpu", **raised)
    ) as client:
        assert client.predict(ONE, text=tree(66_000)).usage.prompt_tokens > 66_000
        assert len(client.predict(goals(300), text="x").answers) == 300
        every_row = {"kinds": "hidden_state", "rows": "all"}
        assert client.predict(ONE, text=tree(13_000), capture=every_row).ByteSize() > 4 << 20


@pytest.mark.parametrize(
    "change",
    [
        {"max_message_bytes": 1 << 31},
        {"max_questions": 0},
        {"max_step_seconds": 0.0},
    ],
    ids=str,
)
def test_a_limit_that_cannot_work_is_named(change):
    with pytest.raises(LoadError, match=f"{next(iter(change))} must be"):
        Settings(**change)


def test_max_options_cannot_exceed_the_formats_limit(tiny):
    with pytest.raises(LoadError, match="max_options must be"), serve(tiny, max_options=27):
        pass


def test_the_engine_itself_refuses_an_option_that_the_format_has_no_label_for(tiny):
    async def ask():
        await (engine := Engine(tiny, on_failure=pytest.fail)).start()
        try:
            asked = question("", *map(str, range(27)))
            await engine.predict(Request.of(PredictRequest(questions=[asked], text="x")))
        finally:
            await engine.close()

    with pytest.raises(OverLimit, match=r"has 27 entries; the limit is 26 \(max_options\)"):
        asyncio.run(ask())


def test_a_refusal_that_is_about_no_limit_has_the_detail_too(client):
    [violation] = detail(refused(client.predict, ONE * 2, text="x"), BadRequest).field_violations
    assert (violation.field, violation.reason) == ("questions[1].id", "")
    assert violation.description == "repeats the id of questions[0]"


FAR_OVER = {
    "one long tree": ("max_prompt_tokens", lambda: {"questions": ONE, "text": tree(1_000_000)}),
    "a long label": (
        "max_prompt_tokens",
        lambda: {"questions": [question("", "\1" * 1_000_000)], "image": png(9, 9)},
    ),
    "a tree under many goals": (
        "max_request_tokens",
        lambda: {"questions": goals(256), "text": tree(16_000)},
    ),
    "an app in many questions": (
        "max_request_tokens",
        lambda: {"questions": goals(256), "image": png(9, 9), "app": tree(16_000)},
    ),
}


@pytest.mark.parametrize("case", FAR_OVER)
def test_text_that_is_far_over_is_refused_with_little_of_it_tokenized(client, monkeypatch, case):
    seen, encode = [], PlainTokenizer.encode
    monkeypatch.setattr(
        PlainTokenizer, "encode", lambda *a, **k: seen.extend(map(spell, a[1])) or encode(*a, **k)
    )
    name, fields = FAR_OVER[case]
    error, limit = refused(client.predict, **fields()), getattr(client.server_info().limits, name)
    assert assert_over(error, name, limit) > limit and "at least" in error.details()
    assert sum(map(len, seen)) < 150_000


@pytest.mark.parametrize("model", ["tiny", pytest.param("published", marks=needs_shared)])
def test_the_early_count_refuses_nothing_that_fits(tiny, model):
    folder = tiny.model if model == "tiny" else SHARED / "models/qwen3.5-4b"
    tokenizer = PlainTokenizer(Tokenizer.from_file(f"{folder}/tokenizer.json"))
    draw = random.Random(0)
    alphabets = [" ", " \n", "a", "ab", "e\u0301\u0323", "각\u1100\u1161\u11a8", "=-", "😀中 7"]
    for alphabet in [*alphabets, ["Confirm", " address", "\n", "    ", '"']]:
        text, app = ("".join(draw.choices(alphabet, k=k)) for k in (3000, 600))
        request = Request.of(PredictRequest(text=text, app=app, questions=QUESTIONS))
        prompts = Cua(Folders(folder, None)).prompts(request)
        whole = [prompt.state + prompt.question_segments[0] for prompt in prompts]
        lengths = [len(encoded.ids) for encoded in tokenizer.encode(whole)]
        exact = Limits(max_prompt_tokens=max(lengths), max_request_tokens=sum(lengths))
        token_limits.check_early(request, prompts, tokenizer, exact, slice_characters=331)


def nested(field, body):
    return PredictRequest(image=body).SerializeToString().replace(b"\x12", field, 1)


TOO_LONG = "text, questions, request_id: 83"
UNPARSED = {
    "millions of questions": (b"\x22\0" * (4 << 20), TOO_LONG),
    "millions of options": (nested(b"\x22", b"\x1a\0" * (4 << 20)), TOO_LONG),
    "millions of layers": (nested(b"\x42", b"\x10\1" * (4 << 20)), TOO_LONG),
    "millions of one field": (b"\x38\1" * (4 << 20), TOO_LONG),
    "questions that would not parse": (b"\x22\2\xff\xff" * (2 << 20), TOO_LONG),
    "a file for a message": (png(900, 900), "request: is no PredictRequest"),
    "half a message": (
        PredictRequest(image=bytes(4 << 20)).SerializeToString()[: 2 << 20],
        "request: is no",
    ),
}


@pytest.mark.parametrize("case", UNPARSED)
def test_a_long_message_is_judged_before_it_is_parsed(address, case):
    data, start = UNPARSED[case]
    with grpc.insecure_channel(address) as channel:
        error = refused(channel.unary_unary(PREDICT), data)
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT and error.details().startswith(start)


def test_questions_are_counted_beside_a_large_image(client):
    error = refused(client.predict, goals(5000), image=bytes(4 << 20))
    assert error.details().startswith("questions: has 5000 entries; the limit is 256")


def test_bytes_that_are_no_request_are_refused_as_such(address):
    with grpc.insecure_channel(address) as channel:
        for data in (b"\xff", b"\x1a\x01\xff", b"GET / HTTP/1.1"):
            assert (
                refused(channel.unary_unary(PREDICT), data).details().startswith("request: is no")
            )
        assert (
            refused(channel.unary_unary(PREDICT), b"").details().startswith("questions: is empty")
        )
        assert refused(channel.stream_unary(PREDICT), iter([])).details() == "request: is missing"
        subscribe = channel.unary_stream("/s1.v1.DecisionService/StreamRecords")
        huge = StreamRecordsRequest(request_id_prefix="x" * (2 << 20)).SerializeToString()
        assert "(max_text_bytes)" in refused(next, subscribe(huge, timeout=PATIENCE)).details()


def test_the_longest_request_with_fields_from_a_later_release_is_parsed_whole(client):
    asked = [question("g", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ", id=str(n)) for n in range(256)]
    for option in (option for own in asked for option in own.options):
        option.role = option.action = option.entity_id = "x" * 50
    request = PredictRequest(questions=asked, image=bytes(3 << 20), page_budget=-1)
    unknown = b"\xa1\6" + bytes(8) + b"\xad\6" + bytes(4)
    limits = client.server_info().limits
    parsed = parsing.predict_request(unknown + request.SerializeToString(), limits)
    assert parsed.questions == Request.of(request).questions


@pytest.mark.parametrize("fields", [{"text": "both"}, {}, {"capture": {"layers": [99]}}], ids=str)
def test_a_refused_request_is_freed_without_a_collection(tiny, fields):
    data = png(64, 64)[:100] + bytes(8 << 20)
    with LocalServer(dataclasses.replace(tiny, modality="image")) as server:
        call = PredictRequest(questions=ONE, image=data, **fields).SerializeToString()
        with grpc.insecure_channel(server.address) as channel, Client(server.address) as client:
            gc.disable()
            tracemalloc.start()
            try:
                refused(channel.unary_unary(PREDICT), call)
                client.server_info()
                until(lambda: all(t.size < 8 << 20 for t in tracemalloc.take_snapshot().traces))
            finally:
                tracemalloc.stop()
                gc.enable()
