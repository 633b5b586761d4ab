"""The `s1` command. It imports only the subcommand that is named, and nothing for its own help."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

_COMMANDS = {
    "serve": "serve a model",
    "predict": "ask a running server",
    "explain": "draw where the model looked",
    "watch": "show a server's records live",
    "record": "write them to Parquet files",
    "demo": "try a small model",
    "verify": "check answers against Transformers + PEFT",
    "bench": "time the server against them",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        from s1_server.cli.terminal import printable

        super().error(printable(message))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="s1", description="Serve and query one-pass decision models.", allow_abbrev=False
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    arguments = sys.argv[1:] if arguments is None else arguments
    named = next((word for word in arguments if word in _COMMANDS), None)
    for name, summary in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, allow_abbrev=False)
        if name == named:
            command = importlib.import_module(f"s1_server.cli.{name}")
            subparser.description = command.__doc__
            command.add_arguments(subparser)
    parsed = parser.parse_args(arguments)
    from s1_server.cli import reporting

    return reporting.run(command.run, parsed)
