"""Producers allocate entries at the ring buffer's head, and the drain consumes them at its tail.

Each record has an int64 flag in device memory. The record is published once its flag holds its
sequence number, which is written after its bytes, and cancelled if it holds that number's negative.
"""

import itertools
import math
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from s1_telemetry.links import CpuLink
from s1_telemetry.records import Record

MAX_RECORDS = 1 << 14  # There are this many flags, so no more records can be undelivered.
_ALIGNMENT = 128
_FLAG_BYTES = torch.int64.itemsize


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    step: int
    metadata: Any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Entry(NamedTuple):
    sequence: int
    header: Header
    # Positions only grow, and are taken modulo the capacity. An entry never wraps around.
    start: int
    stop: int
    on_host: Tensor | None  # If this is set, it holds the record's bytes instead of the ring.


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _typed(data: Tensor, header: Header) -> Tensor:
    if not len(data):  # Torch cannot view an empty tensor as another dtype.
        return data.new_empty(header.shape, dtype=header.dtype)
    return data.view(header.dtype).view(header.shape)


class Ring:
    def __init__(self, link: CpuLink, nbytes: int) -> None:
        self.link = link
        self.capacity = _round_up(nbytes, _ALIGNMENT)
        self.num_reserved = 0
        self.head = 0  # The newest entry ends at this position.
        self._entries: deque[Entry] = deque()
        self._lock = threading.Lock()
        # Data and flags share one allocation, so running out of memory cannot leak either.
        memory = link.allocate(self.capacity + MAX_RECORDS * _FLAG_BYTES)
        self._data, self._flag_bytes = memory[: self.capacity], memory[self.capacity :]
        self._flags = self._flag_bytes.view(torch.int64)

    @property
    def tail(self) -> int:
        """The oldest undelivered entry starts at this position."""
        with self._lock:
            return self._entries[0].start if self._entries else self.head

    def allocate(self, header: Header, *, on_host: bool = False) -> Entry | None:
        """Returns None if there is no room. An entry on the host needs only a flag."""
        host_bytes = self.link.allocate_on_host(header.nbytes) if on_host else None
        nbytes = 0 if on_host else header.nbytes
        with self._lock:
            start = _round_up(self.head, _ALIGNMENT)
            if not self._entries or start % self.capacity + nbytes > self.capacity:
                start = _round_up(start, self.capacity)
            tail = self._entries[0].start if self._entries else start
            if start + nbytes - tail > self.capacity or len(self._entries) == MAX_RECORDS:
                return None
            entry = Entry(self.num_reserved + 1, header, start, start + nbytes, host_bytes)
            self.num_reserved, self.head = entry.sequence, entry.stop
            self._entries.append(entry)
        return entry

    def tensor(self, entry: Entry) -> Tensor:
        data = self._bytes(entry.start, entry.stop) if entry.on_host is None else entry.on_host
        return _typed(data, entry.header)

    def flag(self, sequence: int) -> Tensor:
        return self._flags[sequence % MAX_RECORDS]

    def cancel(self, header: Header) -> None:
        """Makes the drain skip the entry allocated for this header object, if there is one."""
        for entry in self.pending(self.num_reserved):
            if entry.header is header:
                self.flag(entry.sequence).fill_(-entry.sequence)

    def pending(self, through: int) -> list[Entry]:
        """Returns the undelivered entries with sequence numbers up to `through`."""
        with self._lock:
            return list(itertools.takewhile(lambda entry: entry.sequence <= through, self._entries))

    def consume(self, entries: list[Entry]) -> Iterator[Record]:
        """Copies out and frees `entries`, which must be the oldest, until one is unpublished."""
        # Flags are read before data, because only a set flag proves that the data is complete.
        flags = self._read_flags(entries)
        window, window_start = np.empty(0, np.uint8), 0
        for entry, flag in zip(entries, flags, strict=False):
            if entry.on_host is None:
                data, filled = np.empty(entry.stop - entry.start, np.uint8), 0
            else:
                data, filled = entry.on_host.numpy().copy(), len(entry.on_host)
            while filled < len(data):
                at = entry.start + filled
                if at >= window_start + len(window):  # One read serves many small entries.
                    window, window_start = self.link.read(self._bytes(at, entries[-1].stop)), at
                part = window[at - window_start : entry.stop - window_start]
                data[filled : filled + len(part)] = part
                filled += len(part)
            with self._lock:
                self._entries.popleft()
            if flag > 0:
                tensor = _typed(torch.from_numpy(data), entry.header)
                yield Record(entry.sequence, entry.header.step, tensor, entry.header.metadata)

    def release(self) -> None:
        """Frees the memory even if something, such as a traceback, still refers to the ring."""
        self._entries.clear()
        del self._data, self._flags, self._flag_bytes, self.link

    def _bytes(self, start: int, stop: int) -> Tensor:
        """Returns the bytes between two positions, cut short at the end of the buffer."""
        offset = start % self.capacity
        return self._data[offset : offset + stop - start]

    def _read_flags(self, entries: list[Entry]) -> list[int]:
        """Reads the entries' flags, and stops at the first that is not published or cancelled."""
        flags: list[int] = []
        while left := len(entries) - len(flags):
            first = entries[len(flags)].sequence
            offset = first % MAX_RECORDS * _FLAG_BYTES
            read = self.link.read(self._flag_bytes[offset : offset + left * _FLAG_BYTES])
            for sequence, flag in enumerate(read.view(np.int64).tolist(), first):
                if abs(flag) != sequence:
                    return flags
                flags.append(flag)
        return flags
