"""The HTTP API that Cua-S1's users call today, on the gRPC service's engine, queue and limits."""

import base64
import contextlib
import dataclasses
import gzip
import json
import signal
import socket
import ssl
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from s1_client import Client, Option, Question
from s1_engine import LoadError, Settings
from s1_engine.runner.model_runner import ModelRunner
from s1_server import Access, LocalServer, service
from support.calls import refused
from support.http_calls import Scrape, ask, body, fetch, screenshot
from support.processes import HOLD_FIRST_REQUEST, running
from support.samples import QUESTIONS, TREE, encode, noise, png, question, tree
from support.waiting import PATIENCE, blocked, until

ONE = QUESTIONS[:1]
LIMITS = {
    "max_message_bytes": 200_000,
    "max_text_bytes": 5_000,
    "max_prompt_tokens": 1_000,
    "max_questions": 4,
    "max_sent_pixels": 1_000_000,
    "max_queued_requests": 2,
}


@pytest.fixture(scope="module")
def server(tiny):
    with LocalServer(dataclasses.replace(tiny, **LIMITS), http_port=0) as server:
        yield server


@pytest.fixture(scope="module")
def url(server):
    return server.http_url


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address, retry=False) as client:
        yield client


def asking(**changes):
    """A body of one question, with `...` for a key that it lacks."""
    asked = {"type": "choice", "instructions": "Go", "criteria": {"a": "A", "b": "B"}} | changes
    return body() | {"questions": {"q": {k: v for k, v in asked.items() if v is not ...}}}


def probabilities(reply):
    assert reply.status == 200, reply.data
    return [answer["probabilities"] for answer in reply.json["answers"].values()]


@contextlib.contextmanager
def connected(url):
    parts = urllib.parse.urlsplit(url)
    with socket.create_connection((parts.hostname, parts.port), PATIENCE) as connection:
        yield connection


def head(length):
    return b"POST /v1/systemone HTTP/1.1\r\nHost: s1\r\nContent-Length: %d\r\n\r\n" % length


@pytest.mark.parametrize("format", [None, "png", "jpeg"])
def test_answers_are_transformers_own_in_todays_form(url, client, stock, format):
    screen = {"image": encode(noise(90, 70), format)} if format else {"text": TREE}
    reply = ask(url, body(screenshot(screen["image"], format) if format else TREE, QUESTIONS))
    over_grpc = client.predict(QUESTIONS, **screen)
    assert reply.status == 200 and reply.json == {
        "model": "adapters:multimodal" if format else "adapters:text",
        "answers": {
            answer.question_id: {
                "type": "choice",
                "choice": answer.choice,
                "probabilities": dict(answer.probabilities),
                "confidence": answer.confidence,
            }
            for answer in over_grpc.answers
        },
        "usage": {"input_tokens": over_grpc.usage.prompt_tokens, "output_tokens": 0},
    }
    assert list(reply.json["answers"]) == [asked.id for asked in QUESTIONS]
    for asked, ours in zip(QUESTIONS, probabilities(reply), strict=True):
        assert list(ours) == [option.id for option in asked.options]
        expected = torch.as_tensor(stock.logits(asked, **screen)).softmax(0).tolist()
        assert list(ours.values()) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("state", "text"),
    [
        ({"b": [1, 2.5, None], "a": "é\n😀"}, '{"b": [1, 2.5, null], "a": "é\\n😀"}'),
        ([True, {}], "[true, {}]"),
        ({"image": "logo"}, '{"image": "logo"}'),
        (
            {"image": "data:image/png;base64,", "a": 1},
            '{"image": "data:image/png;base64,", "a": 1}',
        ),
    ],
)
def test_objects_and_arrays_are_written_as_python_writes_them(url, client, state, text):
    criteria = {"x": {"role": "bouton é"}, "the key": None, "z": []}
    sent = body(state) | {
        "questions": {
            "a": {"type": "choice", "instructions": ["Gö", 1], "criteria": criteria},
            "b": {"type": "choice", "instructions": None, "criteria": criteria},
        }
    }
    labels = {"x": '{"role": "bouton é"}', "the key": "the key", "z": "[]"}
    options = [Option(id=key, label=label) for key, label in labels.items()]
    spelled = [
        Question(id="a", goal='["Gö", 1]', options=options),
        Question(id="b", options=options),
    ]
    expected = [dict(answer.probabilities) for answer in client.predict(spelled, text=text).answers]
    assert probabilities(ask(url, sent)) == expected


def with_state(spelling):
    return json.dumps(body("HERE")).encode().replace(b'"HERE"', spelling)


MANY = [question(f"Goal {number}", "Yes") for number in range(5)]
REFUSALS = [
    (400, "not valid JSON", b""),
    (400, "not valid JSON", b'{"model": '),
    (400, "not valid JSON", json.dumps(body()).encode() + b"{}"),
    (400, "not UTF-8", with_state(b'"\xff"')),
    (400, "not UTF-8", json.dumps(body()).encode("utf-16")),
    (400, "not UTF-8", with_state(b'"\xed\xa0\x80"')),
    (400, "must be a JSON object", b"[]"),
    (400, "the key 'a' twice", with_state(b'{"a": 1, "b": 2, "a": 1}')),
    (400, "NaN is not a finite", with_state(b"[NaN]")),
    (400, "Infinity is not a finite", with_state(b"[-Infinity]")),
    (400, "1e999 is not a finite", with_state(b"[1e999]")),
    (400, "is not a finite", with_state(b"[" + b"9" * 5000 + b"]")),
    (400, "lone surrogate", with_state(rb'"\ud800"')),
    (400, "lone surrogate", with_state(rb'{"\uDC00": 1}')),
    (400, "nested too deeply", with_state(b"[" * 300 + b"]" * 300)),
    (400, "nested too deeply", with_state(b"[" * 5000 + b"]" * 5000)),
    (413, "max_message_bytes", body("x" * 200_000)),
    (413, "max_text_bytes", body("x" * 5_001)),
    (413, "body: has at least", with_state(b"[" + b"{}," * 50_000 + b"{}]")),
    (
        413,
        "body: has at least",
        with_state(rb'["\\", "\"", ' + b"0.1234567890123," * 9_000 + b"1]"),
    ),
    (413, "body: has at least", with_state(b"[" + b'"",' * 50_000 + b'""]')),
    (422, 'must be "cua-s1-4b-0.2" or "adapters"', body(model="gpt")),
    (422, "model: must be", body(model="smolvlm")),
    (422, "model: must be", body(model=None)),
    (422, "model: must be", body(model=["cua-s1-4b-0.2"])),
    (422, 'questions[0].type: must be "choice"', asking(type="score")),
    (422, 'questions[0].type: must be "choice"', asking(type=...)),
    (422, "questions[0].instructions: is missing", asking(instructions=...)),
    *((422, "state: is missing or empty", body(state)) for state in ("", {}, [], None)),
    *((422, "state: must be a string", body(state)) for state in (0, 1.5, True, False)),
    *((422, "instructions: must be a string", asking(instructions=v)) for v in (0, True)),
    *((422, "criteria[0]: must be a string", asking(criteria={"a": v})) for v in (0, False)),
    (422, "questions: is empty", body(questions=[])),
    (422, "questions: must be an object", body() | {"questions": []}),
    (422, "questions[0]: must be an object", body() | {"questions": {"q": "Go"}}),
    (422, "questions[0].criteria: is empty", asking(criteria={})),
    (422, "questions[0].criteria: must be an object", asking(criteria=["a"])),
    (422, "questions[0].criteria[0]'s key: is empty", asking(criteria={"": "None"})),
    (422, "has 27 entries; the limit is 26", asking(criteria=dict.fromkeys(map(str, range(27))))),
    (422, "max_questions", body(questions=MANY)),
    (422, "max_prompt_tokens", body(tree(2000))),
    (422, "max_sent_pixels", body(screenshot(encode(noise(1, 1).resize((1001, 1000)))))),
    (422, "state.image: is not base64", body({"image": "data:image/png;base64,é"})),
    (422, "state.image: is not base64", body({"image": "data:image/png;base64,a*bc"})),
    (422, "state.image: is empty", body({"image": "data:image/png;base64,"})),
    (422, "state.image: must start like", body({"image": "data:text/plain,x"})),
    (422, "state.image: must start like", body({"image": base64.b64encode(png(9, 9)).decode()})),
    (422, "state.image: ", body(screenshot(png(90, 70)[:500]))),
]


@pytest.mark.parametrize(("status", "cause", "sent"), REFUSALS, ids=range(len(REFUSALS)))
def test_a_refusal_has_todays_status_and_names_its_cause(url, status, cause, sent, caplog):
    reply = ask(url, sent)
    assert (reply.status, list(reply.json)) == (status, ["detail"])
    assert cause in reply.json["detail"] and not caplog.text


def test_what_only_looks_wrong_is_answered(url):
    plain = probabilities(ask(url, body("\\ud800 😀")))
    data = json.dumps(body("\\ud800 😀", unknown=1)).encode()
    for sent, headers in [
        (b"\xef\xbb\xbf" + data, {}),
        (gzip.compress(data), {"Content_Encoding": "gzip"}),
        (iter([data[:9], data[9:]]), {}),  # In chunks, with no length.
        (data, {"Expect": "100-continue"}),
    ]:
        assert probabilities(ask(url, sent, **headers)) == plain
    # Neither blanks between values nor what a string holds count against a large body.
    padded = json.dumps(body({"a": ['\\",{[' * 50]}), indent=4_000).encode()
    assert len(padded) > 1 << 17 and ask(url, padded).status == 200
    wrapped = {"image": f"data:image/png;base64,{base64.encodebytes(png(200, 200)).decode()}"}
    unwrapped = screenshot(png(200, 200))
    assert probabilities(ask(url, body(wrapped))) == probabilities(ask(url, body(unwrapped)))
    for name in ("adapters", "adapters:text"):
        assert ask(url, body(model=name)).status == 200


def test_a_body_is_bounded_as_it_arrives_and_as_it_inflates(url):
    assert ask(url, iter([b" " * 150_000] * 2)).status == 413
    assert ask(url, gzip.compress(b" " * 50_000_000), Content_Encoding="gzip").status == 413
    assert ask(url, b"not gzip", Content_Encoding="gzip").status == 400
    with connected(url) as connection:
        connection.sendall(head(10**12))
        assert connection.recv(12) == b"HTTP/1.1 413"


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(["model", "state", "questions", "type", "instructions", "criteria"]), JSON)
def test_any_value_anywhere_is_answered_or_refused(url, key, value):
    reply = ask(url, body() | {key: value} if key in body() else asking(**{key: value}))
    assert reply.status in (200, 400, 422) and ("detail" in reply.json) == (reply.status != 200)


def test_other_routes_are_refused_in_the_same_form(url):
    assert fetch(f"{url}/health").json == {"status": "ready"}
    assert fetch(f"{url}/v2").json == {"detail": "Not Found"}
    wrong = fetch(f"{url}/v1/systemone")
    assert (wrong.status, wrong.headers["Allow"], list(wrong.json)) == (405, "POST", ["detail"])


def test_both_transports_share_one_queue(url, client, monkeypatch):
    _, release = blocked(monkeypatch, ModelRunner, "run")
    with ThreadPoolExecutor() as pool:
        try:
            held = pool.submit(ask, url, body()), pool.submit(client.predict, ONE, text=TREE)
            until(lambda: client.server_info().queue.requests == 2)
            busy = ask(url, body())
            assert busy.status == 503 and int(busy.headers["Retry-After"]) >= 1
            assert "max_queued_requests" in busy.json["detail"]
            full = refused(client.predict, ONE, text=TREE)
            assert full.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert fetch(f"{url}/health").status == 200
            assert Scrape(url)("s1_queue_requests") == 2
        finally:
            release.set()
    assert held[0].result().status == 200 and held[1].result().answers


@pytest.mark.parametrize("missing_bytes", [0, 1])
def test_a_client_that_leaves_leaves_the_queue(url, client, monkeypatch, caplog, missing_bytes):
    _, release = blocked(monkeypatch, ModelRunner, "run")
    data = json.dumps(body()).encode()
    try:
        with connected(url) as connection:
            connection.sendall(head(len(data) + missing_bytes) + data)
            until(lambda: client.server_info().queue.requests == 1)
        until(lambda: client.server_info().queue.requests == 0)
    finally:
        release.set()
    assert ask(url, body()).status == 200 and not caplog.text


def test_a_body_that_never_arrives_times_out(url, monkeypatch):
    monkeypatch.setattr(service, "UPLOAD_SECONDS", 0.1)
    with connected(url) as connection:
        connection.sendall(head(10))
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_neither_a_fault_nor_broken_http_is_quoted(url, monkeypatch, caplog):
    with connected(url) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nAuthorization: Bearer s3cret\x00\r\n\r\n")
        assert b" 400 " in connection.recv(20)
    monkeypatch.setattr(ModelRunner, "run", lambda *_: {}["s3cret"])
    reply = ask(url, body())
    assert (reply.status, reply.json) == (500, {"detail": "KeyError"})
    assert "s3cret" not in "".join(line for line in caplog.text.split("\n") if "lambda" not in line)


def test_tokens_hold_over_http_and_name_the_same_tenants(tiny):
    access = Access(predict_tokens=["ann", "bob"], watch_tokens=["watcher"])
    with LocalServer(dataclasses.replace(tiny, cache_mib=64), access=access, http_port=0) as server:
        url = server.http_url
        statuses = {t: ask(url, body(), token=t).status for t in (None, "é", "watcher", "ann")}
        assert statuses == {None: 401, "é": 401, "watcher": 403, "ann": 200}
        assert ask(url, body()).headers["WWW-Authenticate"] == "Bearer"
        assert (fetch(f"{url}/health").status, fetch(f"{url}/metrics").status) == (200, 401)
        for token, hits in (("bob", 0), ("ann", 1)):
            with Client(server.address, token=token) as client:
                client.predict(ONE, text=TREE)
            assert Scrape(url, token="watcher")("s1_cache_hits_total") == hits


def test_mutual_tls_holds_over_http_and_names_the_same_tenants(tiny, pki):
    def holding(holder):
        context = ssl.create_default_context(cafile=pki.ca)
        if holder:
            context.load_cert_chain(holder["tls_cert"], holder["tls_key"])
        return context

    access = Access(**pki.server, tls_client_ca=pki.ca)
    with LocalServer(dataclasses.replace(tiny, cache_mib=64), access=access, http_port=0) as server:
        url = server.http_url
        assert url.startswith("https://") and ask(url, body(), tls=holding(pki.ann)).status == 200
        for holder in (None, pki.stranger, pki.expired):
            with pytest.raises(OSError):
                fetch(f"{url}/health", tls=holding(holder))
        with pytest.raises(OSError):
            fetch(f"{url.replace('https', 'http')}/health")
        for holder, hits in ((pki.bob, 0), (pki.ann, 1)):
            with Client(server.address, tls_ca=pki.ca, **holder) as client:
                client.predict(ONE, text=TREE)
                assert client.server_info().cache.hits == hits


def test_a_taken_port_is_found_before_anything_is_loaded(url):
    port = urllib.parse.urlsplit(url).port
    with pytest.raises(LoadError, match=f"cannot listen on 127.0.0.1:{port}: Address already"):
        LocalServer(Settings(model="./none"), http_port=port).__enter__()


def test_sigterm_finishes_the_request_in_flight_and_refuses_others(tiny):
    with (
        running(tiny, "--http-port=0", prelude=HOLD_FIRST_REQUEST) as process,
        ThreadPoolExecutor() as pool,
        connected(process.http_url),  # An idle connection holds nothing up.
    ):
        url = process.http_url
        held = pool.submit(ask, url, body())
        process.wait_until_held()
        process.send_signal(signal.SIGTERM)
        until(lambda: fetch(f"{url}/health").status == 503)
        assert ask(url, body()).json == {"detail": "the server is stopping"}
        assert Scrape(url)("s1_engines") == 0
        process.release()
        assert held.result().status == 200
        assert process.wait(PATIENCE) == 0 and process.log() == ""


@pytest.mark.slow
def test_another_family_does_not_pass_for_cua_s1():
    with LocalServer(Settings(model="smolvlm", modality="text", device="cpu"), http_port=0) as s:
        assert 'must be "smolvlm"' in ask(s.http_url, body()).json["detail"]
        reply = ask(s.http_url, body(model="smolvlm"))
    assert reply.json["model"] == "HuggingFaceTB/SmolVLM-256M-Instruct:text"
