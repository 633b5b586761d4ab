"""Sends a file of requests concurrently, and prints one result for each line in file order."""

import contextlib
import functools
import json
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from s1_client import Client
from s1_server.cli.predict import jsonl
from s1_server.cli.request import RequestFlags
from s1_server.cli.terminal import CommandError, as_json, discard_stdout, shortened

_SIGPIPE_STATUS = 141
_MAX_MESSAGE_CHARS = 600  # Protobuf's errors quote a bad value in full.
_READ_AHEAD = 4  # This many lines for each worker may be read before the oldest is answered.


class _Result(NamedTuple):
    json_line: str
    failed: bool


def send_file(client: Client, path: Path, flags: RequestFlags, concurrency: int) -> int:
    """Returns the command's exit status."""
    started = time.monotonic()
    # A pipe or standard input has no folder for relative paths, and cannot be read twice.
    is_regular = path.is_file() and path.parent not in (Path("/dev"), Path("/dev/fd"))
    total = sum(1 for _ in jsonl.read(path)) if is_regular and sys.stderr.isatty() else None
    send = functools.partial(_send_line, client, flags, path.parent if is_regular else Path())
    results = _map_in_order(send, jsonl.read(path), concurrency)
    try:
        num_answered, num_failed = _print_results(results, total)
    except BrokenPipeError:
        discard_stdout()
        return _SIGPIPE_STATUS
    except KeyboardInterrupt:
        discard_stdout()
        raise
    if not num_answered + num_failed:
        raise CommandError(f"{path} is empty")
    seconds = time.monotonic() - started
    print(f"{num_answered} answered and {num_failed} failed in {seconds:.1f} s", file=sys.stderr)
    return 1 if num_failed else 0


def _send_line(client: Client, flags: RequestFlags, folder: Path, line: jsonl.Line) -> _Result:
    fields: dict[str, Any] = {}
    try:
        fields = jsonl.parse(line)
        request = jsonl.to_request(fields, flags.common_fields(), folder)
        response = as_json(client.send(request, timeout=flags.timeout), indent=None)
        return _Result(f'{{"line": {line.number}, "response": {response}}}', failed=False)
    except (ValueError, CommandError, OSError) as error:
        code, message = grpc.StatusCode.INVALID_ARGUMENT, shortened(str(error), _MAX_MESSAGE_CHARS)
    except grpc.RpcError as error:
        code, message = error.code(), error.details() or ""
    failure = {"code": code.name, "message": message}
    if (request_id := fields.get("request_id")) and isinstance(request_id, str):
        failure["request_id"] = request_id
    return _Result(json.dumps({"line": line.number, "error": failure}), failed=True)


def _map_in_order(
    send: Callable[[jsonl.Line], _Result], lines: Iterable[jsonl.Line], concurrency: int
) -> Iterator[_Result]:
    """Works like `Executor.map`, which would read every line before it yields a result.

    A daemon thread reads the lines, so a pipe that is idle holds up neither output nor exit.
    """
    pool = ThreadPoolExecutor(concurrency)
    pending: queue.Queue[Future[_Result] | Exception | None] = queue.Queue(
        _READ_AHEAD * concurrency
    )

    def submit_all() -> None:
        try:
            for line in lines:
                pending.put(pool.submit(send, line))
            pending.put(None)
        except Exception as error:
            pending.put(error)

    threading.Thread(target=submit_all, daemon=True).start()
    for future in iter(pending.get, None):
        if isinstance(future, Exception):
            raise future
        yield future.result()


def _print_results(results: Iterable[_Result], total: int | None) -> tuple[int, int]:
    """Returns how many lines were answered, and how many failed."""
    from tqdm import tqdm

    num_answered = num_failed = 0
    hide_bar: Any = tqdm.external_write_mode if sys.stdout.isatty() else contextlib.nullcontext
    with tqdm(total=total, unit=" requests", leave=False, disable=not sys.stderr.isatty()) as bar:
        for result in results:
            num_answered += not result.failed
            num_failed += result.failed
            bar.set_postfix(failed=num_failed, refresh=False)
            bar.update()
            with hide_bar():
                print(result.json_line, flush=True)
    return num_answered, num_failed
