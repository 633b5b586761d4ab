"""Reads the requests that `s1 record` has stored, each with the decision that it got."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from s1_server.cli.record.schema import FORMAT_VERSION, VERSION_KEY
from s1_server.cli.terminal import CommandError

_KINDS = pa.array(["request", "decision", "gap"])
_COLUMNS = ["run", "replica", "time", "kind", "request_id", "tags", "fingerprint"]
_COLUMNS += "request", "answers", "missed", "missed_by_kind"
_ROWS_AT_ONCE = 64  # A request may have a megabyte of text.


class RecordedAnswer(NamedTuple):
    question_id: str
    choice: str
    confidence: float
    probabilities: dict[str, float]


class Recorded(NamedTuple):
    request_id: str
    tags: dict[str, str]
    fingerprint: str
    line: str  # This is a line of a file of requests, whose paths start at the recording's folder.
    answers: list[RecordedAnswer]  # It is empty if the model failed, or the decision was missed.

    @property
    def name(self) -> str:
        return f"request {self.request_id}"

    def fields(self) -> dict[str, Any]:
        return json.loads(self.line)


class Recording:
    """Counts, as it is read, what it lacks. Files that appear later are not part of it."""

    def __init__(self, folder: Path) -> None:
        self._paths = sorted(path for path in folder.iterdir() if path.suffix == ".parquet")
        if not self._paths:
            raise CommandError(f"{folder} holds no recording; `s1 record` makes one")
        self.num_requests = self.num_without_inputs = self.num_gaps = 0

    def __iter__(self) -> Iterator[Recorded]:
        """Callers may reuse an id, so a decision belongs to the request that has its time too."""
        self.num_requests = self.num_without_inputs = self.num_gaps = 0
        waiting: dict[str | None, dict[str, Any]] = {}  # It has each replica's latest request.
        for row in (row for path in self._paths for row in _rows(path)):
            if row["kind"] == "gap":
                kinds = {kind for kind, _ in row["missed_by_kind"]}
                self.num_gaps += not row["missed"] or bool(kinds & {"request", "decision"})
                continue
            asked = waiting.pop(row.get("replica"), None)
            if asked and row["kind"] == "decision" and _key(asked) == _key(row):
                yield _recorded(asked, row["answers"])
                continue
            if asked:
                yield _recorded(asked, [])
            if row["kind"] == "request":
                self.num_requests += 1
                waiting[row["replica"]] = row
            else:
                self.num_without_inputs += 1
        yield from (_recorded(asked, []) for asked in waiting.values())


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    """A file of an earlier release lacks some of the columns."""
    try:
        with pq.ParquetFile(path) as file:
            version = (file.schema_arrow.metadata or {}).get(VERSION_KEY)
            if version != FORMAT_VERSION:
                cause = "is of a later release" if version else "was not written by `s1 record`"
                raise CommandError(f"{path} {cause}")
            columns = [name for name in _COLUMNS if name in file.schema_arrow.names]
            for rows in file.iter_batches(_ROWS_AT_ONCE, columns=columns):
                yield from rows.filter(pc.is_in(rows["kind"], _KINDS)).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise CommandError(f"cannot read {path}: {error}") from None


def _key(row: dict[str, Any]) -> tuple[Any, ...]:
    return row["run"], row["request_id"], row["time"]


def _recorded(row: dict[str, Any], answers: list[dict[str, Any]]) -> Recorded:
    own = [
        RecordedAnswer(a["question_id"], a["choice"], a["confidence"], dict(a["probabilities"]))
        for a in answers
    ]
    tags = dict(row["tags"] or ())
    return Recorded(row["request_id"], tags, row["fingerprint"], row["request"], own)
