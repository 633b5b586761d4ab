"""A terminal that closes stops the server as SIGTERM does."""

import dataclasses
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from s1_client import Client
from support.calls import NOT_SERVING, health_changes
from support.processes import HOLD_FIRST_REQUEST, running
from support.samples import QUESTIONS, TREE
from support.waiting import PATIENCE


@pytest.mark.slow
def test_the_server_drains_even_if_the_hangup_comes_twice(tiny):
    with (
        ThreadPoolExecutor() as pool,
        running(dataclasses.replace(tiny, modality="text"), prelude=HOLD_FIRST_REQUEST) as process,
        Client(process.address) as client,
        grpc.insecure_channel(process.address) as channel,
    ):
        stream, statuses = client.stream_records("decision"), health_changes(channel)
        call = pool.submit(client.predict, QUESTIONS, text=TREE)
        process.wait_until_held()
        process.send_signal(signal.SIGHUP)
        assert list(statuses) == [NOT_SERVING]
        process.send_signal(signal.SIGHUP)
        process.release()
        assert [record.decision.answers for record in stream] == [call.result().answers]
        assert process.wait(PATIENCE) == 0
