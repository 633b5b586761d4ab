"""The soak's `s1 record`, which must outlast a restart of the server."""

import contextlib
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow.parquet as pq


class Recording(NamedTuple):
    status: int
    decided: Counter[str]  # The keys are request ids.
    num_missed: int
    num_disconnections: int


class Recorder:
    def __init__(self, process: subprocess.Popen[str], folder: str) -> None:
        self._process, self._folder = process, folder

    def finish(self) -> Recording:
        self._process.terminate()
        self._process.communicate()
        columns = ["kind", "request_id", "missed", "reasons"]
        rows = pq.read_table(self._folder, columns=columns).to_pylist()
        gaps = [row for row in rows if row["kind"] == "gap"]
        return Recording(
            self._process.returncode,
            Counter(row["request_id"] for row in rows if row["kind"] == "decision"),
            sum(gap["missed"] for gap in gaps),
            sum("disconnected" in gap["reasons"] for gap in gaps),
        )


@contextlib.contextmanager
def recording(address: str) -> Iterator[Recorder]:
    """Yields once it has subscribed to every decision."""
    command = [sys.executable, "-P", "-m", "s1_server", "record", "--kind=decision"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [*command, f"--address={address}", folder], stderr=subprocess.PIPE, text=True
        ) as process,
    ):
        try:
            assert process.stderr.readline().startswith("Recording")
            yield Recorder(process, folder)
        finally:
            process.kill()
