"""`s1 predict --requests`. Other threads read and send the lines; the main one prints."""

import argparse
import contextlib
import functools
import json
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from s1_client import Client
from s1_server.cli import request_lines
from s1_server.cli.asking import request_settings
from s1_server.cli.connecting import connect
from s1_server.cli.in_order import map_in_order
from s1_server.cli.terminal import CommandError, abandon_stdout, as_json, shortened

DEFAULT_CONCURRENCY = 8
_PIPE_CLOSED = 141  # What a shell reports for SIGPIPE.
_MESSAGE_WIDTH = 600  # Protobuf quotes a bad value whole.


class _Outcome(NamedTuple):
    json_line: str
    has_failed: bool


def run(parsed: argparse.Namespace) -> int:
    path, started = parsed.requests, time.monotonic()
    folder = path.parent if request_lines.is_stored(path) else Path()
    concurrency = parsed.concurrency or DEFAULT_CONCURRENCY
    with connect(parsed) as client:  # Closing it cancels the calls in flight.
        ask = functools.partial(_ask, client, request_settings(parsed), folder, parsed.timeout)
        outcomes = map_in_order(ask, request_lines.numbered_lines(path), concurrency)
        try:
            num_answered, num_failed = _print_outcomes(outcomes, _progress_total(path))
        except BrokenPipeError:
            abandon_stdout()
            return _PIPE_CLOSED
        except KeyboardInterrupt:
            abandon_stdout()
            raise
    if not num_answered + num_failed:
        raise CommandError(f"{path} is empty")
    seconds = time.monotonic() - started
    print(f"{num_answered} answered and {num_failed} failed in {seconds:.1f} s", file=sys.stderr)
    return 1 if num_failed else 0


def _ask(
    client: Client,
    defaults: dict[str, Any],
    folder: Path,
    timeout: float | None,
    numbered_line: tuple[int, str],
) -> _Outcome:
    number, line = numbered_line
    fields: dict[str, Any] = {}
    try:
        fields = request_lines.fields_of(line)
        response = client.send(request_lines.request_of(fields, defaults, folder), timeout=timeout)
        return _Outcome(f'{{"line": {number}, "response": {as_json(response, None)}}}', False)
    except request_lines.LINE_ERRORS as error:
        code, message = grpc.StatusCode.INVALID_ARGUMENT, shortened(str(error), _MESSAGE_WIDTH)
    except grpc.RpcError as error:
        code, message = error.code(), error.details() or ""
    failure = {"code": code.name, "message": message}
    if (request_id := fields.get("request_id")) and isinstance(request_id, str):
        failure["request_id"] = request_id
    return _Outcome(json.dumps({"line": number, "error": failure}), True)


def _progress_total(path: Path) -> int | None:
    """It costs a pass over the file, which only a bar needs and a pipe does not allow."""
    if sys.stderr.isatty() and request_lines.is_stored(path):
        return sum(1 for _ in request_lines.numbered_lines(path))
    return None


def _print_outcomes(outcomes: Iterable[_Outcome], total: int | None) -> tuple[int, int]:
    """Gives how many were answered, and how many failed."""
    from tqdm import tqdm

    num_answered = num_failed = 0
    bar_hidden: Any = tqdm.external_write_mode if sys.stdout.isatty() else contextlib.nullcontext
    with tqdm(total=total, unit=" requests", leave=False, disable=not sys.stderr.isatty()) as bar:
        for outcome in outcomes:
            num_answered += not outcome.has_failed
            num_failed += outcome.has_failed
            bar.set_postfix(failed=num_failed, refresh=False)
            bar.update()
            with bar_hidden():
                print(outcome.json_line, flush=True)
    return num_answered, num_failed
