"""Sends a file of requests concurrently, and prints one result for each line in file order."""

import contextlib
import json
import sys
import time
from collections.abc import Iterable
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import grpc
from tqdm import tqdm

from s1_client import Client
from s1_server.cli.background import read_ahead
from s1_server.cli.predict import jsonl
from s1_server.cli.predict.sender import Sender, ServerGone
from s1_server.cli.request import RequestFlags
from s1_server.cli.terminal import CommandError, as_dict, discard, report, shortened

_SIGPIPE_STATUS = 141
_MAX_MESSAGE_CHARS = 600  # Protobuf's errors quote a bad value in full.
_READ_AHEAD = 4  # This many lines for each worker may be read before the oldest is answered.

_Result = dict[str, Any]


def send_file(client: Client, path: Path, flags: RequestFlags, concurrency: int) -> int:
    """Returns the command's exit status."""
    started = time.monotonic()
    # A pipe or standard input has no folder for relative paths, and cannot be read twice.
    is_regular = path.is_file() and path.parent not in (Path("/dev"), Path("/dev/fd"))
    total = sum(1 for _ in jsonl.read(path)) if is_regular and sys.stderr.isatty() else None
    folder = path.parent if is_regular else Path()
    sender = Sender(client, flags.timeout, _report_above_bar)
    try:
        # The exit would wait for a ThreadPoolExecutor's workers, and so for their retry delays.
        with ThreadPool(concurrency) as pool:
            calls = (
                pool.apply_async(_send_line, (sender, flags, folder, *line))
                for line in jsonl.read(path)
            )
            results = (call.get() for call in read_ahead(calls, _READ_AHEAD * concurrency) if call)
            num_answered, num_failed = _print_results(results, total)
    except BrokenPipeError:
        discard(sys.stdout)
        return _SIGPIPE_STATUS
    except KeyboardInterrupt:
        discard(sys.stdout)
        raise
    if not num_answered + num_failed:
        raise CommandError(f"{path} is empty")
    seconds = time.monotonic() - started
    print(f"{num_answered} answered and {num_failed} failed in {seconds:.1f} s", file=sys.stderr)
    return 1 if num_failed else 0


def _send_line(
    sender: Sender, flags: RequestFlags, folder: Path, number: int, line: str
) -> _Result:
    fields: dict[str, Any] = {}
    try:
        fields = jsonl.parse(line, number)
        request = jsonl.to_request(fields, flags.common_fields(), folder)
        return {"line": number, "response": as_dict(sender.send(request))}
    except ServerGone as error:
        raise CommandError(f"{error}; line {number} and those after it have no result") from None
    except (ValueError, CommandError, OSError) as error:
        code, message = grpc.StatusCode.INVALID_ARGUMENT, shortened(str(error), _MAX_MESSAGE_CHARS)
    except grpc.RpcError as error:
        code, message = error.code(), error.details() or ""
    failure = {"code": code.name, "message": message}
    if (request_id := fields.get("request_id")) and isinstance(request_id, str):
        failure["request_id"] = request_id
    return {"line": number, "error": failure}


def _report_above_bar(line: str) -> None:
    with tqdm.external_write_mode(sys.stderr):
        report(line)


def _print_results(results: Iterable[_Result], total: int | None) -> tuple[int, int]:
    """Returns how many lines were answered, and how many failed."""
    num_answered = num_failed = 0
    hide_bar: Any = tqdm.external_write_mode if sys.stdout.isatty() else contextlib.nullcontext
    with tqdm(total=total, unit=" requests", leave=False, disable=not sys.stderr.isatty()) as bar:
        for result in results:
            num_answered += "response" in result
            num_failed += "error" in result
            bar.set_postfix(failed=num_failed, refresh=False)
            bar.update()
            with hide_bar():
                print(json.dumps(result), flush=True)
    return num_answered, num_failed
