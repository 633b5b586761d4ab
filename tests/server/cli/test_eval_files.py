"""`s1 eval` reads a file as it was saved, and a bad row costs no other."""

import base64
import json
import subprocess
import sys

import pytest

from s1_engine.engine import Engine
from support.evaluations import ASKED, command, example, write_lines
from support.http_calls import ask, screenshot
from support.samples import png

STATES = ['Charged twice, "again"; help', "Où est\nma\xa0carte?", "007", "NA"]
CLEAN = """\
state,team,refund,anger
"Charged twice, ""again""; help",billing,yes,2
"Où est
ma\xa0carte?",sales,no,0
007,tech,no,1
NA,billing,yes,0
"""
LABELS = [("billing", True, 2), ("sales", False, 0), ("tech", False, 1), ("billing", True, 0)]
LINES = [
    example(state, **dict(zip(ASKED, own, strict=True)))
    for state, own in zip(STATES, LABELS, strict=True)
]


@pytest.fixture
def evaluate(server, tmp_path, capsys):
    """Takes a table's text or bytes, or a list of lines."""

    def run(content, questions=ASKED, name="examples.csv", flags=()):
        flags = [*flags, f"--address={server.address}", "--json", "--concurrency=1"]
        if questions:
            flags.append(f"--questions={write_lines(tmp_path / 'questions.json', [questions])}")
        if isinstance(content, list):
            return command(capsys, "eval", write_lines(tmp_path / "a.jsonl", content), *flags)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return command(capsys, "eval", tmp_path / name, *flags)

    return run


@pytest.fixture
def sent(monkeypatch):
    requests, predict = [], Engine.predict
    monkeypatch.setattr(Engine, "predict", lambda e, r: requests.append(r) or predict(e, r))
    return requests


def separated(by):
    return CLEAN.replace("twice, ", "twice\0").replace(",", by).replace("\0", ", ")


SAVED = {
    "clean": CLEAN,
    "Excel's CSV UTF-8": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel's Unicode text": separated("\t").replace("\n", "\r\n").encode("utf-16"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\n" + separated(";"),
    "spaces": separated(", "),
    "a title and blank rows": f"Tickets by team,,,\nstate: final\n,,,\n{CLEAN},,,\n  \n",
    "another header": CLEAN.replace(
        "state,team,refund,anger", 'Text, TEAM ,Refund,anger,"A\nnote"'
    ),
    "other spellings": CLEAN.replace("billing,yes,2", " Billing ,TRUE,2.0")
    .replace("sales,no,0", "\uff53ales,0,calm")
    .replace("billing,yes,0", "charges,Y,0.00E+00"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_gives_the_result_of_the_same_lines(evaluate, sent, how):
    ended = evaluate(SAVED[how], name="examples.txt" if "text" in how else "examples.CSV")
    assert (ended.status, [request.text for request in sent]) == (0, STATES)
    assert ended.json == evaluate(LINES, None).json


def test_lines_may_be_the_protocols_requests_or_take_their_questions_from_a_file(evaluate):
    expected = evaluate(LINES, None).json
    assert (
        evaluate(
            [line | {"questions": None, "question_id": 7, "tags": ["a"]} for line in LINES]
        ).json
        == expected
    )
    levels = [{"id": str(n), "label": text} for n, text in enumerate(ASKED["anger"]["criteria"])]
    listed = [{"id": "anger", "type": "score", "options": levels}]
    lines = [
        {"text": line["state"], "questions": listed, "labels": {"anger": line["labels"]["anger"]}}
        for line in LINES
    ]
    assert evaluate(lines, None).json["questions"] == {"anger": expected["questions"]["anger"]}


def test_a_system_one_body_is_the_request_that_it_is_over_http(evaluate, server, sent):
    encoded = base64.b64encode(png(64, 48)).decode()
    bodies = [
        example(screenshot(png(64, 48)), team="tech"),
        example("Look", team="tech") | {"images": [encoded], "x_skip_cache": True},
        example({"shot": "#1"}, team="tech")
        | {"assets": {"#1": {"data_base64": encoded}}, "x_tags": {"episode": "7"}},
    ]
    assert evaluate(bodies, None).status == 0
    assert [ask(server.http_url, body).status for body in bodies] == [200] * 3
    messages = [request.message() for request in sent]
    for message in messages:
        message.request_id, message.state_json = "", message.state_json.replace('""', "")
    assert messages[:3] == messages[3:] and all(message.images for message in messages)


def test_an_image_column_holds_paths_from_the_files_folder(evaluate, sent, tmp_path):
    (tmp_path / "shots").mkdir()
    (tmp_path / "shots/é 1.png").write_bytes(image := png(64, 48))
    rows = ["image,state,team", "shots/é 1.png,,tech", " shots/é 1.png ,Look,tech", ",Hi,tech"]
    rows += "gone.png,,tech", ",shots/é 1.png,tech"
    lost = evaluate("state,shot,team\nLook,shots/é 1.png,tech", {"team": ASKED["team"]})
    assert "row 2: its 'shot' is an image's path" in lost.error
    ended = evaluate("\n".join(rows), {"team": ASKED["team"]})
    asked = [([each.data for each in request.images], request.text) for request in sent]
    assert asked == [([image], ""), ([image], "Look"), ([], "Hi")]
    missing, misplaced = (each["message"] for each in ended.json["failed"])
    assert "gone.png does not exist" in missing and "in a column named image" in misplaced


BAD_ROWS = [
    (b"Hello,marketing,no,0", "'marketing' is no answer to 'team', which takes billing, sales"),
    (b"Hello,tech,maybe,0", "takes yes or no"),
    (b"Hello,tech,no,3", "its number from 0 to 2"),
    (b"Hello,tech,no,#N/A", "'#N/A' is no answer"),
    (b"Hello, you,tech,no,0", "it has 5 cells, and the header has 4"),
    (b'"Never closed,tech,no,0', "quotes do not pair up"),
    (b"Half a row", "it has 1 cells"),
    (b'"Great" stuff,tech,no,0', "quotes do not pair up"),
    (b"caf\xe9,tech,no,0", "save the file as CSV UTF-8"),
    (b",tech,no,0", "its state is empty"),
    (b"x" * 1_100_000 + b",tech,no,0", "max_text_bytes"),
    (b'"Open at the end,tech,no,0', "quotes do not pair up"),
]


def test_a_bad_row_is_reported_by_number_and_loses_no_other(evaluate):
    rows = [row for bad, _ in BAD_ROWS for row in (bad, b"Fine,tech,no,0")]
    ended = evaluate(b"\n".join([b"state,team,refund,anger", *rows]))
    assert (ended.status, ended.json["rows"]) == (1, len(BAD_ROWS))
    for index, (failure, (_, cause)) in enumerate(zip(ended.json["failed"], BAD_ROWS, strict=True)):
        assert failure["row"] == 2 + 2 * index and cause in failure["message"]
    assert "Left out row 2: the label 'marketing'" in ended.error


def test_a_bad_line_is_reported_by_number_and_loses_no_other(evaluate):
    bad = {
        "labels must be a JSON object": LINES[0] | {"labels": ["billing"]},
        "under 'shot' would be lost": LINES[0] | {"shot": "a.PNG"},
        "under 'file' would be lost": LINES[0] | {"file": screenshot(png(8, 8))},
        'give "labels"': {"state": "Hi", "questions": ASKED, "label": "tech"},
        "for 'taem', and no such question": example("Hi", taem="tech"),
        "must be a string, a number": example("Hi", team=["tech"]),
        "is a noul, and earlier a choice": example("Hi", {"team": ASKED["refund"]}, team=True),
        "give --questions": example("Hi", None, team="tech"),
        "is no image": example({"image": "shot.png"}, team="tech"),
        "the line is a list": [],
    }
    ended = evaluate([LINES[0], *bad.values(), LINES[1]], None)
    assert (ended.status, ended.json["rows"]) == (1, 2)
    for number, (failure, cause) in enumerate(zip(ended.json["failed"], bad, strict=True), 2):
        assert failure["row"] == number and cause in failure["message"]


def test_what_is_not_labelled_is_left_out_and_said(evaluate, sent):
    ended = evaluate(f"{CLEAN}Later,,,\nToo,,,\nPartly,tech\nLast,,,\n")
    assert (ended.status, ended.json["unlabelled"], len(sent)) == (0, [6, 7, 9], 5)
    assert [own["rows"] for own in ended.json["questions"].values()] == [5, 4, 4]
    assert "Left out rows 6-7, 9: no label" in ended.error


@pytest.mark.parametrize(
    ("levels", "label", "level"),
    [
        (["1", "2", "3"], "2", "1"),
        (["1 star", "2 stars", "3 stars"], "1", "0"),
        (["0", "50", "100"], "50.0", "1"),
        (["0-10 min", "10-30 min", "30+ min"], "2", "2"),
        (["3 stars", "2 stars", "1 star"], "1", "2"),
        (["Poor (1)", "OK (3)", "Great (5)"], "1", "0"),
        (["P1", "P2", "P3"], "1", "0"),
        (["1 star", "2 stars", "3 stars"], "0", None),
        (["0", "50", "100"], "1", None),
    ],
)
def test_levels_that_are_numbered_go_by_their_own_numbers(evaluate, levels, label, level):
    ended = evaluate(f"state,q\nHi,{label}", {"q": {"type": "score", "criteria": levels}})
    if level:
        assert ended.json["questions"]["q"]["majority_label"] == levels[int(level)]
    else:
        assert ended.status == 1 and f"its number from {levels[0].split()[0]} to" in ended.error


def test_labels_that_count_from_1_are_not_read_a_level_off(evaluate):
    ended = evaluate("state,anger\na,1\nb,2\nc,3\nd,1", {"anger": ASKED["anger"]})
    assert (ended.status, ended.out) == (1, "") and "'anger' seem to count from 1" in ended.error


def test_a_legacy_encoding_is_read_once_it_is_named(evaluate, sent):
    assert evaluate(CLEAN.encode("cp1252"), flags=["--encoding=windows-1252"]).status == 0
    assert [request.text for request in sent] == STATES


def test_in_a_tsv_a_stray_quote_is_a_character(evaluate, sent):
    texts = ['"Charged twice', "Late", 'It is 27"', '"Free" shipping', '"Open']
    lines = ["state\tteam", *(f"{text}\ttech" for text in texts)]
    assert evaluate("\n".join(lines), {"team": ASKED["team"]}).status == 0
    assert [request.text for request in sent] == texts


def test_a_comma_does_not_cut_a_state_short_in_a_padded_table(evaluate, sent):
    ended = evaluate("team,state,,\ntech,Hello, you\ntech,Hi,,note", {"team": ASKED["team"]})
    assert "row 2: its state runs on" in ended.error and [each.text for each in sent] == ["Hi"]


def test_a_label_that_fits_two_options_is_not_guessed(evaluate):
    asked = {"q": {"type": "choice", "criteria": {"US": None, "us": None}}}
    ended = evaluate("state,q\nHi,us\nHi,Us\nHi, us ", asked)
    assert ended.json["questions"]["q"]["majority_label"] == "us"
    assert ended.json["failed"] == [{"row": 3, "message": "the label 'Us' fits 2 options of 'q'"}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (CLEAN.split("\n", 1)[1], "has no header with the columns state or image, team"),
        (b"PK\x03\x04\0\0\xff", "save the file as CSV UTF-8"),
        ('"', "has no header"),
        (CLEAN.replace("state", "ticket"), "has no column named state or image"),
        (CLEAN.replace("anger", "mood"), "has no column for the question 'anger'"),
        (CLEAN.replace("anger", "anger,text"), "has the columns 'state' and 'text'"),
        (CLEAN.replace("anger", "anger,team"), "has the columns 'team' and 'team'"),
        ("state,team,refund,anger\n", "has no labelled example"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_in_one_line(evaluate, content, cause):
    ended = evaluate(content)
    assert (ended.status, ended.out, ended.error.count("\n")) == (1, "", 1)
    assert cause in ended.error


def test_a_table_needs_its_questions(evaluate, capsys):
    with pytest.raises(SystemExit, match="2"):
        evaluate(CLEAN, None)
    assert "a table needs --questions" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content", [CLEAN, "\n".join(map(json.dumps, LINES))], ids=["csv", "jsonl"]
)
def test_the_file_may_be_a_pipe(server, tmp_path, content):
    line = [sys.executable, "-P", "-m", "s1_server", "eval", "/dev/stdin", "--json"]
    line += f"--address={server.address}", f"--questions={write_lines(tmp_path / 'q', [ASKED])}"
    printed = subprocess.check_output(line, input=content.encode())
    assert json.loads(printed)["rows"] == 4
