"""Writes records to a series of Parquet files.

A file gets its final name only when it is complete, so a killed process leaves no corrupt file.
"""

import os
import secrets
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from s1.v1.decision_pb2 import Record
from s1_server.cli.record.schema import SCHEMA, to_row

_ROW_BYTES = 512  # A row takes about this much memory, apart from its arrays.
_DICTIONARY_COLUMNS = [field.name for field in SCHEMA if field.type == pa.string()]


class RollingWriter:
    def __init__(self, folder: Path, max_bytes: int, max_seconds: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # Fail before any record is buffered.
        self.num_records = self.num_files = 0
        self._folder, self._max_bytes, self._max_seconds = folder, max_bytes, max_seconds
        self._run_id = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(3)}"
        self._rows: list[dict[str, Any]] = []
        self._num_bytes = 0
        self._deadline = 0.0

    def add(self, record: Record) -> None:
        if not self._rows:
            self._deadline = time.monotonic() + self._max_seconds
        row = to_row(record, self._run_id)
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
            with partial.open("wb") as file:
                table = pa.Table.from_pylist(self._rows, SCHEMA)
                pq.write_table(table, file, use_dictionary=_DICTIONARY_COLUMNS)
                file.flush()
                os.fsync(file.fileno())
            partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)
        self.num_files += 1
        self.num_records += len(self._rows)
        self._rows, self._num_bytes = [], 0
