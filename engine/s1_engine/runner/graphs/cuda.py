"""Captures CUDA graphs into one shared memory pool.

Sharing is safe because graphs replay one at a time and keep nothing in the pool between replays.
"""

import contextlib

import torch
from torch.cuda import CUDAGraph

from s1_engine.runner.graphs.program import Launch

# Torch's allocator of pinned memory may keep a pointer to each of these for good.
_voided_graphs: list[CUDAGraph] = []


class Capturer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Nothing may run eagerly on this stream. Destroying a graph can free the stream's cuBLAS
        # workspace (pytorch#193402); that is harmless only if it was allocated in the pool.
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._pools: dict[CUDAGraph, tuple[int, int]] = {}  # It maps each live graph to its pool.

    def capture(self, launch: Launch) -> CUDAGraph:
        if self._pool not in self._pools.values():  # A pool dies with its last graph.
            self._pool = torch.cuda.graph_pool_handle()
        graph = CUDAGraph()
        with torch.cuda.stream(self._stream):
            # The default mode would fail the capture when another thread touches CUDA.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                launch()
            except BaseException:
                self._end_capture(graph)
                graph.reset()  # Left to the garbage collector, this could void a later capture.
                raise
            self._end_capture(graph)
        self._pools[graph] = self._pool
        return graph

    def release(self, graph: CUDAGraph) -> None:
        torch.cuda.current_stream().synchronize()  # It may still be replaying.
        graph.reset()
        if self._pools.pop(graph) not in self._pools.values():
            torch.cuda.empty_cache()

    def pool_bytes(self) -> int:
        pools = set(self._pools.values())
        return sum(part["total_size"] for p in pools for part in torch.cuda.memory_snapshot(p))

    def _end_capture(self, graph: CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # When CUDA voids a capture, torch may leave its allocators recording to the pool. The
            # device's can be told to stop (the first call raises if it has); the host's cannot, so
            # later graphs need another pool, and with it another stream's workspace.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
                torch._C._cuda_releasePool(self._device.index, self._pool)
            _voided_graphs.append(graph)
            self._stream = torch.cuda.Stream(self._device)
            self._pool = torch.cuda.graph_pool_handle()
            raise


def capturer_for(device: torch.device) -> Capturer | None:
    return Capturer(device) if device.type == "cuda" else None
