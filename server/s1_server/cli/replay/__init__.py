"""`s1 replay` sends a recording's requests again, or writes them out as a file of requests."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator
from json import dumps
from pathlib import Path
from typing import Any

from s1.v1 import decision_pb2 as pb
from s1_engine.core import strict_json
from s1_server.cli import batch
from s1_server.cli.batch import jsonl
from s1_server.cli.batch.sender import Sender
from s1_server.cli.connection import ConnectionFlags
from s1_server.cli.flags import Fraction, PositiveInt
from s1_server.cli.replay.comparison import Choice, Comparison
from s1_server.cli.replay.recording import Recorded, Recording
from s1_server.cli.replay.selection import REPLAY_TAG, SelectionFlags
from s1_server.cli.terminal import CommandError, print_table, printable, report, shortened

_CPU_TOLERANCE = 1e-5  # On a CPU, the other requests in a step move an answer by up to this.
_SHOWN_CHANGES = 20


def run(
    folder: Path,
    /,
    *,
    tolerance: Fraction | None = None,
    json: bool = False,
    write: Path | None = None,
    concurrency: PositiveInt = 8,
    timeout: float | None = None,
    selection: SelectionFlags = SelectionFlags(),
    connection: ConnectionFlags = ConnectionFlags(),
) -> int:
    """Send a recording's requests to a running server. Exit 1 if any answer changed or failed.

    Args:
        folder: What `s1 record --kind request` has written.
        tolerance: How far a probability may move. By default, 0 on a GPU and 1e-5 on a CPU.
        json: Print the summary and every change as JSON.
        write: Send nothing, and write the requests to this new file, for explain, predict or eval.
        concurrency: How many requests are in flight at once.
        timeout: Each call's deadline in seconds.
    """
    recording = Recording(folder)
    if write:
        count = _write(_selected(recording, selection), folder, write)
        report(f"Wrote {count} requests to {write}")
        return 0
    total = batch.count_for_bar(each for each in recording if selection.admits(each))
    selected, num_undecided = _selected(recording, selection), 0
    with connection.connect() as client:
        sender = Sender(client, timeout)
        default = _CPU_TOLERANCE if sender.server_info.device == "cpu" else 0.0
        comparison = Comparison(tolerance=default if tolerance is None else tolerance)

        def send(recorded: Recorded) -> pb.PredictResponse | None:
            return sender.send(_as_replay(recorded, folder)) if recorded.answers else None

        with batch.in_order(send, selected, concurrency, total) as results:
            for recorded, result in results:
                if result:
                    comparison.add(recorded, result)
                else:
                    num_undecided += 1
    if num_undecided:
        report(f"Left out {num_undecided} requests that have no decision to compare with")
    if not (comparison.requests or comparison.failed):
        raise CommandError("nothing could be compared")
    comparison.changes.sort(key=lambda change: -change.move)
    if json:
        print(dumps(dataclasses.asdict(comparison), indent=2))
    else:
        _print(comparison)
    return 1 if comparison.changes or comparison.failed else 0


def _selected(recording: Recording, selection: SelectionFlags) -> Iterator[Recorded]:
    """Fails at once if there is none, and says at the end what the recording lacks."""
    selected = filter(selection.admits, recording)
    if first := next(selected, None):
        return _noting_losses(itertools.chain([first], selected), recording, selection)
    if recording.num_requests:
        raise CommandError(f"none of the recording's {recording.num_requests} requests is selected")
    raise CommandError(
        "the recording has no requests; they take `s1 serve --record-inputs`, "
        "and `s1 record --kind request`"
    )


def _noting_losses(
    selected: Iterable[Recorded], recording: Recording, selection: SelectionFlags
) -> Iterator[Recorded]:
    unseen = set(selection.request_id)
    for recorded in selected:
        unseen.discard(recorded.request_id)
        yield recorded
    for request_id in sorted(unseen):
        report(f"No selected request has the id {request_id}")
    if count := recording.num_without_inputs:
        report(f"The recording has {count} decisions without their requests")
    if count := recording.num_gaps:
        report(f"The recording has {count} gaps, in which requests may have been missed")


def _as_replay(recorded: Recorded, folder: Path) -> pb.PredictRequest:
    """It gets a new id and tag, so that a recorder does not take it for part of the episode."""
    fields = recorded.fields() | {"request_id": "", "tags": {REPLAY_TAG: recorded.request_id}}
    fields.pop("capture", None)
    return jsonl.to_request(fields, {}, folder)


def _write(selected: Iterable[Recorded], folder: Path, path: Path) -> int:
    if path.exists():  # It may have been labelled since.
        raise CommandError(f"{path} exists; remove it, or choose another --write")
    path.touch(0o600)  # It is as private as the recording.
    count = 0
    try:
        with path.open("w", encoding="utf-8") as file:
            for recorded in selected:
                print(_line(recorded, folder.resolve(), path.resolve().parent), file=file)
                count += 1
    except BaseException:
        path.unlink()
        raise
    return count


def _line(recorded: Recorded, folder: Path, start: Path) -> str:
    fields = dict[str, Any](request_id=recorded.request_id) | recorded.fields()
    fields["labels"] = {question["id"]: None for question in fields["questions"]}
    for image in fields.get("images", []):
        image["file"] = os.path.relpath(folder / image["file"], start)
    return strict_json.dumps(fields)


def _print(comparison: Comparison) -> None:
    def shown(own: Choice) -> str:
        return f"{shortened(own.choice, 40)} at {own.probability:.1%}"

    if changes := comparison.changes:
        print_table(
            ["request", "question", "recorded", "now", "move"],
            (
                [c.request_id, c.question_id, shown(c.before), shown(c.after), f"{c.move:.3g}"]
                for c in changes[:_SHOWN_CHANGES]
            ),
        )
    if len(changes) > _SHOWN_CHANGES:
        print(f"These are the {_SHOWN_CHANGES} largest moves; --json lists all.")
    for each in comparison.failed:
        print(printable(f"Request {each['request_id']} failed: {each['message']}"))
    if comparison.requests:
        old, new = map(" and ".join, (comparison.recorded_fingerprints, comparison.fingerprints))
        print(printable(f"Fingerprint {new}, " + ("as recorded" if old == new else f"was {old}")))
    print(
        f"{len(changes)} of {comparison.answers} answers changed in {comparison.requests} "
        f"requests, {comparison.changed_choices} to another choice; the largest move is "
        f"{comparison.largest_move:.3g}; {len(comparison.failed)} requests failed"
    )
