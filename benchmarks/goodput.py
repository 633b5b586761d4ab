"""What an overloaded server answers in time, and how long a light caller waits beside a heavy one.

Takes the settings of `s1 serve`: python benchmarks/goodput.py --random-weights

Capacity is what 32 clients get that wait for each answer. Calls then come at twice that rate, at
random times, each with the time that 40 requests take. Every call skips the cache.
"""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import NamedTuple

import aiohttp
import grpc
import uvloop
from transport_cost import http_body

from s1.v1.decision_pb2 import PredictRequest
from s1_client import AsyncClient
from s1_engine import Settings
from s1_server import cases
from s1_server.cli.command import run_command
from s1_server.cli.flags import PositiveInt, SettingsFlags
from s1_server.cli.process import started_server
from s1_server.cli.terminal import print_table

CLIENTS, DEADLINE_REQUESTS = 32, 40
CONNECTIONS = {"gRPC": 1, "gRPC, many connections": 64, "HTTP": 0}
_MEDIUM_CHARACTERS = 7000  # Such a tree nearly fills a step.
_LIGHT_CALLS = 15
_WARM_UP_ROUNDS = 2
_MIN_ROUNDS, _MIN_SECONDS = 6, 2  # Capacity is measured for both of these at least.

Send = Callable[[float | None], Awaitable[str]]  # Takes a timeout, and says how the call ended.


class Target(NamedTuple):
    address: str  # It is a URL for HTTP.
    connections: int
    request: PredictRequest


@contextlib.asynccontextmanager
async def sender(target: Target) -> AsyncIterator[Send]:
    async def over_grpc(timeout: float | None) -> str:
        try:
            await next(clients).send(target.request, timeout=timeout)
        except grpc.RpcError as error:
            return "late" if error.details() == "Deadline Exceeded" else "refused"
        return "answered"

    async def over_http(timeout: float | None) -> str:
        try:
            async with asyncio.timeout(timeout), session.post("/v1/systemone", data=body) as reply:
                await reply.read()
        except TimeoutError:
            return "late"
        return "answered" if reply.ok else "refused"

    async with contextlib.AsyncExitStack() as stack:
        if target.connections:
            own = [AsyncClient(target.address) for _ in range(target.connections)]
            for client in own:
                await (await stack.enter_async_context(client)).server_info()
            clients = itertools.cycle(own)
            yield over_grpc
        else:
            body = json.dumps(http_body(target.request) | {"skip_cache": True}).encode()
            session = aiohttp.ClientSession(target.address, connector=aiohttp.TCPConnector(limit=0))
            await stack.enter_async_context(session)
            yield over_http


async def capacity(target: Target) -> float:
    """Applies Little's law to whole calls, since a step answers many at once."""
    latencies: list[float] = []
    rates: list[float] = []

    async def client() -> None:
        for _ in range(_WARM_UP_ROUNDS):
            await send(None)
        while not rates:
            started = time.perf_counter()
            assert await send(None) == "answered"
            latencies.append(time.perf_counter() - started)
            if len(latencies) >= CLIENTS * _MIN_ROUNDS and sum(latencies) >= CLIENTS * _MIN_SECONDS:
                rates.append(CLIENTS / statistics.mean(latencies))

    async with sender(target) as send:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return rates[0]  # The calls that end later have the server more and more to themselves.


async def open_loop(
    target: Target, rate: float, timeout: float, start: float, seconds: float
) -> list[tuple[str, float]]:
    """Returns how each call ended, and after how long."""

    async def call() -> tuple[str, float]:
        started = time.perf_counter()
        return await send(timeout), time.perf_counter() - started

    async with sender(target) as send:
        calls = []
        for due in sorted(start + seconds * random.random() for _ in range(round(rate * seconds))):
            await asyncio.sleep(max(0, due - time.time()))
            calls.append(asyncio.create_task(call()))
        return await asyncio.gather(*calls)


def _in_process(*arguments) -> list[tuple[str, float]]:
    return uvloop.run(open_loop(*arguments))


def overload(
    pool: Executor, processes: int, target: Target, load: float, seconds: int
) -> list[str]:
    most = uvloop.run(capacity(target))
    timeout = DEADLINE_REQUESTS / most
    share = target, load * most / processes, timeout, time.time() + 1, seconds
    running = [pool.submit(_in_process, *share) for _ in range(processes)]
    calls = [call for own in running for call in own.result()]
    ends = Counter(end for end, _ in calls)
    refusals = [1000 * took for end, took in calls if end == "refused"]
    return [
        f"{most:.1f}",
        f"{1000 * timeout:.0f}",
        f"{ends['answered'] / (seconds + timeout) / most:.0%}",
        *(str(ends[end]) for end in ("answered", "refused", "late")),
        f"{statistics.median(refusals):.0f}" if refusals else "",
    ]


async def beside_heavy(address: str) -> None:
    bundled = cases.load()
    light, heavy = bundled["text-139"], bundled["text-15446"]
    heavy.text, heavy.skip_cache, light.skip_cache = heavy.text[:_MEDIUM_CHARACTERS], True, True
    steps = []

    async def keep_busy() -> None:
        while True:
            await busy.send(heavy)
            steps.append(time.perf_counter())

    async def light_calls() -> list[tuple[float, float]]:
        """Returns each one's latency, and how much of it was spent in the queue."""
        times = []
        for _ in range(_LIGHT_CALLS):
            await asyncio.sleep(0.1 * random.random())
            started = time.perf_counter()
            timing = (await other.send(light)).timing
            times.append((1000 * (time.perf_counter() - started), timing.queue_ms))
        return times

    async with AsyncClient(address) as busy, AsyncClient(address) as other:
        alone = statistics.median(latency for latency, _ in await light_calls())
        tokens = (await busy.send(heavy)).usage.computed_tokens
        tasks = [asyncio.create_task(keep_busy()) for _ in range(CLIENTS)]
        while len(steps) < CLIENTS:
            await asyncio.sleep(0.01)
        times, waits = zip(*await light_calls(), strict=True)
        for task in tasks:
            task.cancel()
    step_ms = 1000 * (steps[-1] - steps[0]) / (len(steps) - 1)
    print(
        f"Beside {CLIENTS} trees of {tokens} rows, each a step of {step_ms:.0f} ms, text-139 took "
        f"{statistics.median(times):.0f} ms and at most {max(times):.0f}; alone, {alone:.0f}. "
        f"It was in the queue for at most {max(waits):.0f}."
    )


def main(
    *,
    case: tuple[str, ...] = ("text-139", "text-712", "640x480-8-distinct"),
    load: float = 2,
    seconds: PositiveInt = 30,
    processes: PositiveInt = 1,
    settings: SettingsFlags = Settings(),
) -> None:
    """Measure goodput at twice capacity, and a light caller's latency beside a heavy one.

    Args:
        case: A bundled case. It may be repeated.
        load: The calls come at this many times the capacity.
        seconds: Each overload lasts this long.
        processes: The calls come from this many. One can send about 1,000 a second.
    """
    spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork.
    with (
        ProcessPoolExecutor(processes, spawn) as pool,
        started_server(settings, "--http-port=0") as (address, server),
    ):
        assert server.stdout
        url = server.stdout.readline().split()[-1]
        print(server.stdout.readline(), end="")
        list(pool.map(time.sleep, [1] * processes))  # This starts the processes.
        rows = []
        for name, (way, connections) in itertools.product(case, CONNECTIONS.items()):
            (request := cases.load()[name]).skip_cache = True
            target = Target(address if connections else url, connections, request)
            rows.append([name, way, *overload(pool, processes, target, load, seconds)])
        columns = "capacity", "deadline ms", "goodput", "answered", "refused", "late", "refusal ms"
        print_table(["case", "over", *columns], rows)
        uvloop.run(beside_heavy(address))


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv))
