"""Gives the system back what a burst of large requests has left in glibc's heap.

glibc would keep it for good: hundreds of MiB, which creep up as each thread meets its largest
request. A little is better kept, since memory that has gone back costs page faults to use again.
"""

import ctypes
import platform
import threading
import time

import psutil

_SPARE_BYTES = 64 << 20
_POLL_SECONDS = 1
_M_ARENA_MAX = -8


class _Usage(ctypes.Structure):
    """`struct mallinfo2`."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)

    @property
    def bytes_in_use(self) -> int:
        return self.counts[4] + self.counts[7]  # hblkhd and uordblks.


def keep_trimmed() -> None:
    """For the whole process. Call it before other threads start."""
    if platform.libc_ver()[0] == "glibc" and hasattr(libc := ctypes.CDLL(None), "mallinfo2"):
        libc.mallinfo2.restype = _Usage
        libc.mallopt(_M_ARENA_MAX, 1)  # Trimming cannot shrink the others.
        threading.Thread(target=_trim, args=(libc,), name="s1-heap", daemon=True).start()


def _trim(libc: ctypes.CDLL) -> None:
    process = psutil.Process()

    def overhead() -> int:
        """Only its changes mean anything."""
        return process.memory_info().rss - libc.mallinfo2().bytes_in_use

    least = overhead()
    while True:
        time.sleep(_POLL_SECONDS)
        least = min(least, now := overhead())
        if now > least + _SPARE_BYTES:
            libc.malloc_trim(0)
            least = overhead()
