"""The kernel benchmarks share these helpers for random inputs and for timing with CUDA events."""

import statistics
from collections.abc import Callable, Sequence

import torch

DEVICE = torch.device("cuda")


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def medians_ms(calls: dict[object, Callable[[], object]], rounds: int) -> dict[object, float]:
    """Times the calls in interleaved rounds, so that a drifting GPU clock affects all alike."""
    samples: dict[object, list[float]] = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            call()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end))
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def graphed(launches: Sequence[Callable[[], object]]) -> Callable[[], None]:
    """Captures the launches in one CUDA graph, to leave out host overhead. Returns its replay."""
    launches[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for launch in launches:
            launch()
    return graph.replay
