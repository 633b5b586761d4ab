"""What `s1 predict` and `s1 explain` share: a request from flags and files."""

import argparse
import json
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from s1.v1.decision_pb2 import Option, PageScorer, PredictRequest, Question
from s1_client.enums import by_short_name
from s1_server.commands import connecting
from s1_server.commands.flags import int32, positive_float, unicode_text
from s1_server.commands.terminal import CommandError
from s1_server.commands.text_files import read_text


def add_flags(parser: argparse.ArgumentParser) -> None:
    screen = parser.add_mutually_exclusive_group(required=True)
    screen.add_argument("--image", type=Path, metavar="FILE", help="a screenshot")
    screen.add_argument("--text", type=unicode_text, help="an accessibility tree")
    screen.add_argument("--text-file", type=Path, metavar="FILE", help="the same, from a file")
    asked = parser.add_mutually_exclusive_group(required=True)
    asked.add_argument(
        "--option",
        type=unicode_text,
        action="append",
        metavar="LABEL",
        help="repeat it for each option",
    )
    asked.add_argument(
        "--questions",
        type=Path,
        metavar="FILE",
        help='JSON: [{"id": ..., "goal": ..., "options": [{"id": ..., "label": ...}]}]',
    )
    parser.add_argument(
        "--goal", type=unicode_text, default="", help="what the --option list should achieve"
    )
    parser.add_argument(
        "--app", type=unicode_text, default="", help="the application on the screen"
    )
    parser.add_argument("--task-family", type=unicode_text, default="", help="the kind of task")
    connecting.add_flags(parser)
    parser.add_argument(
        "--timeout",
        type=positive_float,
        metavar="SECONDS",
        help="the call's deadline (default: none)",
    )
    parser.add_argument(
        "--page-budget",
        type=int32,
        metavar="N",
        help="use sparse attention over this many pages of 64 tokens; approximate",
    )
    parser.add_argument(
        "--page-scorer",
        choices=list(by_short_name(PageScorer)),
        help="how those pages are chosen (default: mean_key)",
    )
    parser.add_argument(
        "--dense-questions",
        action="store_true",
        help="hold only the screen to that budget, which is far more accurate and nearly as fast",
    )
    parser.add_argument(
        "--skip-cache", action="store_true", help="compute the screen anew, and keep nothing of it"
    )


def read_request(parsed: argparse.Namespace) -> tuple[list[Question], dict[str, Any]]:
    """The questions, and the other arguments of `Client.predict`."""
    if parsed.questions and parsed.goal:
        raise CommandError("--goal goes with --option; each question of a file has its own")
    if parsed.questions:
        questions = _read_questions(parsed.questions)
    else:
        options = [Option(id=label) for label in parsed.option]
        questions = [Question(id="question", goal=parsed.goal, options=options)]
    sparsity = ("page_budget", "page_scorer", "dense_questions")
    as_given = ("app", "task_family", "skip_cache", "timeout", *sparsity)
    image = parsed.image.read_bytes() if parsed.image else None
    text = read_text(parsed.text_file) if parsed.text_file else parsed.text or ""
    if (path := parsed.image or parsed.text_file) and not (image or text):
        raise CommandError(f"{path} is empty")
    fields = {name: getattr(parsed, name) for name in as_given}
    return questions, fields | {"image": image, "text": text}


def _read_questions(path: Path) -> list[Question]:
    if not (text := read_text(path)).strip():
        raise CommandError(f"{path} is empty")
    try:
        listed = json.loads(text, object_pairs_hook=_json_object)
        # Protobuf would take a string for an object, and its letters for field names.
        _check_objects(listed, "questions")
        for index, question in enumerate(listed):
            _check_objects(question.get("options") or [], f"questions[{index}].options")
        return list(json_format.ParseDict({"questions": listed}, PredictRequest()).questions)
    except RecursionError:
        raise CommandError(f"{path}: its JSON is nested too deeply") from None
    except (ValueError, json_format.ParseError) as error:
        raise CommandError(f"{path}: {' '.join(str(error).split())}") from None


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"an object has the key {key!r} twice")
        if not key.isprintable():  # Protobuf crashes on looking up a lone surrogate.
            raise ValueError(f"there is no field named {key!r}")
        found[key] = value
    return found


def _check_objects(listed: object, name: str) -> None:
    if not (isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed)):
        raise ValueError(f'{name} must be a JSON list of objects, such as [{{"id": "a"}}]')
