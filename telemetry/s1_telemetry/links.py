"""All that differs between a GPU and a CPU: events, and how the host gets at the ring's bytes."""

import contextlib
import ctypes
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

_STAGING_BYTES = 16 << 20  # Pinning memory stalls CUDA, so a large ring passes through in parts.
_CAPTURE_MODE_RELAXED = 2


class Event(Protocol):
    def synchronize(self) -> None: ...


class CpuLink:
    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        """Memory for a ring, which reads as zeros from any thread."""
        return torch.from_numpy(np.zeros(count * dtype.itemsize, np.uint8)).view(dtype)

    def allocate_on_host(self, nbytes: int) -> Tensor:
        """Host memory that the device can write to."""
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def record_event(self) -> Event | None:
        """Marks the work queued so far on the current stream. None if work is never queued."""
        return None

    def synchronize(self) -> None:
        """Waits for the work queued on every stream."""

    def adopt_thread(self) -> None:
        """The drain thread calls it before its first `read`."""

    def read(self, memory: Tensor) -> np.ndarray:
        """Some of the first bytes of `memory`, if not all. Valid until the next call."""
        return memory.numpy()


class CudaLink(CpuLink):
    def __init__(self, device: torch.device, ring_bytes: int) -> None:
        self._device = device
        # Torch hands out a few streams in rotation; few others ask for this priority's.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._staging = self.allocate_on_host(min(ring_bytes, _STAGING_BYTES))
        self._staged = self._staging.numpy()

    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        with torch.cuda.stream(self._stream):  # The producer's stream may be far behind.
            memory = torch.zeros(count, dtype=dtype, device=self._device)
        self._stream.synchronize()
        return memory

    def allocate_on_host(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def record_event(self) -> Event:
        event = torch.cuda.Event(blocking=True)  # Its waiter sleeps, where the default would spin.
        event.record(torch.cuda.current_stream(self._device.index))
        return event

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def adopt_thread(self) -> None:
        torch.cuda.set_device(self._device)
        torch.cuda.set_stream(self._stream)
        # Otherwise this thread's waits would void a graph capture on any other thread, unless that
        # had asked for capture_error_mode="thread_local". Torch has no binding for it.
        with contextlib.suppress(OSError):
            mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

    def read(self, memory: Tensor) -> np.ndarray:
        nbytes = min(len(memory), len(self._staged))
        self._staging[:nbytes].copy_(memory[:nbytes])  # Waits for this thread's stream alone.
        return self._staged[:nbytes]


def link_to(device: torch.device, ring_bytes: int) -> CpuLink:
    return CudaLink(device, ring_bytes) if device.type == "cuda" else CpuLink()
