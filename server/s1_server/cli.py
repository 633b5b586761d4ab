"""The `s1` command. It imports only the subcommand that is named, so help is quick."""

import argparse
import importlib
import io
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

import grpc

from s1_engine.errors import LoadError
from s1_server.commands.terminal import CommandError, printable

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


class _Inert(logging.Formatter):
    """Whatever a library logs, only an entry's first line starts at the margin."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(printable, super().format(record).split("\n")))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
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
            command = importlib.import_module(f"s1_server.commands.{name}")
            subparser.description = command.__doc__
            command.add_arguments(subparser)
    parsed = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal can show every label.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_Inert("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(handlers=[handler])
    try:
        return command.run(parsed)
    except (LoadError, CommandError, OSError) as error:
        message = str(error)
    except grpc.RpcError as error:
        message = f"{error.code().name}: {error.details()}"
    except KeyboardInterrupt:
        return 130
    print(f"s1 {parsed.command}: {printable(message)}", file=sys.stderr)
    return 1
