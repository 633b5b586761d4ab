"""Writes records to a series of Parquet files.

A file gets its final name only when it is complete, so a killed process leaves no corrupt file.
"""

import contextlib
import os
import secrets
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from s1.v1.decision_pb2 import GAP_REASON_DISCONNECTED, Record
from s1_server.cli.record.schema import SCHEMA, to_row
from s1_server.cli.terminal import CommandError

_ROW_BYTES = 512  # A row takes about this much memory, apart from its arrays.
_DICTIONARY_COLUMNS = [field.name for field in SCHEMA if field.type == pa.string()]


class RollingWriter:
    def __init__(self, folder: Path, max_bytes: int, max_seconds: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # Fail before any record is buffered.
        self.num_records = self.num_files = 0
        self._folder, self._max_bytes, self._max_seconds = folder, max_bytes, max_seconds
        self._run_id = _new_run_id()
        self._rows: list[dict[str, Any]] = []
        self._num_bytes = 0
        self._deadline = 0.0

    @property
    def num_unwritten(self) -> int:
        return len(self._rows)

    def add(self, record: Record) -> None:
        """A disconnection's gap begins a new run, since sequences and steps may start again."""
        gap_end = None
        if GAP_REASON_DISCONNECTED in record.gap.reasons:
            gap_end = time.time_ns() // 1000  # Such a gap comes as soon as it is over.
            self.finish_file()
            self._run_id = _new_run_id()
        if not self._rows:
            self._deadline = time.monotonic() + self._max_seconds
        row = to_row(record, self._run_id) | {"end_time": gap_end}
        self._rows.append(row)
        arrays = (value.nbytes for value in row.values() if isinstance(value, np.ndarray))
        self._num_bytes += _ROW_BYTES + (sum(arrays) or record.ByteSize())

    def finish_file_if_due(self) -> None:
        if self._num_bytes >= self._max_bytes or time.monotonic() >= self._deadline:
            self.finish_file()

    def finish_file(self) -> None:
        """If the write fails, the rows stay buffered for another attempt."""
        if not self._rows:
            return
        path = self._folder / f"{self._run_id}-{self.num_files:06}.parquet"
        partial = path.with_name(f".{path.stem}.partial")  # Parquet readers skip hidden files.
        try:
            partial.touch(0o600)  # Records show what other people asked.
            with partial.open("wb") as file:
                table = pa.Table.from_pylist(self._rows, SCHEMA)
                pq.write_table(table, file, use_dictionary=_DICTIONARY_COLUMNS)
                file.flush()
                os.fsync(file.fileno())
            partial.rename(path)
        except OSError as error:
            raise CommandError(f"cannot write {path}: {error.strerror or error}") from None
        finally:
            with contextlib.suppress(OSError):  # This must not hide why the write failed.
                partial.unlink()
        self.num_files += 1
        self.num_records += len(self._rows)
        self._rows, self._num_bytes = [], 0


def _new_run_id() -> str:
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(3)}"
