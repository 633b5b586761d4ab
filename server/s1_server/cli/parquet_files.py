"""Rolling Parquet files. A file gets its name only when whole, so a kill spoils none."""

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
from s1_server.cli.parquet_rows import SCHEMA, to_row

_ROW_BYTES = 512  # About what a row takes in memory, beside its values.
_REPETITIVE = [field.name for field in SCHEMA if field.type == pa.string()]


class RollingFiles:
    """A timer finishes a file also while no records come. If that fails it calls `on_failure`."""

    def __init__(
        self, folder: Path, max_bytes: int, max_seconds: float, on_failure: Callable[[], None]
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # Fail now rather than with records in hand.
        self.num_records = self.num_files = 0
        self._folder, self._max_bytes, self._on_failure = folder, max_bytes, on_failure
        self._max_seconds = min(max_seconds, threading.TIMEOUT_MAX)
        self._run = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(3)}"
        self._rows: list[dict[str, Any]] = []
        self._bytes = 0
        self._timer: threading.Timer | None = None
        self._failure: OSError | None = None
        self._lock = threading.Lock()

    def add(self, record: Record) -> None:
        row = to_row(record, self._run)
        with self._lock:
            if not self._rows:
                self._timer = threading.Timer(self._max_seconds, self._on_timer)
                self._timer.start()
            self._rows.append(row)
            arrays = (value.nbytes for value in row.values() if isinstance(value, np.ndarray))
            self._bytes += _ROW_BYTES + (sum(arrays) or record.ByteSize())
            if self._bytes >= self._max_bytes:
                self._finish_file()

    def close(self) -> None:
        with self._lock:
            self._finish_file()
        if self._failure:
            raise self._failure

    def _on_timer(self) -> None:
        try:
            with self._lock:
                if threading.current_thread() is self._timer:  # Else its file filled up meanwhile.
                    self._finish_file()
        except OSError as error:
            self._failure = error
            self._on_failure()

    def _finish_file(self) -> None:
        """If it fails, the rows stay for another try."""
        if self._timer:
            self._timer.cancel()
        if not self._rows:
            return
        path = self._folder / f"{self._run}-{self.num_files:06}.parquet"
        partial = path.with_name(f".{path.stem}.partial")  # Readers of a folder skip such names.
        try:
            with partial.open("wb") as file:
                table = pa.Table.from_pylist(self._rows, SCHEMA)
                pq.write_table(table, file, use_dictionary=_REPETITIVE)
                file.flush()
                os.fsync(file.fileno())
            partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)
        self.num_files += 1
        self.num_records += len(self._rows)
        self._rows, self._bytes = [], 0
