"""Latency and throughput as clients are added, and a short request's beside a 64K-token one.

Takes the settings of `s1 serve`: python benchmarks/latency_under_load.py --plot load.png

Each client sends a new screen as soon as it has its answer. gRPC gives them one connection.
"""

import asyncio
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from long_trees import tree_of
from matplotlib.figure import Figure

from s1.v1.decision_pb2 import PredictRequest
from s1_client import AsyncClient, Client
from s1_engine import Settings
from s1_server import cases
from s1_server.cli.command import run_command
from s1_server.cli.flags import SettingsFlags
from s1_server.cli.process import started_server
from s1_server.cli.terminal import print_table

CLIENTS = (1, 2, 4, 8, 16, 32)
# The screens that each case goes round. The cache holds far fewer, and `measure` checks that.
SCREENS = {"640x480-8-distinct": 200, "text-139": 10_000}
WARM_UP_SECONDS = 0.7  # At least one answer to each client.
LONG_REQUESTS = 3


class Point(NamedTuple):
    clients: int
    rate: float
    median: float
    p99: float


class Call(NamedTuple):
    started: float
    ended: float


async def closed_loop(
    address: str, requests: Iterator[PredictRequest], goes_on: Callable[[], bool]
) -> list[Call]:
    calls = []
    async with AsyncClient(address) as client:
        while goes_on():
            request, started = next(requests), time.perf_counter()
            await client.predict(request.questions, image=request.image, text=request.text)
            calls.append(Call(started, time.perf_counter()))
    return calls


def percentiles(calls: list[Call], *which: float) -> list[float]:
    return np.percentile([1000 * (call.ended - call.started) for call in calls], which).tolist()


async def measure(
    address: str, requests: Iterator[PredictRequest], clients: int, seconds: float
) -> Point:
    start = time.perf_counter() + WARM_UP_SECONDS

    def goes_on() -> bool:
        return time.perf_counter() < start + seconds

    async with AsyncClient(address) as client:
        hits = (await client.server_info()).cache.hits
        loops = (closed_loop(address, requests, goes_on) for _ in range(clients))
        calls = itertools.chain.from_iterable(await asyncio.gather(*loops))
        assert (await client.server_info()).cache.hits == hits, "a screen was not new"
    timed = [call for call in calls if start <= call.ended < start + seconds]
    return Point(clients, len(timed) / seconds, *percentiles(timed, 50, 99))


async def beside_long(address: str, short: Iterator[PredictRequest], long: PredictRequest) -> None:
    async with AsyncClient(address) as client:
        calls, long_ms = [], []
        for _ in range(LONG_REQUESTS):
            answered = asyncio.Event()
            loop = asyncio.create_task(
                closed_loop(address, short, lambda e=answered: not e.is_set())
            )
            response = await client.predict(long.questions, text=long.text, skip_cache=True)
            answered.set()
            # Only while the model is at it: until then, short requests have the card to themselves.
            first_step = time.perf_counter() - response.timing.model_ms / 1000
            calls += (call for call in await loop if call.ended > first_step)
            long_ms.append(response.timing.total_ms)
    median, slowest = percentiles(calls, 50, 100)
    print(
        f"Beside {response.usage.prompt_tokens} tokens, which took {np.median(long_ms):.0f} ms, "
        f"{len(calls)} calls of text-139 had a median of {median:.0f} ms and at most {slowest:.0f}."
    )


def draw_curves(curves: dict[str, list[Point]], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (name, points) in zip(figure.subplots(1, len(curves)), curves.items(), strict=True):
        _, rates, medians, p99s = zip(*points, strict=True)
        axes.plot(rates, medians, "o-", label="median")
        axes.plot(rates, p99s, ".--", label="p99")
        for point in points:
            place = point.rate, point.median
            axes.annotate(str(point.clients), place, (6, -9), textcoords="offset points")
        axes.set(title=name, xlabel="requests a second", ylabel="ms at the client")
        axes.set(xlim=(0, 1.12 * max(rates)), ylim=(0, None))
        axes.legend(title="numbers count clients", loc="upper left")
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


def main(
    *, seconds: float = 5, plot: Path | None = None, settings: SettingsFlags = Settings()
) -> None:
    """Measure latency and throughput as clients are added.

    Args:
        seconds: How long each point is measured.
        plot: Draw the curves in this file.
    """
    bundled = cases.load()
    requests = {
        name: itertools.cycle([cases.variant(bundled[name], number) for number in range(count)])
        for name, count in SCREENS.items()
    }
    with started_server(settings) as (address, _), Client(address) as client:
        info, curves = client.server_info(), {}
        for name, own in requests.items():
            curves[name] = [asyncio.run(measure(address, own, n, seconds)) for n in CLIENTS]
            rows = ([str(p.clients), *(f"{value:.1f}" for value in p[1:])] for p in curves[name])
            print_table([f"{name}: clients", "requests a second", "median ms", "p99 ms"], rows)
        long = tree_of(client, info.limits.max_prompt_tokens)
        asyncio.run(beside_long(address, requests["text-139"], long))
    if plot:
        weights = ", random weights" if info.random_weights else ""
        draw_curves(curves, f"{info.device_name}, {info.dtype}{weights}", plot)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv))
