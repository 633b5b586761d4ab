"""Writes records to a series of Parquet files, and their requests' images beside them.

A file gets its final name only when it is complete, so a killed process leaves no corrupt file.
"""

import contextlib
import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from blake3 import blake3

from s1.v1.decision_pb2 import GAP_REASON_DISCONNECTED, Image, Record
from s1_engine.core import strict_json
from s1_engine.inputs import images
from s1_server.cli.batch import jsonl
from s1_server.cli.record.schema import SCHEMA, to_row
from s1_server.cli.terminal import CommandError

_IMAGE_FOLDER = "_images"  # Parquet readers skip a name that starts with an underscore.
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
        self._images: dict[str, bytes] = {}  # These are new, and go with the rows.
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
        row: dict[str, Any] = to_row(record, self._run_id) | {"end_time": gap_end}
        if record.HasField("request"):
            files = list(map(self._keep_image, record.request.images))
            row["request"] = strict_json.dumps(jsonl.to_fields(record.request, files))
        self._rows.append(row)
        arrays = (value.nbytes for value in row.values() if isinstance(value, np.ndarray))
        size = sum(arrays) or len(row.get("request", "")) or record.ByteSize()
        self._num_bytes += _ROW_BYTES + size

    def finish_file_if_due(self) -> None:
        if self._num_bytes >= self._max_bytes or time.monotonic() >= self._deadline:
            self.finish_file()

    def finish_file(self) -> None:
        """If the write fails, the rows stay buffered for another attempt."""
        if not self._rows:
            return
        for name, data in self._images.items():  # A row never names an image that is not there.
            with _creating(self._folder / name) as file:
                file.write(data)
        with _creating(self._folder / f"{self._run_id}-{self.num_files:06}.parquet") as file:
            table = pa.Table.from_pylist(self._rows, SCHEMA)
            pq.write_table(table, file, use_dictionary=_DICTIONARY_COLUMNS)
        self.num_files += 1
        self.num_records += len(self._rows)
        self._rows, self._images, self._num_bytes = [], {}, 0

    def _keep_image(self, image: Image) -> str:
        """Returns its path within the folder, which is the same for the same bytes."""
        data = image.data
        suffix = "rgb" if image.HasField("rgb_size") else str(images.type_of(data)).lower()
        name = f"{_IMAGE_FOLDER}/{blake3(data).hexdigest(16)}.{suffix}"
        if name not in self._images and not (self._folder / name).exists():
            self._images[name] = data
            self._num_bytes += len(data)
        return name


@contextlib.contextmanager
def _creating(path: Path) -> Iterator[BinaryIO]:
    """Parquet readers skip hidden files, and another recorder may be writing the same image."""
    partial = path.with_name(f".{path.stem}-{secrets.token_hex(3)}.partial")
    try:
        path.parent.mkdir(0o700, exist_ok=True)
        partial.touch(0o600)  # Records show what other people asked.
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.rename(path)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):  # This must not hide why the write failed.
            partial.unlink()


def _new_run_id() -> str:
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(3)}"
