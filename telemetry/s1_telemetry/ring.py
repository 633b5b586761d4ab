"""The ring's memory and who holds which part of it. The producer claims; the drain thread takes.

A record is published when its mark holds its sequence number, which is written after its bytes.
It is cancelled when the mark holds that number's negative.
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

MAX_RECORDS = 1 << 14  # Reserved and not yet delivered. Each has a mark.
_ALIGNMENT = 128
_MARK_BYTES = torch.int64.itemsize


class Contents(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    step: int
    metadata: Any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Cell(NamedTuple):
    sequence: int
    contents: Contents
    # Positions count on through the laps. A cell never straddles two.
    start: int
    stop: int
    on_host: Tensor | None  # Holds the bytes instead of the ring.


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _typed(data: Tensor, contents: Contents) -> Tensor:
    if not len(data):  # Torch will not view no bytes as another type.
        return data.new_empty(contents.shape, dtype=contents.dtype)
    return data.view(contents.dtype).view(contents.shape)


class Ring:
    def __init__(self, link: CpuLink, nbytes: int) -> None:
        self.link = link
        self.capacity = _round_up(nbytes, _ALIGNMENT)
        self.num_reserved = 0
        self.head = 0  # Where the last cell ended.
        self._cells: deque[Cell] = deque()
        self._lock = threading.Lock()
        # One allocation, so that a failed build has no other to leave behind.
        memory = link.allocate(self.capacity + MAX_RECORDS * _MARK_BYTES, torch.uint8)
        self._data, self._mark_bytes = memory[: self.capacity], memory[self.capacity :]
        self._marks = self._mark_bytes.view(torch.int64)

    @property
    def tail(self) -> int:
        """Where the oldest undelivered cell starts."""
        with self._lock:
            return self._cells[0].start if self._cells else self.head

    def claim(self, contents: Contents, *, on_host: bool = False) -> Cell | None:
        """None if there is no room. A cell on the host needs none but for its mark."""
        host_bytes = self.link.allocate_on_host(contents.nbytes) if on_host else None
        nbytes = 0 if on_host else contents.nbytes
        with self._lock:
            start = _round_up(self.head, _ALIGNMENT)
            if not self._cells or start % self.capacity + nbytes > self.capacity:
                start = _round_up(start, self.capacity)
            tail = self._cells[0].start if self._cells else start
            if start + nbytes - tail > self.capacity or len(self._cells) == MAX_RECORDS:
                return None
            cell = Cell(self.num_reserved + 1, contents, start, start + nbytes, host_bytes)
            self.num_reserved, self.head = cell.sequence, cell.stop
            self._cells.append(cell)
        return cell

    def tensor(self, cell: Cell) -> Tensor:
        data = self._bytes(cell.start, cell.stop) if cell.on_host is None else cell.on_host
        return _typed(data, cell.contents)

    def mark(self, sequence: int) -> Tensor:
        return self._marks[sequence % MAX_RECORDS]

    def cancel(self, contents: Contents) -> None:
        """Has the drain skip the cell of these very contents, if there is one."""
        for cell in self.oldest(self.num_reserved):
            if cell.contents is contents:
                self.mark(cell.sequence).fill_(-cell.sequence)

    def oldest(self, through: int) -> list[Cell]:
        """The undelivered cells with sequence numbers up to `through`."""
        with self._lock:
            return list(itertools.takewhile(lambda cell: cell.sequence <= through, self._cells))

    def take(self, cells: list[Cell]) -> Iterator[Record]:
        """Copies out and frees `cells`, which are the oldest, until it meets an unpublished one."""
        marks = self._written_marks(cells)  # First: later cells' bytes may still be arriving.
        window, window_start = np.empty(0, np.uint8), 0
        for cell, mark in zip(cells, marks, strict=False):
            if cell.on_host is None:
                data, filled = np.empty(cell.stop - cell.start, np.uint8), 0
            else:
                data, filled = cell.on_host.numpy().copy(), len(cell.on_host)
            while filled < len(data):
                at = cell.start + filled
                if at >= window_start + len(window):  # One read serves many small cells.
                    window, window_start = self.link.read(self._bytes(at, cells[-1].stop)), at
                part = window[at - window_start : cell.stop - window_start]
                data[filled : filled + len(part)] = part
                filled += len(part)
            with self._lock:
                self._cells.popleft()
            if mark > 0:
                tensor = _typed(torch.from_numpy(data), cell.contents)
                yield Record(cell.sequence, cell.contents.step, tensor, cell.contents.metadata)

    def release(self) -> None:
        """Frees the memory even if something, such as a traceback, still refers to the ring."""
        self._cells.clear()
        del self._data, self._marks, self._mark_bytes, self.link

    def _bytes(self, start: int, stop: int) -> Tensor:
        """Cut short at the end of the lap."""
        offset = start % self.capacity
        return self._data[offset : offset + stop - start]

    def _written_marks(self, cells: list[Cell]) -> list[int]:
        """Of the cells before the first that is neither published nor cancelled."""
        marks: list[int] = []
        while left := len(cells) - len(marks):
            first = cells[len(marks)].sequence
            offset = first % MAX_RECORDS * _MARK_BYTES
            read = self.link.read(self._mark_bytes[offset : offset + left * _MARK_BYTES])
            for sequence, mark in enumerate(read.view(np.int64).tolist(), first):
                if abs(mark) != sequence:
                    return marks
                marks.append(mark)
        return marks
