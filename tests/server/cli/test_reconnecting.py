"""`s1 watch` and `s1 record` outlast their server, and say what that may have cost."""

import contextlib
import dataclasses
import json
import signal
import time

import pandas as pd
import pyarrow.parquet as pq
import pytest

from s1_client import Client, Record
from s1_engine.runner.model_runner import ModelRunner
from s1_server import Access, cli
from support.outages import Link, free_port, serving_on
from support.processes import running
from support.samples import QUESTIONS, TREE
from support.subscribers import s1
from support.waiting import PATIENCE, until

GAP_WARNING = "Records were missed: there was no stream from the server\n"
UNKNOWN_LOSS = "missed an unknown number in 1 gaps"


def ask(address, request_id):
    with Client(address) as client:
        client.predict(QUESTIONS[:1], text=TREE, request_id=request_id)


def await_loss(process):
    assert process.stderr.readline().endswith("; waiting for the server\n")


def await_return(process):
    assert process.stderr.readline() == "Subscribed again\n"


def rows_in(folder):
    return pq.read_table(folder).to_pylist()


@pytest.mark.slow
def test_a_recording_goes_on_after_a_kill_a_slow_start_and_a_stop(tiny, tmp_path, monkeypatch):
    port, start = free_port(), ModelRunner.start

    def slowly(runner):
        time.sleep(1.5)  # The recorder connects meanwhile, and is refused.
        start(runner)

    with contextlib.ExitStack() as stack:
        with running(dataclasses.replace(tiny, modality="text"), f"--port={port}") as server:
            flags = "--count=6", "--file-seconds=1"
            process = stack.enter_context(s1("record", server.address, tmp_path, *flags))
            ask(server.address, "a")
            until(lambda: len(rows_in(tmp_path)) == 2)
        await_loss(process)
        monkeypatch.setattr(ModelRunner, "start", slowly)
        down = [time.time()]
        with serving_on(port, tiny) as address:
            await_return(process)
            assert process.stderr.readline() == GAP_WARNING
            ask(address, "b")
        await_loss(process)
        until(lambda: len(rows_in(tmp_path)) == 5)  # The open file is finished without a server.
        monkeypatch.setattr(ModelRunner, "start", start)
        down.append(time.time())
        with serving_on(port, tiny) as address:
            await_return(process)
            ask(address, "c")
            assert process.wait(PATIENCE) == 0
        assert process.stderr.read().endswith(" files; missed an unknown number in 2 gaps\n")

    frame = pd.read_parquet(tmp_path).fillna({"request_id": "gap"})
    runs = [list(zip(run.sequence, run.request_id, strict=True)) for _, run in frame.groupby("run")]
    assert runs == [
        [(1, "a"), (2, "a")],
        [(0, "gap"), (1, "b"), (2, "b")],
        [(0, "gap"), (1, "c"), (2, "c")],
    ]
    for index, moment in zip((2, 5), down, strict=True):
        before, gap, after = frame[index - 1 : index + 2].itertuples()
        assert (list(gap.reasons), gap.missed) == (["disconnected"], 0)
        assert before.time <= gap.time and gap.end_time < after.time + pd.Timedelta(seconds=1)
        assert gap.time.timestamp() < moment < gap.end_time.timestamp()
    assert frame.time[2] == frame.time[1]  # A kill may have taken anything after the last record.
    assert frame.time[5] > frame.time[4]


def test_watch_prints_a_gap_and_goes_on(tiny):
    port = free_port()
    with contextlib.ExitStack() as stack:
        with serving_on(port, tiny) as address:
            process = stack.enter_context(s1("watch", address, "--kind=decision", "--count=1"))
        await_loss(process)
        with serving_on(port, tiny):
            await_return(process)
            ask(address, "a")
            gap, decision = map(json.loads, process.stdout)
        assert process.wait(PATIENCE) == 0
    assert (gap["gap"]["reasons"], decision["request_id"]) == (["GAP_REASON_DISCONNECTED"], "a")


@pytest.mark.parametrize("fault", [Link.close, Link.go_silent], ids=["cut", "silent"])
def test_a_signal_while_the_link_is_dead_leaves_a_gap(address, tmp_path, fault):
    with Link(address) as link, s1("record", link.address, tmp_path) as process:
        fault(link)
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 0
        assert process.stderr.read().endswith(f"Wrote 1 records in 1 files; {UNKNOWN_LOSS}\n")
    [gap] = rows_in(tmp_path)
    assert gap["reasons"] == ["disconnected"] and gap["time"] < gap["end_time"]


def test_a_refusal_that_will_not_pass_ends_the_recording(tiny, tmp_path):
    port = free_port()
    with contextlib.ExitStack() as stack:
        with serving_on(port, tiny) as address:
            process = stack.enter_context(s1("record", address, tmp_path))
            ask(address, "a")
        with serving_on(port, tiny, access=Access(predict_tokens=["p"], watch_tokens=["w"])):
            assert process.wait(PATIENCE) == 1
        *_, summary, error = process.stderr.read().splitlines()
    assert summary.endswith(UNKNOWN_LOSS) and error.startswith("s1 record: UNAUTHENTICATED")
    assert sorted(row["kind"] for row in rows_in(tmp_path)) == ["decision", "gap", "step"]


def test_a_server_that_was_never_there_is_not_waited_for(tmp_path, capsys):
    assert cli.main(["record", str(tmp_path), f"--address=127.0.0.1:{free_port()}"]) == 1
    assert capsys.readouterr().err.startswith("s1 record: UNAVAILABLE")


def test_a_lost_replica_is_in_the_summary(address, tmp_path, capsys, monkeypatch):
    gaps = {"missed": 3}, {"reasons": ["GAP_REASON_REPLICA_LOST"]}
    records = [Record(kind="RECORD_KIND_GAP", gap=gap) for gap in gaps]
    monkeypatch.setattr(Client, "stream_records", lambda *_, **__: iter(records))
    assert cli.main(["record", str(tmp_path), f"--address={address}", "--count=2"]) == 0
    assert capsys.readouterr().err.endswith("missed 3, and an unknown number in 1 gaps\n")
