"""Calls as any HTTP client makes them."""

import base64
import json
import urllib.error
import urllib.request
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from support.samples import QUESTIONS, TREE
from support.waiting import PATIENCE


class Reply(NamedTuple):
    status: int
    headers: dict
    data: bytes

    @property
    def json(self):
        assert self.headers["Content-Type"] == "application/json"
        return json.loads(self.data)

    @property
    def cause(self):
        """An error's place and message, as TypeSafe's SDKs join them."""
        [detail] = self.json.values()
        if self.status != 422:
            assert detail.keys() == {"error_type", "message"}
            return detail["message"]
        [entry] = detail
        assert entry.keys() == {"loc", "msg", "type"} and entry["loc"][0] == "body"
        return f"{'.'.join(map(str, entry['loc'][1:]))}: {entry['msg']}"


def fetch(url, data=None, token=None, tls=None, **headers):
    """A POST if there is data."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    direct = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    request = urllib.request.Request(url, data, headers)
    try:
        reply = urllib.request.build_opener(*direct).open(request, timeout=PATIENCE)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return Reply(reply.status, reply.headers, reply.read())


def body(state=TREE, questions=QUESTIONS[:1], **changes):
    named = {
        question.id: {
            "type": "choice",
            "instructions": question.goal,
            "criteria": {option.id: option.label for option in question.options},
        }
        for question in questions
    }
    return {"model": "cua-s1-4b-0.2", "state": state, "questions": named} | changes


def ask(url, sent, **options):
    data = json.dumps(sent).encode() if isinstance(sent, dict) else sent
    return fetch(f"{url}/v1/systemone", data, **options)


def screenshot(file, format="png"):
    return {"image": f"data:image/{format};base64,{base64.b64encode(file).decode()}"}


def as_multipart(parts, boundary="frontier"):
    """Gives the body of (name, bytes) pairs, and its header."""
    opening = '--{}\r\nContent-Disposition: form-data; name="{}"\r\n\r\n'
    data = b"".join(opening.format(boundary, name).encode() + own + b"\r\n" for name, own in parts)
    kind = f"multipart/form-data; boundary={boundary}"
    return data + f"--{boundary}--\r\n".encode(), {"Content_Type": kind}


def probabilities(reply):
    assert reply.status == 200, reply.data
    return [answer["probabilities"] for answer in reply.json["answers"].values()]


class Scrape:
    def __init__(self, url, **options):
        reply = fetch(f"{url}/metrics", **options)
        assert reply.status == 200 and reply.headers["Content-Type"].startswith("text/plain")
        self.text = reply.data.decode()
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels. There must be one."""
        found = [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, (name, labels)
        return sum(sample.value for sample in found)
