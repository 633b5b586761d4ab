"""Text and JSON files read the same however they were saved, or are refused in one line."""

import json
import os

import pytest

from s1_server import cli
from s1_server.cli.files import read_text
from s1_server.cli.terminal import CommandError
from support.samples import TREE, logits, question

TEXT = "Zoë 保存 👍\n\n  button\ufffd\u2028\x85\x0c \n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=["LF", "CRLF", "CR"])
def test_only_the_mark_and_the_line_endings_change(tmp_path, encoding, newline):
    (tmp_path / "saved").write_text("\ufeff" + TEXT, encoding, newline=newline)
    assert read_text(tmp_path / "saved") == TEXT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("secret\r\nsecr\xe9t".encode("cp1252"), "is not UTF-8 or UTF-16 text, in line 2"),
        (b"\xef\xbb\xbfsecret\r\r\xff", "is not UTF-8 or UTF-16 text, in line 3"),
        ("secret\nsecret".encode("utf-16")[:-1], "is not UTF-8 or UTF-16 text, in line 2"),
        ("s\ud800t".encode("utf-16", "surrogatepass"), "is not UTF-8 or UTF-16 text, in line 1"),
        (
            "secret".encode("utf-16-le"),
            "holds NUL bytes; if it is UTF-16, it needs a byte-order mark",
        ),
        (
            "secret".encode("utf-32"),
            "holds NUL bytes; if it is UTF-16, it needs a byte-order mark",
        ),
    ],
    ids=["code page", "stray byte", "half a character", "lone surrogate", "no mark", "UTF-32"],
)
def test_a_refusal_quotes_nothing_of_the_file(tmp_path, content, cause):
    (tmp_path / "token").write_bytes(content)
    with pytest.raises(CommandError) as refusal:
        read_text(tmp_path / "token")
    assert str(refusal.value) == f"{tmp_path / 'token'} {cause}"


def test_files_may_be_pipes(client, address, capsys):
    listed = [{"id": "q", "goal": "Go", "options": [{"id": "o0", "label": "é"}, {"id": "o1"}]}]
    pipes = {}
    for flag, content in {"--text-file": TREE, "--questions": json.dumps(listed)}.items():
        pipes[flag], writing = os.pipe()
        with os.fdopen(writing, "wb") as file:
            file.write(content.replace("\n", "\r\n").encode("utf-16"))
    flags = (f"{flag}=/dev/fd/{pipe}" for flag, pipe in pipes.items())
    status = cli.main(["predict", f"--address={address}", "--json", *flags])
    for pipe in pipes.values():
        os.close(pipe)
    assert status == 0
    expected = logits(client.predict([question("Go", "é", "")], text=TREE))
    assert [a["logits"] for a in json.loads(capsys.readouterr().out)["answers"]] == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[" * 100_000, "nested too deeply"),
        ('[{"id": "a", "goal": "b", "goal": "c"}]', "the key 'goal' twice"),
        (r'[{"id": "\ud800"}]', "surrogate"),
        (r'[{"\ud800": "a"}]', "surrogate"),
        ('["Which?"]', "questions must be a JSON list of objects"),
        ('[{"options": ["yes", "no"]}]', "questions[0].options must be a JSON list of objects"),
        ('[{"id": 1}]', "id field"),
        ("\ufeff\r\n", "is empty"),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_questions_that_cannot_be_read_are_refused_in_one_line(
    address, tmp_path, capsys, content, cause
):
    path = tmp_path / "questions.json"
    path.write_text(content, "utf-8")
    assert cli.main(["predict", f"--address={address}", "--text=x", f"--questions={path}"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"s1 predict: {path}") and cause in line


@pytest.mark.parametrize("flag", ["--text-file", "--image"])
def test_an_empty_screen_is_refused_by_its_files_name(address, tmp_path, capsys, flag):
    path = tmp_path / "screen"
    path.touch()
    assert cli.main(["predict", f"--address={address}", "--option=a", f"{flag}={path}"]) == 1
    assert capsys.readouterr().err == f"s1 predict: {path} is empty\n"
