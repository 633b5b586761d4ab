"""Ask a running server about a screen."""

import argparse

from s1_server.commands import asking
from s1_server.commands.connecting import connect
from s1_server.commands.terminal import as_json, print_answers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    asking.add_flags(parser)
    parser.add_argument("--json", action="store_true", help="print the whole response as JSON")


def run(parsed: argparse.Namespace) -> int:
    questions, fields = asking.read_request(parsed)
    with connect(parsed) as client:
        response = client.predict(questions, **fields)
    if parsed.json:
        print(as_json(response, indent=2))
    else:
        print_answers(questions, response)
    return 0
