"""A link holds all that differs between a GPU and a CPU: allocation, events and host reads."""

import contextlib
import ctypes

import numpy as np
import torch
from torch import Tensor

_STAGING_BYTES = 16 << 20  # Pinning memory stalls CUDA, so a large ring is read in parts.
_CAPTURE_MODE_RELAXED = 2


class CpuLink:
    def allocate(self, nbytes: int) -> Tensor:
        """Allocates a ring's memory, which reads as zeros from any thread once this returns."""
        return torch.from_numpy(np.zeros(nbytes, np.uint8))

    def allocate_on_host(self, nbytes: int) -> Tensor:
        """Allocates host memory that the device can write to."""
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def record_event(self) -> torch.cuda.Event | None:
        """Records an event on the current stream. A CPU queues no work, and so needs none."""
        return None

    def synchronize(self) -> None:
        """Waits for the work queued on every stream."""

    def set_up_thread(self) -> None:
        """Prepares the drain thread, before its first `read`."""

    def read(self, memory: Tensor) -> np.ndarray:
        """Returns a prefix of `memory`, or all of it. The result is valid until the next call."""
        return memory.numpy()


class CudaLink(CpuLink):
    def __init__(self, device: torch.device, ring_bytes: int) -> None:
        self._device = device
        # Torch reuses a small pool of streams for each priority, and this pool has few other users.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._staging = self.allocate_on_host(min(ring_bytes, _STAGING_BYTES))
        self._staged = self._staging.numpy()

    def allocate(self, nbytes: int) -> Tensor:
        with torch.cuda.stream(self._stream):  # The producer's stream may be far behind.
            memory = torch.zeros(nbytes, dtype=torch.uint8, device=self._device)
        self._stream.synchronize()
        return memory

    def allocate_on_host(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def record_event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(blocking=True)  # The drain then sleeps on it instead of spinning.
        event.record(torch.cuda.current_stream(self._device.index))
        return event

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def set_up_thread(self) -> None:
        torch.cuda.set_device(self._device)
        torch.cuda.set_stream(self._stream)
        # In CUDA's default capture mode, this thread's waits would invalidate a graph capture on
        # any other thread. Torch has no binding for the call that relaxes the mode.
        with contextlib.suppress(OSError):
            mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

    def read(self, memory: Tensor) -> np.ndarray:
        nbytes = min(len(memory), len(self._staged))
        self._staging[:nbytes].copy_(memory[:nbytes])  # This waits only for the drain's stream.
        return self._staged[:nbytes]


def link_to(device: torch.device, ring_bytes: int) -> CpuLink:
    return CudaLink(device, ring_bytes) if device.type == "cuda" else CpuLink()
