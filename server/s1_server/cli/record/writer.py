"""Writes records to a series of Parquet files.

A file gets its final name only when it is complete, so a killed process leaves no corrupt file.
"""

import os
import secrets
import tempfile
import threading
import time
from collections.abc import Callable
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
    """Finishes a file by size or on a timer. If the timer's write fails, it calls `on_failure`."""

    def __init__(
        self, folder: Path, max_bytes: int, max_seconds: float, on_failure: Callable[[], None]
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # Fail before any record is buffered.
        self.num_records = self.num_files = 0
        self._folder, self._max_bytes, self._on_failure = folder, max_bytes, on_failure
        self._max_seconds = min(max_seconds, threading.TIMEOUT_MAX)
        self._run_id = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(3)}"
        self._rows: list[dict[str, Any]] = []
        self._num_bytes = 0
        self._timer: threading.Timer | None = None
        self._failure: OSError | None = None
        self._lock = threading.Lock()

    def add(self, record: Record) -> None:
        row = to_row(record, self._run_id)
        with self._lock:
            if not self._rows:
                self._timer = threading.Timer(self._max_seconds, self._on_timer)
                self._timer.start()
            self._rows.append(row)
            arrays = (value.nbytes for value in row.values() if isinstance(value, np.ndarray))
            self._num_bytes += _ROW_BYTES + (sum(arrays) or record.ByteSize())
            if self._num_bytes >= self._max_bytes:
                self._finish_file()

    def close(self) -> None:
        with self._lock:
            self._finish_file()
        if self._failure:
            raise self._failure

    def _on_timer(self) -> None:
        try:
            with self._lock:
                # The file may have filled up, and another begun, while this timer was waiting.
                if threading.current_thread() is self._timer:
                    self._finish_file()
        except OSError as error:
            self._failure = error
            self._on_failure()

    def _finish_file(self) -> None:
        """If the write fails, the rows stay buffered for another attempt."""
        if self._timer:
            self._timer.cancel()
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
