"""Runs a function as a command, and turns its failures into one line and an exit status."""

import io
import logging
import sys
from collections.abc import Callable, Sequence

import grpc

from s1_engine.core.errors import LoadError
from s1_server.cli import flags
from s1_server.cli.terminal import (
    CommandError,
    UsageError,
    describe_error,
    discard,
    printable,
    report,
)

_SIGPIPE_STATUS = 141


class _EscapingFormatter(logging.Formatter):
    """Escapes control characters and indents continuation lines, so no text can forge an entry."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(printable, super().format(record).split("\n")))


def run_command(function: Callable[..., int | None], argv: Sequence[str]) -> int:
    """Returns the exit status, except that a usage error raises `SystemExit(2)`."""
    name, *arguments = argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal can show every label.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(handlers=[handler])
    try:
        return flags.call(function, name, arguments) or 0
    except UsageError as error:
        report(f"{name}: {error}")
        sys.exit(2)
    except BrokenPipeError:  # A reader such as `head` has exited.
        discard(sys.stdout)
        return _SIGPIPE_STATUS
    except (LoadError, CommandError, OSError) as error:
        message = str(error)
    except grpc.RpcError as error:
        message = describe_error(error)
    except KeyboardInterrupt:
        return 130
    report(f"{name}: {message}")
    return 1
