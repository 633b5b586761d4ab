"""No text of a client's, and no folder's name, can forge a line or drive a terminal."""

import contextlib
import dataclasses
import json
import os
import pty
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from s1_client import Client, GapReason, Record
from s1_server import LocalServer, cli
from s1_server.cli.terminal import describe_gap, print_table
from support.processes import drawn_on
from support.samples import png
from support.waiting import PATIENCE, until

# Short enough that no view cuts it: C0, C1, DEL, bidi, a line separator, and rich's markup.
HOSTILE = "\x1b[8m\x9b\x7f\u202e[b]\r\nFORGED\u2028"
SHOWN = r"\x1b[8m\x9b\x7f\u202e[b]\r\nFORGED\u2028"
OPTION = dict.fromkeys(("id", "label", "role", "action", "entity_id"), HOSTILE)
ASKED = [{"id": HOSTILE, "goal": HOSTILE, "options": [OPTION, {"id": f"{HOSTILE}2"}]}]
ALL_KINDS = ["step", "decision", "hidden_state", "layer_stats", "logit_lens", "attention_map"]


@pytest.fixture(scope="module")
def settings(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny.adapter, tmp_path_factory.mktemp("named") / HOSTILE)
    return dataclasses.replace(tiny, adapter=str(folder))


@pytest.fixture(scope="module")
def address(settings):
    with LocalServer(settings) as server:
        yield server.address


@pytest.fixture
def ask(address, tmp_path, monkeypatch, capfd, recwarn, caplog):
    """Runs a command that must succeed with no warning, and gives what it printed."""

    def run(command, *flags):
        fields = f"--app={HOSTILE}", f"--task-family={HOSTILE}", "--questions=asked.json"
        assert cli.main([command, f"--address={address}", *fields, *flags]) == 0
        out, error = capfd.readouterr()
        assert (error, caplog.text) == ("", "")
        assert [warning for warning in recwarn if warning.category is UserWarning] == []
        return out

    monkeypatch.chdir(tmp_path)
    (tmp_path / "asked.json").write_text(json.dumps(ASKED))
    (tmp_path / "screen.png").write_bytes(png(64, 64))
    return run


def assert_inert(output):
    assert output.replace("\n", "").isprintable(), ascii(output)
    assert "\nFORGED" not in output


def test_predict_escapes_the_goal_the_options_and_the_models_name(ask):
    out = ask("predict", f"--text={HOSTILE}")
    assert_inert(out)
    assert out.count(SHOWN) == 4


def test_json_is_inert_and_still_exact(ask):
    out = ask("predict", "--json", f"--text={HOSTILE}")
    assert_inert(out)
    response = json.loads(out)
    assert (response["model"], response["answers"][0]["question_id"]) == (
        f"{HOSTILE}:text",
        HOSTILE,
    )


@pytest.mark.parametrize("suffix", ["svg", "pdf"])
def test_explain_prints_and_draws_any_script_without_a_warning(ask, tmp_path, suffix):
    scripts = "保存 नमस्ते שלום مرحبا 👍 --> ]]> \uffff"
    out = ask("explain", f"--text={HOSTILE}\n{scripts}", f"--output={HOSTILE[:4]}.{suffix}")
    assert_inert(out)
    assert rf"Wrote \x1b[8m.{suffix}" in out and "नमस्ते" in out
    if suffix == "svg":
        picture = (tmp_path / f"{HOSTILE[:4]}.svg").read_text("utf-8")
        ElementTree.fromstring(picture)
        assert_inert(picture)
        assert SHOWN in picture


@contextlib.contextmanager
def watching(command, address, *flags, output):
    """Gives the process once it has been sent a hostile request's records."""
    kinds = (f"--kind={kind}" for kind in ALL_KINDS)
    line = [sys.executable, "-P", "-m", "s1_server", command, f"--address={address}", *kinds]
    with Client(address) as client:
        until(lambda: client.server_info().telemetry.subscribers == 0)
        with subprocess.Popen([*line, *flags, "--count=19"], stdout=output, stderr=output) as run:
            try:
                until(lambda: client.server_info().telemetry.subscribers)
                client.predict(ASKED, text=HOSTILE, request_id=HOSTILE)
                yield run
            finally:
                run.kill()


@pytest.mark.slow
def test_the_live_view_sends_a_terminal_only_its_own_controls(address, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "250")
    ours, theirs = pty.openpty()
    with watching("watch", address, output=theirs) as process:
        os.close(theirs)
        drawn = drawn_on(ours)
        assert process.wait(PATIENCE) == 0
    own_controls = r"\x1b\[(\?25[lh]|[01]m|1A|2K)|\r(?=\n|\x1b\[2K)"
    view = re.sub(own_controls, "", drawn.decode())
    assert_inert(view)
    assert all(text in view for text in (f"{SHOWN}:text", f"/{SHOWN}, layers", f"% {SHOWN}2"))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["watch", "record"])
def test_a_piped_subscriber_prints_nothing_raw(address, tmp_path, command):
    flags = [tmp_path / HOSTILE] if command == "record" else []
    with watching(command, address, *flags, output=subprocess.PIPE) as process:
        output = b"".join(process.communicate(timeout=PATIENCE)).decode()
    assert_inert(output)
    assert process.returncode == 0 and "FORGED" in output


def test_verify_escapes_the_models_name(settings, capfd):
    flags = f"--model={settings.model}", f"--adapter={settings.adapter}", "--device=cpu"
    assert cli.main(["verify", *flags, "--modality=text"]) == 0
    output = "".join(capfd.readouterr())
    assert_inert(output)
    assert f"{SHOWN}:text" in output


def test_every_reason_for_a_gap_is_put_in_words():
    _, *reasons = GapReason.values()
    assert "unknown" not in describe_gap(Record(gap={"reasons": reasons}).gap)


def test_a_tables_cells_are_escaped(capsys):
    print_table(["name"], [[HOSTILE]])
    assert SHOWN in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments",
    [
        ["verify", "--device=cpu", f"--model=./{HOSTILE}"],
        ["predict", "--option=a", f"--text-file={HOSTILE}"],
        ["explain", "--option=a", "--text=a", f"--output={HOSTILE}"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_an_error_is_one_inert_line(capsys, arguments):
    assert cli.main(arguments) == 1
    error = capsys.readouterr().err
    assert_inert(error)
    assert error.count("\n") == 1 and SHOWN in error


def test_a_stray_argument_is_quoted_inertly(capsys):
    with pytest.raises(SystemExit):
        cli.main(["watch", HOSTILE])
    assert_inert(error := capsys.readouterr().err)
    assert SHOWN in error


def test_a_folder_whose_name_is_not_utf8_is_still_named_in_responses(tiny, tmp_path):
    (tmp_path / "link").symlink_to(shutil.copytree(tiny.adapter, tmp_path / "caf\udce9"))
    settings = dataclasses.replace(tiny, adapter=str(tmp_path / "link"), modality="text")
    with LocalServer(settings) as server, Client(server.address) as client:
        assert client.predict(ASKED, text="x").model == "caf?:text"
