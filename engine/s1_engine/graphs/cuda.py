"""Captures CUDA graphs into one shared memory pool.

Sharing is safe because graphs replay one at a time and keep nothing in the pool between replays.
"""

import contextlib

import torch

from s1_engine.graphs.program import Capturer, Graph, Launch


class CudaCapturer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Nothing may run eagerly on this stream. Destroying a graph can free the stream's cuBLAS
        # workspace (pytorch#193402); that is harmless only if it was allocated in the pool.
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._num_graphs = 0

    def capture(self, launch: Launch) -> Graph:
        graph = torch.cuda.CUDAGraph()
        self._num_graphs += 1
        try:
            with torch.cuda.stream(self._stream):
                # The default mode would fail the capture when another thread touches CUDA.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    launch()
                finally:
                    self._end_capture(graph)
        except BaseException:
            self.release(graph)
            raise
        return graph

    def release(self, graph: Graph) -> None:
        assert isinstance(graph, torch.cuda.CUDAGraph)
        torch.cuda.current_stream().synchronize()  # It may still be replaying.
        graph.reset()
        self._num_graphs -= 1
        if not self._num_graphs:  # A pool dies with its last graph, and cannot be used again.
            torch.cuda.empty_cache()
            self._pool = torch.cuda.graph_pool_handle()

    def pool_bytes(self) -> int:
        segments = torch.cuda.memory_snapshot(self._pool)
        return sum(segment["total_size"] for segment in segments)

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # When CUDA has voided a capture, torch may leave its allocator recording to the pool,
            # which would fail every later capture. The first call raises if it has not.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
                torch._C._cuda_releasePool(self._device.index, self._pool)
            raise


def capturer_for(device: torch.device) -> Capturer | None:
    return CudaCapturer(device) if device.type == "cuda" else None
