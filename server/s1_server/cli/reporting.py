"""Runs a command, with its log and its failure fit for a terminal."""

import argparse
import io
import logging
import sys
from collections.abc import Callable

import grpc

from s1_engine.core.errors import LoadError
from s1_server.cli.terminal import CommandError, printable


class _Inert(logging.Formatter):
    """Whatever a library logs, only an entry's first line starts at the margin."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(printable, super().format(record).split("\n")))


def run(command: Callable[[argparse.Namespace], int], parsed: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal can show every label.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_Inert("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(handlers=[handler])
    try:
        return command(parsed)
    except (LoadError, CommandError, OSError) as error:
        message = str(error)
    except grpc.RpcError as error:
        message = f"{error.code().name}: {error.details()}"
    except KeyboardInterrupt:
        return 130
    print(f"s1 {parsed.command}: {printable(message)}", file=sys.stderr)
    return 1
