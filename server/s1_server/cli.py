"""The `s1` command. Each subcommand imports torch only when it runs, so help is quick."""

import argparse
import io
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

import grpc

from s1_engine.errors import LoadError
from s1_server.commands import bench, demo, explain, predict, record, serve, verify, watch
from s1_server.commands.terminal import CommandError, printable

_COMMANDS = {
    "serve": serve,
    "predict": predict,
    "explain": explain,
    "watch": watch,
    "record": record,
    "demo": demo,
    "verify": verify,
    "bench": bench,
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
    for name, command in _COMMANDS.items():
        about = command.__doc__
        command.add_arguments(
            subparsers.add_parser(name, help=about, description=about, allow_abbrev=False)
        )
    parsed = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal can show every label.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_Inert("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(handlers=[handler])
    try:
        return _COMMANDS[parsed.command].run(parsed)
    except (LoadError, CommandError, OSError) as error:
        message = str(error)
    except grpc.RpcError as error:
        message = f"{error.code().name}: {error.details()}"
    except KeyboardInterrupt:
        return 130
    print(f"s1 {parsed.command}: {printable(message)}", file=sys.stderr)
    return 1
