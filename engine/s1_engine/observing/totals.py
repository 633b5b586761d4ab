"""What all watchers together have read and missed since start-up. Any thread."""

import threading

from s1_engine.core.messages import RecordKind
from s1_engine.observing.records import GapReason


class Totals:
    def __init__(self) -> None:
        self._records: dict[str, int] = dict.fromkeys(map(str, RecordKind), 0)
        self._missed: dict[str, int] = dict.fromkeys(map(str, GapReason), 0)
        self._lock = threading.Lock()

    def add_records(self, kind: RecordKind, count: int) -> None:
        with self._lock:
            self._records[kind] += count

    def add_missed(self, reason: GapReason, count: int) -> None:
        with self._lock:
            self._missed[reason] += count

    def records(self) -> dict[str, int]:
        return self._records.copy()

    def missed(self) -> dict[str, int]:
        return self._missed.copy()
