"""Seeded, arbitrary HTTP bodies get an answer or a refusal in the API's shape, and never a 5xx."""

import base64
import json
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from s1_server import LocalServer
from support.http_calls import as_multipart, ask, screenshot
from support.samples import png

SEEDED = settings(
    max_examples=300, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
FILE = png(20, 20)
BARE = base64.b64encode(FILE).decode()
KEYS = "model state questions images assets type instructions criteria image part true skip_cache"
words = st.sampled_from([*KEYS.split(), "<a>", "<b>", "noul", "score", "choice", "", BARE])
texts = words | st.text(st.characters(), max_size=6)
anything = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=9) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=10,
)


def good_body(asset):
    return {
        "model": "jev-latest",
        "state": {"photo": "<a>", "rows": [1, 2]},
        "questions": {
            "c": {"type": "choice", "instructions": "<a>?", "criteria": {"a": "A", "b": None}},
            "n": {"type": "noul", "instructions": "Yes?", "criteria": {"true": "So"}},
            "s": {"type": "score", "criteria": ["Low", "High"]},
        },
        "images": [screenshot(FILE)["image"]],
        "assets": {"<a>": asset},
    }


def places(value):
    """Yields each container and key within a value."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@st.composite
def changed(draw, asset):
    """A good body, with up to three of its values replaced, removed or added to."""
    body = good_body(dict(asset))
    for _ in range(draw(st.integers(0, 3))):
        holder, key = draw(st.sampled_from(list(places(body))))
        change = draw(st.sampled_from(["replace", "replace", "remove", "add"]))
        if change == "remove":
            del holder[key]
        else:
            is_new = change == "add" and isinstance(holder, dict)
            holder[draw(texts) if is_new else key] = draw(anything)
    return json.dumps(body).encode()


@st.composite
def damaged(draw, bodies):
    data, headers = draw(bodies)
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=3)) + data[
        start + draw(st.integers(0, 3)) :
    ], headers


@st.composite
def multipart_bodies(draw):
    parts = [("request", draw(changed({"part": "a"}))), ("a", FILE)]
    if draw(st.integers(0, 3)) == 3:
        names = st.sampled_from(["request", "a", "", "é", 'x"; filename="y'])
        others = st.lists(st.tuples(names, st.binary() | st.just(FILE)), max_size=2)
        parts = draw(st.permutations(parts + draw(others)))[draw(st.integers(0, 1)) :]
    data, headers = as_multipart(parts)
    if draw(st.integers(0, 9)) == 9:
        printable = st.text(
            st.characters(max_codepoint=255, exclude_categories=["Cc"]), max_size=12
        )
        options = draw(st.sampled_from(["{}", "boundary={}", 'boundary="{}"'])).format(
            draw(printable)
        )
        headers = {"Content_Type": f"multipart/form-data; {options}"}
    return data, headers


json_bodies = st.tuples(changed({"data_base64": BARE}), st.just({}))
any_json = st.tuples(anything.map(lambda value: json.dumps(value).encode()), st.just({}))
BODIES = {
    "JSON": json_bodies | json_bodies | damaged(json_bodies) | any_json,
    "multipart": multipart_bodies() | damaged(multipart_bodies()),
}


@pytest.fixture(scope="module")
def url(decider):
    with LocalServer(decider, http_port=0) as server:
        yield server.http_url


@pytest.mark.parametrize("kind", BODIES)
def test_a_body_is_answered_or_clearly_refused(url, kind, caplog):
    statuses = Counter()

    @SEEDED
    @given(BODIES[kind])
    def check(sent):
        data, headers = sent
        reply = ask(url, data, **headers)
        statuses[reply.status] += 1
        assert reply.status in (200, 400, 422), reply.data
        assert reply.json["answers"] if reply.status == 200 else reply.cause

    check()
    assert min(statuses[200], statuses[422]) >= 15 and statuses[400], "the test reaches too little"
    assert not caplog.text
