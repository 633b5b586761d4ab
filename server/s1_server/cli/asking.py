"""What `s1 predict` and `s1 explain` share: a request from flags and files."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, AnyStr

from s1.v1.decision_pb2 import Option, PageScorer, Question
from s1_client.enums import by_short_name, number_of
from s1_server import strict_json
from s1_server.cli import connecting
from s1_server.cli.flags import int32, positive_float, unicode_text
from s1_server.cli.request_json import request_from
from s1_server.cli.terminal import CommandError
from s1_server.cli.text_files import read_text


def add_flags(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    """Unless a screen and questions are `required`, the command checks for them itself."""
    screen = parser.add_mutually_exclusive_group(required=required)
    screen.add_argument("--image", type=Path, metavar="FILE", help="a screenshot")
    screen.add_argument("--text", type=unicode_text, help="an accessibility tree")
    screen.add_argument("--text-file", type=Path, metavar="FILE", help="the same, from a file")
    asked = parser.add_mutually_exclusive_group(required=required)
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
    parser.add_argument("--goal", type=unicode_text, help="what the --option list should achieve")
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
    image = read_screen(parsed.image, Path.read_bytes) if parsed.image else None
    text = read_screen(parsed.text_file, read_text) if parsed.text_file else parsed.text or ""
    fields = {"image": image, "text": text, "timeout": parsed.timeout}
    return questions, fields | request_settings(parsed)


def request_settings(parsed: argparse.Namespace) -> dict[str, Any]:
    """The request's fields that are neither its screen nor its questions."""
    as_given = ("app", "task_family", "skip_cache", "page_budget", "dense_questions")
    scorer = number_of(PageScorer, parsed.page_scorer or 0)
    return {name: getattr(parsed, name) for name in as_given} | {"page_scorer": scorer}


def read_screen(path: Path, read: Callable[[Path], AnyStr]) -> AnyStr:
    if not (screen := read(path)):
        raise CommandError(f"{path} is empty")
    return screen


def _read_questions(path: Path) -> list[Question]:
    if not (text := read_text(path)).strip():
        raise CommandError(f"{path} is empty")
    try:
        return list(request_from({"questions": strict_json.loads(text)}).questions)
    except ValueError as error:
        raise CommandError(f"{path}: {error}") from None
