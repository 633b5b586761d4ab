"""Whatever goes wrong, the log holds nothing that a client sent."""

import re

import grpc
import pytest

from s1_client import Client
from support.calls import PREDICT, refused
from support.processes import running
from support.samples import png, question

SECRET, TOKEN = "swordfish", "token-1f2e3d"
FORGED = f"{SECRET}\n2031-01-01 00:00:00,000 CRITICAL forged: \x1b[2J\x9b"

# Each fault quotes all that its function was given, when the request is named for it.
FAULTS = """
import logging
from s1_engine import engine
from s1_engine.runner.model_runner import ModelRunner
from s1_engine.preprocessing import Preprocessor
from s1_engine.observing.batches import LayerBatch
build, now = Preprocessor.build, {}
def noting(builder, request):
    now["request"] = request
    if request.id == "library":
        logging.getLogger("library").error("one\\n2031-01-01 two\\r\\x1b[2J")
    return build(builder, request)
Preprocessor.build = noting
def plant(owner, name):
    function = getattr(owner, name)
    def faulty(*arguments):
        if now["request"].id == name:
            raise KeyError(now["request"], arguments)
        return function(*arguments)
    setattr(owner, name, faulty)
plant(ModelRunner, "run"), plant(engine, "write_answer")
plant(LayerBatch, "fill"), plant(Preprocessor, "characters")
"""


@pytest.mark.slow
def test_faults_are_logged_without_screens_text_or_tokens(tiny):
    asked, image = [question(FORGED, FORGED)], png(40, 40) + SECRET.encode()
    fields = {"app": FORGED, "capture": {"kinds": ["logit_lens", "attention_map"]}}
    with (
        running(tiny, prelude=FAULTS, S1_PREDICT_TOKENS=TOKEN) as process,
        Client(process.address, token=TOKEN) as client,
        grpc.insecure_channel(process.address) as channel,
    ):
        for name in ("run", "write_answer", "fill"):
            for screen in ({"text": FORGED}, {"image": image}):
                error = refused(client.predict, asked, request_id=name, **screen, **fields)
                assert error.code() == grpc.StatusCode.INTERNAL
                assert error.details().endswith("KeyError")
        for name in ("characters", "library", FORGED):
            client.predict(asked, text=FORGED, request_id=name, **fields)
        refused(client.predict, asked * 2, text=FORGED)
        refused(client.predict, asked, image=image[:200] + FORGED.encode())
        for token in (TOKEN, SECRET):
            metadata = [("authorization", f"Bearer {token}"), ("note", SECRET)]
            refused(channel.unary_unary(PREDICT), FORGED.encode(), metadata=metadata)
            refused(channel.unary_unary(f"/{SECRET}/{SECRET}"), b"", metadata=metadata)
        process.terminate()
        assert process.wait() == 0
        log = process.log()

    for what in ("a step failed", "a request failed", "streams are ended", "want of offsets"):
        assert f"{what}: KeyError\n" in log
    assert "in faulty" in log, "the traceback's frames are kept"
    assert not re.search(f"{SECRET}|{TOKEN}|PNG|tokens=|pixels=", log)
    assert all(line.isprintable() and not line.startswith("2031") for line in log.split("\n"))
