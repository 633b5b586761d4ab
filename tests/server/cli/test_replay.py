"""An episode goes through `s1 record` and `s1 replay`, against real servers."""

import dataclasses
import json
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from s1_client import Client, Question, Record
from s1_server import LocalServer
from s1_server.cli.record.writer import RollingWriter
from support import checkpoints
from support.evaluations import command, write_lines
from support.records import subscribed, through_decisions
from support.samples import QUESTIONS, TREE, encode, noise, png, tree
from support.subscribers import s1
from support.waiting import PATIENCE

ASKED = [*QUESTIONS, Question(id="late", goal="Is it late?", type="noul")]
SCREEN, PHOTO, PIXELS = png(96, 64), encode(noise(64, 64, 1), "JPEG"), np.asarray(noise(48, 40, 2))
STATES = {
    "tree": {"text": f"{TREE}\u2028é"},
    "json": {"state": {"b": 1.0, "a": [1, None]}, "app": "Mail"},
    "sparse": {"text": tree(900), "page_budget": 6, "dense_questions": False},
    "screen": {"image": SCREEN},
    "again": {"images": {"#1": SCREEN}, "state": {"image": "#1"}},
    "photo": {"image": PHOTO, "capture": {"kinds": ["logit_lens"]}},
    "pixels": {"image": PIXELS},
}
STORED = Path(__file__).parent / "stored"


def play(client):
    def send(id):
        tags = {"episode": "7", "kind": "text" if id in ("tree", "json", "sparse") else "image"}
        return client.predict(ASKED, request_id=id, tags=tags, **STATES[id])

    with ThreadPoolExecutor(4) as pool:
        return dict(zip(STATES, pool.map(send, STATES), strict=True))


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def episode(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("episode") / "audit"
    changes = {"device": request.param, "graph_max_tokens": 512, "cache_mib": 64}
    settings = dataclasses.replace(tiny, record_inputs=True, **changes)
    with LocalServer(settings) as server, Client(server.address) as client:
        with s1("record", server.address, folder, "--kind=request", "--count=14") as process:
            responses = play(client)
            assert process.wait(PATIENCE) == 0
        yield SimpleNamespace(
            folder=folder, settings=settings, address=server.address, client=client, was=responses
        )


@pytest.fixture
def replay(episode, capsys):
    def run(*flags, folder=episode.folder, address=episode.address):
        return command(capsys, "replay", folder, f"--address={address}", *flags)

    return run


def test_against_the_same_weights_nothing_changes(episode, replay):
    with LocalServer(dataclasses.replace(episode.settings, cache_mib=0)) as restarted:
        ended = replay("--json", address=restarted.address)
    found = ended.json
    assert (ended.status, found["requests"], found["answers"], found["changes"]) == (0, 7, 28, [])
    assert found["largest_move"] <= found["tolerance"]
    assert found["tolerance"] == (1e-5 if episode.settings.device == "cpu" else 0)
    assert "as recorded\n0 of 28 answers changed in 7 requests" in replay().out


def test_against_another_adapter_exactly_the_changed_answers_are_found(episode, replay, tmp_path):
    other = checkpoints.copy(episode.settings, tmp_path)
    checkpoints.edit_json(other.adapter / "multimodal/adapter_config.json", lora_alpha=256)
    with LocalServer(other) as server, Client(server.address) as client:
        now = play(client)
        ended, printed = replay("--json", address=server.address), replay(address=server.address)
        only_choices = replay("--json", "--tolerance=1", address=server.address)
        only_texts = replay("--tag=kind=text", address=server.address)

    moves, choices = {}, {}
    for id in ("screen", "again", "photo", "pixels"):  # The adapter for texts is the same.
        for old, new in zip(episode.was[id].answers, now[id].answers, strict=True):
            differences = (abs(p - new.probabilities[o]) for o, p in old.probabilities.items())
            moves[id, old.question_id] = max(differences)
            if old.choice != new.choice:
                choices[id, old.question_id] = old.choice, new.choice
    assert 0 < len(choices) < len(moves)

    def by_answer(changes, value):
        return {(each["request_id"], each["question_id"]): value(each) for each in changes}

    found = by_answer(ended.json["changes"], lambda each: each["move"])
    assert found == pytest.approx(moves, abs=1e-5)
    assert list(found.values()) == sorted(found.values(), reverse=True)
    changes = only_choices.json["changes"]
    assert by_answer(changes, lambda c: (c["before"]["choice"], c["after"]["choice"])) == choices
    assert (ended.status, only_choices.status, only_texts.status) == (1, 1, 0)
    assert f"16 of 28 answers changed in 7 requests, {len(choices)} to another" in printed.out
    assert f"was {episode.was['tree'].fingerprint}" in printed.out


def test_each_image_is_stored_once_and_privately_and_the_folder_still_opens(episode):
    files = list((episode.folder / "_images").iterdir())
    expected = {".png": SCREEN, ".jpeg": PHOTO, ".rgb": PIXELS.tobytes()}
    assert len(files) == 3 and {path.suffix: path.read_bytes() for path in files} == expected
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    frame = pd.read_parquet(episode.folder)
    assert frame.kind.tolist() == ["request", "decision"] * 7
    assert set(frame.fingerprint) == {episode.was["tree"].fingerprint}
    query = f"SELECT request->>'text' FROM '{episode.folder}/*.parquet' WHERE kind = 'request'"
    query += " AND tags['episode'] = '7' AND request_id = 'tree'"
    assert duckdb.sql(query).fetchall() == [(STATES["tree"]["text"],)]


def test_requests_are_selected_by_id_tag_and_confidence(episode, replay, tmp_path):
    def selected(*flags):
        (path := tmp_path / "selected.jsonl").unlink(missing_ok=True)
        assert replay(*flags, f"--write={path}", address="127.0.0.1:1").status == 0
        return {json.loads(line)["request_id"] for line in path.read_bytes().splitlines()}

    lowest = {id: min(a.confidence for a in own.answers) for id, own in episode.was.items()}
    bound = sorted(set(lowest.values()))[3]
    assert selected() == selected("--tag=episode") == set(STATES)
    assert selected("--request-id=tree", "--request-id=photo") == {"tree", "photo"}
    assert selected("--tag=episode=7", "--tag=kind=text") == {"tree", "json", "sparse"}
    assert selected(f"--confidence-below={bound}") == {i for i in STATES if lowest[i] < bound}
    assert (
        "No selected request has the id eert"
        in replay("--request-id=tree", "--request-id=eert").error
    )
    assert replay("--tag=episode=8") == (
        1,
        "",
        "s1 replay: none of the recording's 7 requests is selected\n",
    )


def test_what_it_writes_is_for_predict_explain_and_eval(episode, replay, tmp_path, capsys):
    path, address = tmp_path / "bad.jsonl", f"--address={episode.address}"
    assert replay(f"--write={path}").error == f"Wrote 7 requests to {path}\n"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "exists; remove it" in replay(f"--write={path}").error

    predicted = command(capsys, "predict", f"--requests={path}", address)
    assert predicted.status == 0 and predicted.out.count("\n") == 7
    for response in (json.loads(line)["response"] for line in predicted.out.splitlines()):
        expected = episode.was[response["request_id"]].answers[0].probabilities
        assert response["answers"][0]["probabilities"] == pytest.approx(dict(expected), abs=1e-5)

    assert "has no labelled example" in command(capsys, "eval", path, address).error
    lines = [json.loads(line) for line in path.read_bytes().splitlines()]
    for line in lines:
        line["labels"]["late"] = episode.was[line["request_id"]].answers[-1].choice
    found = command(capsys, "eval", write_lines(path, lines), address, "--json").json
    assert (found["rows"], found["questions"]["late"]["accuracy"]) == (7, 1)

    by_id = {line["request_id"]: line | {"questions": line["questions"][:1]} for line in lines}
    write_lines(path, [by_id["pixels"], {"text": "No question"}, by_id["json"]])
    drawn = command(capsys, "explain", f"--requests={path}", address, f"--output={tmp_path}/a.png")
    assert (drawn.status, drawn.error) == (
        1,
        "line 2: questions: is empty; at least one is needed\n",
    )
    assert {each.name for each in tmp_path.glob("*.png")} == {"a-line1.png", "a-line3.png"}


def test_a_replay_that_is_recorded_is_not_taken_for_the_episode(episode, replay, tmp_path):
    folder = shutil.copytree(episode.folder, tmp_path / "audit")
    with s1("record", episode.address, folder, "--kind=request", "--count=14") as process:
        assert replay(folder=folder).status == process.wait(PATIENCE) == 0
    for flags, count in (([], 7), (["--request-id=tree"], 1), (["--tag=replay_of=tree"], 1)):
        assert replay("--json", *flags, folder=folder).json["requests"] == count


def test_explain_does_not_draw_over_a_recorded_screenshot(episode, replay, tmp_path, capsys):
    [stored] = shutil.copytree(episode.folder, tmp_path / "audit").glob("_images/*.png")
    line = {"image_file": str(stored), "questions": [{"id": "q", "options": [{"id": "a"}]}]}
    flags = f"--requests={write_lines(tmp_path / 'a', [line])}", f"--address={episode.address}"
    ended = command(capsys, "explain", *flags, f"--output={stored}")
    assert "is the screenshot itself" in ended.error and stored.read_bytes() == SCREEN


def test_a_write_that_fails_leaves_no_file(episode, replay, tmp_path):
    folder = shutil.copytree(episode.folder, tmp_path / "audit")
    (folder / "last.parquet").write_bytes(b"PAR1")
    assert replay(f"--write={tmp_path}/a", folder=folder).status == 1
    assert not (tmp_path / "a").exists()


def test_a_missing_image_fails_its_requests_alone(episode, replay, tmp_path):
    folder = shutil.copytree(episode.folder, tmp_path / "moved")
    next(folder.glob("_images/*.png")).unlink()
    ended = replay("--json", folder=folder)
    assert (ended.status, ended.json["requests"], ended.json["changes"]) == (1, 5, [])
    assert {each["request_id"] for each in ended.json["failed"]} == {"screen", "again"}


def test_requests_of_one_id_keep_their_own_decisions_and_losses_are_said(episode, replay, tmp_path):
    with subscribed(episode.client, ["request", "decision"]) as stream:
        for text in "abcd":
            episode.client.predict(QUESTIONS[:1], text=text, request_id="step")
        records = through_decisions(stream, 4)
    gap = {"missed": 2, "missed_by_kind": {"request": 1, "decision": 1}}
    records[3:5] = [Record(kind="RECORD_KIND_GAP", gap=gap)]  # So b is beside the decision of c.
    writer = RollingWriter(tmp_path, 1, 1)
    for record in records:
        writer.add(record)
        writer.finish_file()
    ended = replay("--json", folder=tmp_path)
    assert (ended.status, ended.json["requests"]) == (0, 2)
    assert ended.error.splitlines() == [
        "The recording has 1 decisions without their requests",
        "The recording has 1 gaps, in which requests may have been missed",
        "Left out 1 requests that have no decision to compare with",
    ]


def test_a_recording_of_an_earlier_release_opens_alone_and_beside_new_files(
    episode, replay, tmp_path
):
    ended = replay(folder=STORED)
    assert (
        ended.status == 1 and "has no requests; they take `s1 serve --record-inputs`" in ended.error
    )
    for source in (STORED, episode.folder):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    ended = replay("--json", folder=tmp_path)
    assert (ended.status, ended.json["requests"]) == (0, 7)
    assert ended.error == "The recording has 1 decisions without their requests\n"
    before = pd.read_parquet(STORED)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path).head(len(before)), before)


def test_what_is_no_recording_is_refused_by_name(replay, tmp_path):
    path, table = tmp_path / "a.parquet", pa.table({"kind": ["request"]})
    assert "holds no recording" in replay(folder=tmp_path).error
    pq.write_table(table, path)
    assert f"{path} was not written by `s1 record`" in replay(folder=tmp_path).error
    pq.write_table(table.replace_schema_metadata({"s1.format_version": "2"}), path)
    assert f"{path} is of a later release" in replay(folder=tmp_path).error
    path.write_bytes(b"PAR1")
    assert f"cannot read {path}" in replay(folder=tmp_path).error
