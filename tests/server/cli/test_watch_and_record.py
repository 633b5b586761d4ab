"""`s1 watch` and `s1 record` as processes, against a real server."""

import dataclasses
import json
import os
import pty
import re
import resource
import shutil
import signal
import time
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from s1_client import Client, Record, to_numpy
from s1_server import LocalServer, cli
from s1_server.cli.record.schema import SCHEMA
from s1_server.cli.record.writer import RollingWriter
from support.processes import drawn_on
from support.records import EVERYTHING, modes_before_renaming, of_kind
from support.samples import QUESTIONS, TREE, png, question, tree
from support.subscribers import s1
from support.waiting import PATIENCE, a_while, until

ONE = QUESTIONS[:1]
ALL_KINDS = [f"--kind={kind}" for kind in EVERYTHING]


def test_piped_watch_prints_a_json_record_a_line(client, address):
    with s1("watch", address, "--kind=logit_lens", "--kind=decision", "--layer=4") as process:
        response = client.predict([question("a\nb\x1b", "x", "y")], text=TREE)
        lens, decision = (json.loads(process.stdout.readline()) for _ in range(2))
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=PATIENCE) == ("", "") and process.returncode == 0
    assert (lens["kind"], lens["layer"]) == ("RECORD_KIND_LOGIT_LENS", 4)
    assert (lens["request_id"], lens["question_id"]) == (response.request_id, "a\nb\x1b")
    [answer] = decision["decision"]["answers"]
    assert answer["probabilities"] == dict(response.answers[0].probabilities)


def test_watch_ends_quietly_when_its_reader_does(client, address):
    with s1("watch", address) as process:
        process.stdout.close()
        client.predict(ONE, text=TREE)
        assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")


def test_on_a_terminal_watch_draws_and_users_text_stays_text(client, address, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    ours, theirs = pty.openpty()
    asked = question("Go", "a", "b", id="[red]\x1b[2J")
    with s1(
        "watch", address, *ALL_KINDS, "--kind=attention_map", "--count=19", stdout=theirs
    ) as process:
        os.close(theirs)
        choice = client.predict([asked], text=TREE, request_id="mine").answers[0].choice
        drawn = drawn_on(ours)
        assert process.wait(PATIENCE) == 0
    view = drawn.decode()
    assert r"Lens of mine/[red]\x1b[2J, layers 0 to 4" in view and "\x1b[2J" not in view
    assert all(text in view for text in ("5 logit_lens", "Norm of", "rows in text/", choice))
    assert "layers 2 to 4" in view and "of it goes to the screen" in view


@pytest.mark.parametrize("command", [["watch"], ["record", "unused"]], ids=str)
def test_a_refusal_is_one_line(address, capsys, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind in ("step", "logit_lens"):
        assert cli.main([*command, f"--address={address}", f"--kind={kind}", "--layer=5"]) == 1
    assert capsys.readouterr().err.splitlines() == [
        f"s1 {command[0]}: --layer and --rows need a --kind that is about layers",
        f"s1 {command[0]}: INVALID_ARGUMENT: layers: there is no layer 5; this model has 0 to 4",
    ]
    assert not list(tmp_path.iterdir())


def test_record_refuses_a_folder_that_it_cannot_write(address, capsys, tmp_path):
    (tmp_path / "file").touch()
    assert cli.main(["record", str(tmp_path / "file"), f"--address={address}"]) == 1
    assert "File exists" in capsys.readouterr().err


def test_pandas_and_duckdb_open_what_record_writes(client, address, tmp_path):
    asked = [question("Go", "a", "b", id="007"), question("Stop", "c", id="=1+1\n保存")]
    with s1("record", address, tmp_path, *ALL_KINDS, "--rows=question", "--count=32") as process:
        capture = {"kinds": EVERYTHING, "rows": "question"}
        response = client.predict(asked, image=png(64, 64), request_id="null", capture=capture)
        assert process.wait(PATIENCE) == 0
        assert process.stderr.read() == "Wrote 32 records in 1 files; missed 0\n"

    frame = pd.read_parquet(tmp_path)
    assert frame.sequence.tolist() == list(range(1, 33)) and set(frame.request_id) == {"null"}
    assert frame.time[0].timestamp() == pytest.approx(response.records[0].unix_micros / 1e6, 1e-15)
    rows = frame[frame.kind == "hidden_state"].to_dict("records")
    for row, record in zip(rows, of_kind(response.records, "hidden_state"), strict=True):
        assert (row["question_id"], row["layer"]) == (record.question_id, record.layer)
        assert (row["token_start"], row["token_end"]) == (record.token_start, record.token_end)
        assert np.array_equal(row["values"].reshape(row["shape"]), to_numpy(record.tensor))

    def query(columns, kind):
        files = f"'{tmp_path}/*.parquet'"
        return duckdb.sql(f"SELECT {columns} FROM {files} WHERE kind = '{kind}'").fetchall()

    assert query("layer_type, norm, max_abs, non_finite", "layer_stats")[2] == (
        "attention",
        (stats := of_kind(response.records, "layer_stats")[2].layer_stats).norm,
        stats.max_abs,
        0,
    )
    lenses = of_kind(response.records, "logit_lens")
    assert query("probabilities['o0']", "logit_lens") == [
        (record.logit_lens.probabilities["o0"],) for record in lenses
    ]
    answers = query("unnest(answers, recursive := true)", "decision")
    assert answers == [
        (a.question_id, a.choice, a.confidence, dict(a.probabilities), dict(a.logits))
        for a in response.answers
    ]
    assert query("fingerprint", "decision") == [(response.fingerprint,)]
    vision, decoder = (run.layout for run in response.executions)
    assert query("rows, layout, mode, eager_reason, vision_layouts, layer", "step") == [
        (response.usage.computed_tokens, decoder, "eager", "no_cuda", [vision], None)
    ]


def test_format_version_1_keeps_its_columns(client, address, tmp_path):
    with s1("record", address, tmp_path, "--count=1") as process:
        client.predict(ONE, text=TREE)
        assert process.wait(PATIENCE) == 0
    [path] = tmp_path.iterdir()
    assert pq.read_metadata(path).metadata[b"s1.format_version"] == b"1"
    by_type = {}
    for field in pq.read_schema(path):
        by_type.setdefault(str(field.type).partition("<")[0], []).append(field.name)
    assert {name: " ".join(columns) for name, columns in by_type.items()} == {
        "string": "run kind request_id question_id dtype layer_type layout mode eager_reason model "
        "page_scorer replica fingerprint quantization request",
        "int64": "sequence step non_finite prompt_tokens computed_tokens "
        "missed first_step last_step input_tokens",
        "int32": "layer token_start token_end rows page_budget exact_page_budget "
        "prompt_index image_index",
        "bool": "dense_questions",
        "double": "norm max_abs gpu_ms vision_ms prepare_ms queue_ms model_ms total_ms",
        "timestamp[us, tz=UTC]": "time end_time",
        "list": "shape values request_ids vision_layouts answers reasons char_starts char_ends "
        "answer_types nouls scores elements",
        "map": "probabilities missed_by_kind tags",
    }


def test_maps_and_sparse_decisions_join_a_folder_of_files_without_their_columns(
    client, address, tmp_path
):
    shutil.copytree(Path(__file__).parent / "stored", tmp_path, dirs_exist_ok=True)
    before = pd.read_parquet(tmp_path)
    assert before.shape == (5, 39) and before["values"].dropna().iloc[0].shape == (576,)
    kinds = "--kind=attention_map", "--kind=decision"
    with s1("record", address, tmp_path, *kinds, "--count=3") as process:
        sparsity = {"page_budget": 9, "page_scorer": "quest", "dense_questions": True}
        response = client.predict(
            ONE, text=tree(900), capture={"kinds": "attention_map"}, **sparsity
        )
        assert process.wait(PATIENCE) == 0

    after = pd.read_parquet(tmp_path)
    kept = after[after.run == before.run[0]].reset_index()[before.columns]
    pd.testing.assert_frame_equal(kept, before)
    assert len(duckdb.sql(f"SELECT * FROM '{tmp_path}/*.parquet'").fetchall()) == len(after) == 8
    assert pd.read_parquet(tmp_path, schema=SCHEMA).page_budget.max() == 9
    files = f"read_parquet('{tmp_path}/*.parquet', union_by_name = true)"
    maps = duckdb.sql(
        f"SELECT values, char_starts, char_ends FROM {files} WHERE char_ends NOT NULL"
    )
    assert maps.fetchall() == [
        (to_numpy(r.tensor).tolist(), r.char_starts, r.char_ends) for r in response.records
    ]
    used = duckdb.sql(f"SELECT {', '.join(sparsity)} FROM {files} WHERE kind = 'decision'")
    assert set(used.fetchall()) == {(None, None, None), tuple(sparsity.values())}


def test_a_kill_loses_only_the_open_file_and_a_second_run_adds_to_the_first(
    client, address, tmp_path
):
    def files():
        return sorted(tmp_path.glob("*.parquet"))

    flags = "--kind=hidden_state", "--rows=all", "--file-mib=1", "--file-seconds=3600"
    with s1("record", address, tmp_path, *flags) as process:
        for _ in range(3):
            client.predict(ONE, text=tree(500))
        until(lambda: len(files()) == 2)
        process.kill()
    (tmp_path / ".cut-short.partial").write_bytes(b"PAR1")  # As a kill in mid-write leaves.
    first_run = pd.read_parquet(tmp_path)
    assert first_run.sequence.tolist() == list(range(1, len(first_run) + 1))

    with s1("record", address, tmp_path, "--file-seconds=0.2") as process:
        client.predict(ONE, text=TREE)
        until(lambda: len(pd.read_parquet(tmp_path)) == len(first_run) + 2)  # With no more traffic.
        process.kill()
    assert pd.read_parquet(tmp_path).run.nunique() == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_finishes_the_file(tiny, tmp_path, number):
    settings = dataclasses.replace(tiny, modality="text", telemetry_ring_mib=1)
    flags = "--kind=hidden_state", "--kind=decision", "--rows=all"
    with (
        LocalServer(settings) as server,
        Client(server.address) as client,
        s1("record", server.address, tmp_path, *flags) as process,
    ):
        client.predict(ONE, text=tree(600))
        process.send_signal(number)  # The records are still on their way.
        assert process.wait(PATIENCE) == 0, process.stderr.read()
        assert process.stderr.read().splitlines() == [
            "Records were missed: they passed the server's --telemetry-ring-mib",
            "Wrote 10 records in 1 files; missed 2",
        ]
    *_, gap, decision = pq.read_table(tmp_path).to_pylist()
    assert (gap["missed_by_kind"], gap["reasons"]) == ([("hidden_state", 2)], ["ring_full"])
    assert (gap["request_id"], gap["end_time"], decision["sequence"]) == (None, None, 11)


def test_a_terminal_that_closes_does_not_cost_the_file(client, address, tmp_path):
    ours, theirs = pty.openpty()
    with s1("record", address, tmp_path, stderr=theirs) as process:
        os.close(theirs)
        assert os.read(ours, 9) == b"Recording"
        client.predict(ONE, text=TREE)
        os.close(ours)
        for _ in range(2):
            process.send_signal(signal.SIGHUP)
            time.sleep(0.02)  # Signals that are pending together would count as one.
        assert process.wait(PATIENCE) == 0
    assert pd.read_parquet(tmp_path).kind.tolist() == ["step", "decision"]


def test_a_second_sigterm_does_not_cost_the_file(client, address, tmp_path):
    with s1("record", address, tmp_path) as process:
        client.predict(ONE, text=TREE)
        for _ in range(2):
            process.terminate()
            a_while()
        assert process.wait(PATIENCE) == 0
        assert process.stderr.read().startswith(f"Wrote {len(pd.read_parquet(tmp_path))} records")


def test_under_nohup_a_hangup_is_ignored(client, address, tmp_path):
    with s1("record", address, tmp_path, "--count=2", wrapper=["nohup"]) as process:
        process.send_signal(signal.SIGHUP)
        a_while()
        client.predict(ONE, text=TREE)
        assert process.wait(PATIENCE) == 0
    assert len(pd.read_parquet(tmp_path)) == 2


@pytest.mark.parametrize("flag", ["--file-seconds=0.1", "--count=1"])
def test_a_failed_write_names_its_file_and_is_counted(client, address, tmp_path, flag):
    with s1("record", address, tmp_path, "--kind=decision", flag) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100, 100))  # This is a full disk.
        client.predict(ONE, text=TREE)
        assert process.wait(PATIENCE) == 1
        summary, error = process.stderr.read().splitlines()
    assert summary == "Wrote 0 records in 0 files; missed 1 that could not be written"
    assert re.fullmatch(rf"s1 record: cannot write {tmp_path}/\S+\.parquet: File too large", error)
    assert not list(tmp_path.iterdir())


def test_a_file_is_private_before_it_gets_its_name_and_holds_the_fingerprint(tmp_path, monkeypatch):
    modes, writer = modes_before_renaming(monkeypatch), RollingWriter(tmp_path, 1, 1)
    writer.add(Record(kind="RECORD_KIND_DECISION", decision={"fingerprint": "3f9a"}))
    writer.finish_file()
    assert modes == [0o600] and pd.read_parquet(tmp_path).fingerprint.tolist() == ["3f9a"]
