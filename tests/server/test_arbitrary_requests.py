"""Whatever a request holds, it gets a proper answer or a clear refusal, and leaves no trace."""

import dataclasses
import math
import re

import grpc
import pytest
from google.rpc.error_details_pb2 import BadRequest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from s1.v1 import decision_pb2 as pb
from s1.v1.decision_pb2_grpc import DecisionServiceStub
from s1_client import Client
from s1_server import LocalServer
from support.calls import PREDICT, SERVING, detail, health
from support.checkpoints import NOT_SPECIAL, SPECIAL
from support.records import assert_numbered
from support.samples import QUESTIONS, TREE, logits, png
from support.waiting import PATIENCE, until

SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def mostly(usual, odd):
    return st.sampled_from([usual] * 9 + [odd]).flatmap(lambda chosen: chosen)


int32 = st.integers(-(2**31), 2**31 - 1)
awkward = st.sampled_from([*SPECIAL, *NOT_SPECIAL, "\0", "\r\n", " " * 70, "e\u0301", "\U0010ffff"])
texts = st.lists(st.text(max_size=12) | awkward, max_size=4).map("".join)
ids = mostly(st.text(min_size=3, max_size=8), st.sampled_from(["", "same"]))
sizes = st.tuples(st.integers(1, 300), st.integers(1, 40))
choices = {
    "kinds": st.lists(mostly(st.integers(1, 7), int32), max_size=4),
    "layers": st.lists(mostly(st.sampled_from([2, 4]), st.integers(-1, 5) | int32), max_size=3),
    "rows": mostly(st.integers(0, 3), int32),
}


def entries(entry, most):
    usual = st.lists(entry, min_size=1, max_size=3, unique_by=lambda own: own.id)
    return mostly(usual, st.lists(entry, max_size=most))


def bare(size):
    width, height = size
    return {"image": bytes(3 * width * height), "rgb_size": {"width": width, "height": height}}


options = st.builds(
    pb.Option, id=ids, label=texts, role=texts, action=texts | st.just("fill"), entity_id=texts
)
questions = st.builds(pb.Question, id=ids, goal=texts, options=entries(options, 28))
screens = mostly(
    st.one_of(
        st.builds(lambda text, times: {"text": text * times}, texts, st.integers(1, 30)),
        sizes.map(lambda size: {"image": png(*size)}),
        sizes.map(bare),
    ),
    st.fixed_dictionaries(
        {},
        optional={
            "text": texts,
            "image": st.binary(),
            "rgb_size": st.builds(pb.ImageSize, width=int32, height=int32),
        },
    ),
)
sparsities = mostly(
    st.just({})
    | st.fixed_dictionaries(
        {"page_budget": st.integers(8, 12) | st.just(2**31 - 1)},
        optional={"page_scorer": st.integers(0, 2), "dense_questions": st.booleans()},
    ),
    st.fixed_dictionaries({}, optional={"page_budget": int32, "page_scorer": int32}),
)
others = st.fixed_dictionaries(
    {"questions": entries(questions, 6)},
    optional={
        **dict.fromkeys(["request_id", "app", "task_family"], texts),
        "skip_cache": st.booleans(),
        "capture": st.fixed_dictionaries({}, optional=choices),
    },
)
requests = st.builds(lambda a, b, c: pb.PredictRequest(**a, **b, **c), screens, sparsities, others)


@st.composite
def damaged_messages(draw):
    data = bytearray(draw(requests).SerializeToString())
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(data)


@pytest.fixture(scope="module")
def channel(tiny):
    """Afterwards the server must be as it was."""
    with (
        LocalServer(dataclasses.replace(tiny, cache_mib=8)) as server,
        Client(server.address) as client,
        grpc.insecure_channel(server.address) as channel,
    ):
        [before] = logits(client.predict(QUESTIONS[:1], text=TREE))
        yield channel
        assert logits(client.predict(QUESTIONS[:1], text=TREE))[0] == pytest.approx(
            before, abs=1e-5
        )
        until(
            lambda: not (info := client.server_info()).queue.requests + info.telemetry.subscribers
        )


def assert_clear_refusal(error):
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error.details()
    violations = detail(error, BadRequest).field_violations
    fields = ", ".join(violation.field for violation in violations)
    assert re.fullmatch(r"[a-z_\d\[\]., ]+", fields)
    assert error.details() == f"{fields}: {violations[0].description}"
    assert error.details().isprintable() and len(error.details()) < 300


def is_answered(channel, data):
    try:
        response = pb.PredictResponse.FromString(channel.unary_unary(PREDICT)(data, PATIENCE))
    except grpc.RpcError as error:
        assert_clear_refusal(error)
        return False
    finally:
        assert health(channel) == SERVING
    asked = pb.PredictRequest.FromString(data).questions
    for question, answer in zip(asked, response.answers, strict=True):
        probabilities = answer.probabilities
        assert answer.question_id == question.id
        assert set(probabilities) == {option.id for option in question.options}
        assert math.fsum(probabilities.values()) == pytest.approx(1, abs=1e-12)
        assert min(probabilities.values()) >= 0 and 0 <= answer.confidence <= 1
        assert probabilities[answer.choice] == max(probabilities.values())
    if response.records:
        assert_numbered(response.records)
    return True


@pytest.mark.parametrize(
    "messages",
    [requests.map(pb.PredictRequest.SerializeToString), damaged_messages()],
    ids=["any fields", "damaged bytes"],
)
def test_a_request_is_answered_or_clearly_refused(channel, messages):
    outcomes = []

    @settings(SEEDED, max_examples=200)
    @given(messages)
    def check(data):
        outcomes.append(is_answered(channel, data))

    check()
    assert min(outcomes.count(True), outcomes.count(False)) >= 15, "the test reaches too little"


@settings(SEEDED, max_examples=100)
@given(
    st.fixed_dictionaries(
        {},
        optional=choices
        | {"request_id_prefix": texts, "sample_rate": st.floats() | st.floats(0, 1)},
    )
)
def test_a_subscription_is_live_or_clearly_refused(channel, fields):
    call = DecisionServiceStub(channel).StreamRecords(pb.StreamRecordsRequest(**fields), PATIENCE)
    if "s1-subscribed" in dict(call.initial_metadata()):
        request = pb.PredictRequest(questions=QUESTIONS[1:2], text="x")
        assert is_answered(channel, request.SerializeToString()) and call.cancel()
    else:
        assert_clear_refusal(call.exception())
