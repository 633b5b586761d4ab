"""Ask a running server about a screen, or send it a file of requests."""

import argparse
from pathlib import Path

from s1_server.cli import asking, request_files
from s1_server.cli.connecting import connect
from s1_server.cli.flags import positive_int
from s1_server.cli.terminal import as_json, print_answers

_SCREEN_FLAGS = ("--image", "--text", "--text-file")
_QUESTION_FLAGS = ("--option", "--questions")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    asking.add_flags(parser, required=False)
    parser.add_argument("--json", action="store_true", help="print the whole response as JSON")
    group = parser.add_argument_group("many requests, instead of a screen and questions")
    group.add_argument(
        "--requests",
        type=Path,
        metavar="FILE",
        help="JSON Lines: a PredictRequest on each line; prints a line for each, in order",
    )
    group.add_argument(
        "--concurrency",
        type=positive_int,
        metavar="N",
        help=f"requests in flight at once (default: {request_files.DEFAULT_CONCURRENCY})",
    )
    parser.set_defaults(refuse=parser.error)


def run(parsed: argparse.Namespace) -> int:
    _check_flags(parsed)
    if parsed.requests:
        return request_files.run(parsed)
    questions, fields = asking.read_request(parsed)
    with connect(parsed) as client:
        response = client.predict(questions, **fields)
    if parsed.json:
        print(as_json(response, indent=2))
    else:
        print_answers(questions, response)
    return 0


def _check_flags(parsed: argparse.Namespace) -> None:
    """argparse cannot say that one flag stands in for two required groups."""
    given = {f"--{name.replace('_', '-')}" for name, v in vars(parsed).items() if v is not None}
    if parsed.requests:
        for flag in (*_SCREEN_FLAGS, *_QUESTION_FLAGS, "--goal"):
            if flag in given:
                parsed.refuse(f"argument {flag}: not allowed with argument --requests")
        return
    if parsed.concurrency:
        parsed.refuse("argument --concurrency: allowed only with argument --requests")
    for flags in (_SCREEN_FLAGS, _QUESTION_FLAGS):
        if given.isdisjoint(flags):
            parsed.refuse(f"one of the arguments {' '.join(flags)} is required")
