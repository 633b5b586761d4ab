"""`s1 predict --requests`: an outcome for each line, in order, whatever the other lines hold."""

import asyncio
import base64
import contextlib
import dataclasses
import json
import os
import pty
import select
import signal
import subprocess
import sys
import termios
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from s1_client import Client
from s1_engine.core.errors import Overloaded
from s1_engine.engine import Engine
from s1_server import LocalServer, cli
from support.outages import Link, free_port, serving_on
from support.processes import drawn_on
from support.samples import TREE, logits, noise, png, tree
from support.waiting import PATIENCE, a_while, until

ASKED = [{"id": "q", "goal": "Go on", "options": [{"id": "yes"}, {"id": "no"}]}]


def line(**fields):
    return json.dumps({"questions": ASKED} | fields, ensure_ascii=False)


def named(*request_ids):
    return [line(text="x", request_id=request_id) for request_id in request_ids]


def ids_of(outcomes):
    return [outcome["response"]["request_id"] for outcome in outcomes]


def assert_answers(outcome, expected):
    [answer] = outcome["response"]["answers"]
    assert answer["logits"] == pytest.approx(logits(expected)[0], abs=1e-5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "requests.jsonl"


@pytest.fixture
def predict(address, path, capsys):
    """Takes lines or a file's bytes. Gives the status, the outcomes and standard error."""

    def run(content, *flags):
        path.write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        status = cli.main(["predict", f"--address={address}", f"--requests={path}", *flags])
        out, error = capsys.readouterr()
        assert out.replace("\n", "").isprintable()
        return status, list(map(json.loads, out.splitlines())), error

    return run


@dataclasses.dataclass
class Gate:
    arrived: list = dataclasses.field(default_factory=list)
    answered: list = dataclasses.field(default_factory=list)
    opened: threading.Event = dataclasses.field(default_factory=threading.Event)


@pytest.fixture
def gate(monkeypatch):
    """Keeps the requests whose id starts with "held" from the engine until it is opened."""
    gate, predict = Gate(), Engine.predict

    async def gated(engine, request):
        gate.arrived.append(request.id)
        while request.id.startswith("held") and not gate.opened.is_set():
            await asyncio.sleep(0.002)
        prediction = await predict(engine, request)
        gate.answered.append(request.id)
        return prediction

    monkeypatch.setattr(Engine, "predict", gated)
    yield gate
    gate.opened.set()


@contextlib.contextmanager
def behind(gate, predict, *arguments):
    """Gives the future of a run, and opens the gate on leaving."""
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(predict, *arguments)
        finally:
            gate.opened.set()


@contextlib.contextmanager
def started(address, requests="/dev/stdin", *flags, **keywords):
    command = [sys.executable, "-P", "-m", "s1_server", "predict", f"--address={address}"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command += [f"--requests={requests}", *flags]
    with subprocess.Popen(command, text=True, **pipes | keywords) as process:
        try:
            yield process
        finally:
            process.kill()


def feed(process, lines):
    print(*lines, sep="\n", file=process.stdin, flush=True)


def next_outcome(process):
    assert select.select([process.stdout], [], [], PATIENCE)[0]
    return json.loads(process.stdout.readline())


def test_every_way_to_give_a_screen_gets_the_clients_answer(predict, client, tmp_path):
    image, pixels, text = png(40, 30), noise(40, 30).tobytes(), f"{TREE}\u2028\x85é"
    (tmp_path / "screens").mkdir()
    (tmp_path / "screens/é.png").write_bytes(image)
    (tmp_path / "tree.txt").write_text(text, "utf-16", newline="\r\n")
    images = [
        line(image=base64.b64encode(image).decode()),
        line(image=base64.urlsafe_b64encode(image).decode().rstrip("=")),
        line(image=base64.b64encode(pixels).decode(), rgbSize={"width": 40, "height": 30}),
        line(image_file="screens/é.png", text=None),
        line(imageFile=str(tmp_path / "screens/é.png")),
        line(state={"image": "#1"}, images=[{"file": "screens/é.png", "reference": "#1"}]),
    ]
    status, outcomes, error = predict(
        [*images, "", " \t", line(text=text), line(text_file="tree.txt")]
    )
    assert [outcome["line"] for outcome in outcomes] == [1, 2, 3, 4, 5, 6, 9, 10]
    expected = [client.predict(ASKED, image=image)] * 6 + [client.predict(ASKED, text=text)] * 2
    for outcome, response in zip(outcomes, expected, strict=True):
        assert_answers(outcome, response)
    assert status == 0 and error.startswith("8 answered and 0 failed") and error.count("\n") == 1


def test_order_is_kept_when_later_lines_finish_first(predict, gate):
    request_ids = ["held", "b", "c", "d"]
    with behind(gate, predict, named(*request_ids), "--concurrency=2") as run:
        until(lambda: len(gate.answered) == 3)
    assert gate.answered == ["b", "c", "d", "held"]
    assert ids_of(run.result()[1]) == request_ids


@pytest.mark.parametrize(("flags", "expected"), [([], 8), (["--concurrency=3"], 3)])
def test_as_many_requests_are_in_flight_as_asked_for(predict, gate, flags, expected):
    request_ids = [f"held{number}" for number in range(12)]
    with behind(gate, predict, named(*request_ids), *flags) as run:
        until(lambda: len(gate.arrived) >= expected)
        a_while()
        assert sorted(gate.arrived) == request_ids[:expected]
    assert ids_of(run.result()[1]) == request_ids


def test_results_do_not_pile_up_behind_a_slow_line(predict, gate):
    request_ids = ["held", *map(str, range(20))]
    with behind(gate, predict, named(*request_ids), "--concurrency=2") as run:
        until(lambda: len(gate.answered) >= 9)
        a_while()
        assert len(gate.arrived) == 10
    assert ids_of(run.result()[1]) == request_ids


def test_a_full_queue_is_tried_again(predict, gate, tiny):
    settings = dataclasses.replace(tiny, modality="text", max_queued_requests=1)
    with LocalServer(settings) as server, Client(server.address) as client:
        flags = f"--address={server.address}", f"--timeout={PATIENCE}"
        with behind(gate, predict, named("held1", "held2", "held3"), *flags) as run:
            until(lambda: client.server_info().queue.refusals)
    assert ids_of(run.result()[1]) == ["held1", "held2", "held3"]


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--timeout=5"], 1)])
def test_only_a_timeout_ends_the_wait_for_room_in_the_queue(predict, monkeypatch, flags, status):
    refusals, accept = iter(range(3)), Engine.predict

    async def refuse_at_first(engine, request):
        if next(refusals, None) is not None:  # The client alone would not wait for so long.
            raise Overloaded("the queue is full", retry_seconds=2 * PATIENCE)
        return await accept(engine, request)

    monkeypatch.setattr(Engine, "predict", refuse_at_first)
    ended, [outcome], error = predict(named("a"), *flags)
    assert (ended, error.count("\n")) == (status, 1)
    assert outcome["error"]["code"] == "RESOURCE_EXHAUSTED" if status else ids_of([outcome])


def test_a_restart_is_announced_once_and_loses_no_line(tiny):
    port, request_ids = free_port(), list(map(str, range(20)))
    with contextlib.ExitStack() as stack:
        with serving_on(port, tiny) as address:
            process = stack.enter_context(started(address, "/dev/stdin", "--timeout=20"))
            feed(process, named("first"))
            assert ids_of([next_outcome(process)]) == ["first"]
        feed(process, named(*request_ids))
        assert process.stderr.readline().startswith("Waiting up to 120 s for the server (UNAV")
        with serving_on(port, tiny):
            out, error = process.communicate(timeout=PATIENCE)
    assert ids_of(map(json.loads, out.splitlines())) == request_ids
    assert process.returncode == 0 and error.startswith("21 answered") and error.count("\n") == 1


@pytest.mark.parametrize(
    ("fault", "flags"), [(Link.close, []), (Link.go_silent, ["--timeout=1"])], ids=["cut", "silent"]
)
def test_a_server_that_stays_away_ends_the_batch_at_a_line_that_it_names(
    predict, address, gate, monkeypatch, fault, flags
):
    monkeypatch.setattr("s1_server.cli.batch.sender.MAX_OUTAGE_SECONDS", 0.5)
    monkeypatch.setattr("s1_server.cli.batch.sender.PROBE_SECONDS", 0.1)
    lines = ["[]", *named("held", *map(str, range(100)))]
    with Link(address) as link:
        with behind(gate, predict, lines, f"--address={link.address}", *flags) as run:
            until(lambda: "held" in gate.arrived)
            fault(link)
        status, outcomes, error = run.result()
    waiting, ending = error.splitlines()
    assert (status, [outcome["line"] for outcome in outcomes]) == (1, [1])
    assert waiting.startswith("Waiting") and ending.startswith("s1 predict: the server has been")
    assert ending.endswith("; line 2 and those after it have no result")


def test_a_server_that_was_never_there_is_not_waited_for(predict):
    status, outcomes, error = predict(named("a", "b"), f"--address=127.0.0.1:{free_port()}")
    assert (status, outcomes, error.count("\n")) == (1, [], 1)
    assert error.startswith("s1 predict: UNAVAILABLE")


def test_each_request_has_the_whole_timeout(predict, gate):
    _, (late, prompt), _ = predict(named("held", "b"), "--concurrency=1", "--timeout=2")
    assert (late["error"]["code"], late["error"]["request_id"]) == ("DEADLINE_EXCEEDED", "held")
    assert ids_of([prompt]) == ["b"]


def test_flags_are_defaults_for_lines_that_do_not_set_them(predict, client):
    text = tree(700)
    sparse = {"page_budget": 6, "page_scorer": "quest", "dense_questions": True}
    flagged = {"app": "Mail", "task_family": "forms", **sparse}
    cases = [
        ({}, flagged),
        ({"app": None, "taskFamily": "search"}, flagged | {"task_family": "search"}),
        ({"app": "", "dense_questions": False}, flagged | {"app": "", "dense_questions": False}),
        ({"pageBudget": 0}, {"app": "Mail", "task_family": "forms"}),
    ]
    flags = "--app=Mail --task-family=forms --page-budget=6 --page-scorer=quest --dense-questions"
    _, outcomes, _ = predict([line(text=text, **fields) for fields, _ in cases], *flags.split())
    for outcome, (_, keywords) in zip(outcomes, cases, strict=True):
        assert_answers(outcome, client.predict(ASKED, text=text, **keywords))


@pytest.mark.parametrize(
    ("flags", "default"),
    [([], True), (["--dense-questions"], True), (["--no-dense-questions"], False)],
)
def test_questions_are_dense_unless_a_flag_or_the_line_says_not(predict, flags, default):
    lines = [line(text=tree(700), dense_questions=own) for own in (None, True, False)]
    _, outcomes, _ = predict(lines, "--page-budget=6", *flags)
    used = [outcome["response"]["sparse_attention"]["dense_questions"] for outcome in outcomes]
    assert used == [default, True, False]


BAD_LINES = [
    (b'{"text": "caf\xe9"}', "not UTF-8"),
    (b'{"text": "\xf0\x9f', "not UTF-8"),
    (b"\0\0\0", "NUL bytes"),
    ('{"text": "x"', "column 13"),
    ('{"text": "a", "text": "b"}', "the key 'text' twice"),
    ('{"task_family": "a", "taskFamily": "b"}', "are the same field"),
    ('{"page_budget": NaN}', "NaN is not a finite number"),
    ('{"page_scorer": 1e999}', "1e999 is not a finite number"),
    (r'{"request_id": "\ud800"}', "is a lone surrogate"),
    (r'{"capture": {"kinds": ["\ud800"]}}', "is a lone surrogate"),
    (r'{"\ud800": 1}', "is a lone surrogate"),
    ("[" * 100_000, "nested too deeply"),
    ("null", "a single value"),
    (line(txet="x"), 'no field named "txet"'),
    (line(text="x", capture=""), "capture must be a JSON object"),
    (line(text="x", questions=["Which?"]), "questions must be a JSON list of objects"),
    (line(text="x", page_scorer="\x1b[8m\u202e" * 10_000), "Invalid enum value"),
    (line(image="shot.png"), "a path goes in image_file"),
    (line(image_file="gone.png"), "gone.png does not exist"),
    (line(image_file="x" * 5000), "name too long"),
    (line(image_file="pipe"), "pipe is not a regular file"),
    (line(image_file="empty"), "empty is empty"),
    (line(image_file=7), "image_file must be a path"),
    (line(text_file="latin"), "latin is not UTF-8"),
    (line(text="x", text_file="latin"), "has text and text_file"),
    (line(text="x", questions=[]), "questions: is empty"),
]


def test_a_bad_line_gets_its_own_error_and_loses_no_other(predict, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").touch()
    (tmp_path / "latin").write_bytes(b"caf\xe9")
    lines = [each for bad, _ in BAD_LINES for each in (bad, *named("good"))]
    content = b"\n".join(each if isinstance(each, bytes) else each.encode() for each in lines)
    status, outcomes, summary = predict(content)
    assert [outcome["line"] for outcome in outcomes] == list(range(1, len(lines) + 1))
    assert set(ids_of(outcomes[1::2])) == {"good"}
    for outcome, (_, cause) in zip(outcomes[::2], BAD_LINES, strict=True):
        error = outcome["error"]
        assert error["code"] == "INVALID_ARGUMENT" and "request_id" not in error
        assert cause in error["message"] and len(error["message"]) < 1000
    assert status == 1 and f"{len(BAD_LINES)} answered and {len(BAD_LINES)} failed" in summary


def test_no_depth_of_nesting_gets_past_its_line(predict):
    depths = range(sys.getrecursionlimit() - 50, sys.getrecursionlimit())
    lines = [f'{{"capture": {{"layers": {{"a": {"[" * n}{"]" * n}}}}}}}' for n in depths]
    assert [o["error"]["code"] for o in predict(lines)[1]] == ["INVALID_ARGUMENT"] * len(depths)


def test_an_error_names_its_request(predict):
    _, outcomes, _ = predict([line(requestId="\x9b", image_file="gone"), line(request_id="b")])
    assert [outcome["error"]["request_id"] for outcome in outcomes] == ["\x9b", "b"]


@pytest.mark.parametrize(("as_list", "indent"), [(False, 2), (True, 2), (True, None)])
def test_json_that_is_not_json_lines_is_told_so(predict, as_list, indent):
    request = json.loads(line(text="x"))
    status, outcomes, _ = predict([json.dumps([request] if as_list else request, indent=indent)])
    assert status == 1 and outcomes
    assert all("one JSON object on one line" in o["error"]["message"] for o in outcomes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=["LF", "CRLF", "CR"])
def test_lines_read_the_same_however_they_were_saved(predict, encoding, newline):
    long = "保存👍\u2028\u0a0d" * 5000  # It spans reads, and UTF-16 gives it the bytes of CRLF.
    first, last = line(request_id=long, text_file="gone"), *named("é")
    text = newline.join([f"\ufeff{first}", "", "\ud800", f"\ufeff{last}", ""])
    _, outcomes, _ = predict(text.encode(encoding, "surrogatepass"))
    assert [outcome["line"] for outcome in outcomes] == [1, 3, 4]
    assert "not UTF-8 or UTF-16" in outcomes.pop(1)["error"]["message"]
    assert outcomes.pop(0)["error"]["request_id"] == long and ids_of(outcomes) == ["é"]


def test_a_file_that_is_empty_or_missing_is_refused_in_one_line(predict, path):
    assert predict(["\ufeff", " "]) == (1, [], f"s1 predict: {path} is empty\n")
    status, outcomes, error = predict([], f"--requests={path}.gone")
    assert (status, outcomes) == (1, []) and "No such file" in error and error.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *(
            (f"predict --requests=r {flag}=", f"{flag}: not allowed with argument --requests")
            for flag in ("--image", "--text", "--text-file", "--goal", "--option", "--questions")
        ),
        ("predict --requests=r --concurrency=0", "--concurrency: '0' is not"),
        ("predict --text=x --option=a --concurrency=2", "only with argument --requests"),
        ("predict --text=x --state-file=s --option=a", "--state-file: not allowed with argument"),
        ("explain --text=x --option=a --questions=q", "not allowed with argument --option"),
        ("predict --option=a", "one of the arguments --image --text --text-file --state-file is"),
        ("predict --text=x", "one of the arguments --option --questions is required"),
        ("explain --text=x", "one of the arguments --option --questions is required"),
        (
            "explain --text=x --option=a --requests=r",
            "--text: not allowed with argument --requests",
        ),
    ],
)
def test_misuse_exits_2(address, capsys, arguments, cause):
    with pytest.raises(SystemExit, match="2"):
        cli.main([*arguments.split(), f"--address={address}"])
    assert cause in capsys.readouterr().err


def test_a_pipes_line_is_answered_before_the_next_is_written(address, tmp_path):
    (tmp_path / "tree.txt").write_text(TREE)
    with started(address, cwd=tmp_path) as process:
        for request_id in ("a", "b"):
            feed(process, [line(text_file="tree.txt", request_id=request_id)])
            assert ids_of([next_outcome(process)]) == [request_id]
        out, error = process.communicate(timeout=PATIENCE)
    assert (process.returncode, out) == (0, "") and error.startswith("2 answered")


def test_ctrl_c_waits_neither_for_the_server_nor_for_more_lines(address, client, gate):
    with started(address) as process:
        feed(process, named("a", "held"))
        assert ids_of([next_outcome(process)]) == ["a"]
        until(lambda: "held" in gate.arrived)
        process.send_signal(signal.SIGINT)
        assert (process.wait(PATIENCE), process.stderr.read()) == (130, "")
    until(lambda: not client.server_info().queue.requests)


def test_ctrl_c_does_not_wait_out_a_retry_delay(address, monkeypatch):
    refused = threading.Event()

    async def refuse(engine, request):
        refused.set()
        raise Overloaded("the queue is full", retry_seconds=2 * PATIENCE)

    monkeypatch.setattr(Engine, "predict", refuse)
    with started(address, "/dev/stdin", f"--timeout={10 * PATIENCE}") as process:
        feed(process, named("a"))
        assert refused.wait(PATIENCE)
        a_while()
        process.send_signal(signal.SIGINT)
        assert (process.wait(PATIENCE), *process.communicate()) == (130, "", "")


def test_ctrl_c_does_not_wait_for_an_idle_reader(address, path):
    path.write_text("[]\n" * 100_000)
    reading, writing = os.pipe()
    with os.fdopen(reading), os.fdopen(writing), started(address, path, stdout=writing) as process:
        until(lambda: not select.select([], [writing], [], 0)[1])
        a_while()
        process.send_signal(signal.SIGINT)
        assert (process.wait(PATIENCE), process.stderr.read()) == (130, "")


def test_a_closed_output_ends_it_quietly(address, gate):
    with started(address) as process:
        process.stdout.close()
        feed(process, named("a", "held"))
        assert (process.wait(PATIENCE), process.stderr.read()) == (141, "")


def test_a_terminal_gets_a_bar_that_leaves_the_output_whole(address, path):
    path.write_text("\n\n".join(named("a", "b", "c")))
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    with started(address, path, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        drawn = drawn_on(ours)
        assert process.wait(PATIENCE) == 0
    assert b"3/3" in drawn
    *printed, summary = (row.split("\r")[-1] for row in drawn.decode().split("\r\n")[:-1])
    assert ids_of(map(json.loads, printed)) == ["a", "b", "c"]
    assert summary.startswith("3 answered")
