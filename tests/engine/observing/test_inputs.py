"""Records carry a request's tags and the fingerprint always, and its inputs only when allowed."""

import dataclasses

import grpc
import numpy as np
import pytest

from s1.enums import by_short_name
from s1.v1 import decision_pb2 as pb
from s1.v1.decision_pb2_grpc import DecisionServiceStub
from s1_client import Client, Option, Question
from s1_engine import LoadError
from s1_engine.formats.decider import Decider
from s1_server import LocalServer
from support.calls import refused
from support.http_calls import ask, body, screenshot
from support.records import assert_numbered, kind, subscribed, through_decisions
from support.samples import QUESTIONS, TREE, noise, png, serve
from support.waiting import PATIENCE

ONE, Code = QUESTIONS[:1], grpc.StatusCode
OTHER_KINDS = [name for name in by_short_name(pb.RecordKind) if name != "request"]
TAGS = {"episode": "7", "保存": ""}
SECRET = Question(id="q", goal="secret goal", options=[Option(id="a", label="secret label")])


@pytest.fixture(scope="module")
def server(decider):
    with LocalServer(dataclasses.replace(decider, record_inputs=True), http_port=0) as server:
        yield server


@pytest.fixture(scope="module")
def recording(server):
    with Client(server.address) as client:
        yield client


def everything_watched(client, kinds):
    image = png(64, 64)
    with subscribed(client, kinds, rows="all") as stream:
        client.predict([SECRET], state={"secret key": "secret text"}, app="secret app")
        client.predict([SECRET], image=image, text="secret text")
        seen = b"".join(each.SerializeToString() for each in through_decisions(stream, 2))
    return seen.count(b"secret"), image[100:132] in seen


def test_without_record_inputs_no_input_reaches_any_watcher(decider, recording):
    with serve(decider) as client:
        assert not client.server_info().telemetry.record_inputs
        error = refused(client.stream_records, ["decision", "request"])
        assert error.code() == Code.FAILED_PRECONDITION and "--record-inputs" in error.details()
        assert everything_watched(client, OTHER_KINDS) == (0, False)
    assert everything_watched(recording, [*OTHER_KINDS, "request"]) == (8, True)


@pytest.mark.parametrize("kinds", [(), OTHER_KINDS], ids=["default", "others"])
def test_with_it_only_a_watcher_that_asks_gets_them(recording, kinds):
    assert everything_watched(recording, kinds) == (0, False)


def test_a_capture_cannot_ask_for_them(recording):
    error = refused(recording.predict, ONE, text=TREE, capture={"kinds": ["request"]})
    assert error.details() == "capture.kinds: request is a kind for streams only"


def test_record_inputs_needs_telemetry(decider):
    with pytest.raises(LoadError, match="record_inputs needs telemetry"):
        dataclasses.replace(decider, record_inputs=True, telemetry=False)


def test_a_request_is_recorded_as_it_was_sent_just_before_its_decision(recording):
    raw = {"data": noise(40, 30).tobytes(), "rgb_size": {"width": 40, "height": 30}}
    action = Option(id="a", label="Go", role="button", action="fill", entity_id="e", element_id="1")
    sent = pb.PredictRequest(
        request_id="mine",
        state_json='{"before": "#1", "n": 1.0}',
        images=[{"data": png(64, 48), "reference": "#1"}, raw],
        questions=[
            Question(id="c", type="choice", goal_json='["Is #1 new?"]', options=[action]),
            Question(id="n", type="noul", options=[Option(id="true", label_json='{"a": 1}')]),
            Question(id="s", type="score", options=[Option(id="low", label="Low")]),
        ],
        app="Mail",
        task_family="forms",
        skip_cache=True,
        page_budget=9,
        dense_questions=False,
        tags=TAGS,
    )
    with subscribed(recording, ["request", "decision", "step"]) as stream:
        recording.send(sent)
        *_, asked, decision = through_decisions(stream)
    assert asked.request == sent
    assert (asked.request_id, asked.unix_micros) == ("mine", decision.unix_micros)


def test_a_request_over_http_is_recorded_too(server, recording):
    sent = body(screenshot(image := png(64, 48)), model="jev-latest", x_tags=TAGS)
    with subscribed(recording, ["request"]) as stream:
        reply = ask(server.http_url, sent)
        record = next(stream)
    assert record.request_id == reply.headers["X-TypeSafe-Request-Id"]
    assert (record.tags, record.request.images[0].data) == (TAGS, image)
    assert record.request.questions[0].options == ONE[0].options


def test_a_request_too_large_for_a_default_client_comes_in_parts(server, recording):
    pixels = np.asarray(noise(1400, 1100))
    with (
        grpc.insecure_channel(server.address) as channel,
        subscribed(recording, ["request", "decision"]) as stream,
    ):
        wanted = pb.StreamRecordsRequest(kinds=["RECORD_KIND_REQUEST", "RECORD_KIND_DECISION"])
        messages = DecisionServiceStub(channel).StreamRecords(wanted, timeout=PATIENCE)
        messages.initial_metadata()
        recording.predict(ONE, image=pixels)
        records = through_decisions(stream)
        *parts, _ = through_decisions(each for message in messages for each in message.records)
    assert_numbered(records)
    assert records[0].request.images[0].data == pixels.tobytes()
    joined = b"".join(part.tensor.data for part in parts)
    assert len(parts) > 1 and pb.PredictRequest.FromString(joined) == records[0].request


def test_a_request_that_does_not_fit_the_queue_is_a_gap(decider):
    with (
        serve(decider, record_inputs=True, telemetry_queue_mib=1) as client,
        subscribed(client, ["request", "decision"]) as stream,
    ):
        response = client.predict(ONE, image=np.zeros((700, 700, 3), np.uint8))
        gap, _ = through_decisions(stream)
    assert (gap.gap.missed_by_kind, gap.fingerprint) == ({"request": 1}, response.fingerprint)


def test_a_request_that_the_model_fails_on_is_recorded(recording, monkeypatch):
    with subscribed(recording, ["request", "decision"]) as stream:
        with monkeypatch.context() as patch:
            patch.setattr(Decider, "logits", lambda *_: np.full(3, np.nan))
            assert refused(recording.predict, ONE, text="bad").code() == Code.INTERNAL
        recording.predict(ONE, text="good")
        assert [each.request.text for each in through_decisions(stream)] == ["bad", "good", ""]


def test_every_record_has_the_tags_and_the_fingerprint(recording):
    with subscribed(recording, [*OTHER_KINDS, "request"]) as stream:
        response = recording.predict(ONE, text=TREE, tags=TAGS, capture={"kinds": OTHER_KINDS})
        records = [*through_decisions(stream), *response.records]
    assert set(map(kind, records)) == by_short_name(pb.RecordKind).keys() - {"gap"}
    assert all((r.tags, r.fingerprint) == (TAGS, response.fingerprint) for r in records)


def test_the_bound_on_a_capture_counts_its_tags(tiny):
    tags, capture = {str(n): "x" * 256 for n in range(16)}, {"kinds": ["layer_stats"]}
    asked = [Question(id=str(n), options=ONE[0].options) for n in range(20)]
    with serve(tiny, max_capture_bytes=200_000) as client:
        client.predict(asked, text=TREE, capture=capture)
        error = refused(client.predict, asked, text=TREE, capture=capture, tags=tags)
    assert "max_capture_bytes" in error.details()


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({str(n): "" for n in range(17)}, "has 17 entries; the limit is 16 (max_tags)"),
        ({"": "a"}, "a name must have 1 to 256 bytes"),
        ({"a": "é" * 129}, "a name must have 1 to 256 bytes, and a value up to 256"),
    ],
)
def test_tags_are_few_and_short(server, recording, tags, cause):
    assert (
        refused(recording.predict, ONE, text=TREE, tags=tags).details().startswith(f"tags: {cause}")
    )
    reply = ask(server.http_url, body(model="jev-latest", x_tags=tags))
    assert reply.cause.startswith(f"x_tags: {cause}")


@pytest.mark.parametrize("tags", [["a"], {"episode": 7}, "a"])
def test_tags_over_http_are_an_object_of_strings(server, tags):
    reply = ask(server.http_url, body(model="jev-latest", x_tags=tags))
    assert reply.cause.startswith("x_tags: must be an object of strings")
