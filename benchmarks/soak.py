"""Overloads a server with good, bad, cancelled and expired calls, and checks that it holds.

Takes the settings of `s1 serve`: python benchmarks/soak.py --random-weights --requests 60000

It starts its own server, on loopback. It learns each request's answer alone, measures how many the
server answers a second, and then sends good calls at twice that rate, with the others on top, while
subscribers come, go and stall. It exits 1 unless every check holds.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import random
import statistics
import subprocess
import sys
import time
from typing import Annotated, NamedTuple

import psutil
from cyclopts import Parameter
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from soak_calls import KEPT, SHARES, Caller, connect
from soak_subscribers import Subscribers

from s1.v1.decision_pb2 import GetServerInfoRequest
from s1.v1.decision_pb2_grpc import DecisionServiceStub
from s1_engine import Settings
from s1_server.cli.command import run_command
from s1_server.cli.flags import PositiveInt
from s1_server.cli.process import started_server
from s1_server.cli.terminal import print_table

OVERLOAD = 2
VISITORS = 3  # This many short-lived subscribers are connected at a time.
SAMPLES = 200
MEMORY_GROWTH = 0.02  # This much still counts as flat, since malloc keeps some freed memory.


class Sample(NamedTuple):
    host_mib: float
    gpu_mib: float
    threads: float
    descriptors: float


class Check(NamedTuple):
    claim: str
    holds: bool
    evidence: str


class Soak:
    def __init__(self, address: str, server: subprocess.Popen[str], num_requests: int) -> None:
        self._address, self._server, self._num_requests = address, server, num_requests
        self._channel = connect(address)
        self._samples: list[Sample] = []
        self._num_unhealthy, self._slowest_health = 0, 0.0
        self.num_sent = 0
        self.calls: set[asyncio.Task[None]] = set()  # These calls are in flight.

    async def run(self) -> list[Check]:
        async with self._channel, contextlib.AsyncExitStack() as stack:
            info = await self._info()
            print(f"{' and '.join(sorted(info.models.values()))}, {info.dtype}, {info.device_name}")
            caller = Caller(self._channel, info, count=min(400, self._num_requests // 10))
            await caller.learn_answers()
            await caller.send_every_bad_request()
            capacity = await self._capacity(caller, info.limits.max_queued_requests)
            caller.forget_outcomes()

            subscribers = Subscribers(self._address, caller, len(info.layer_types))
            streams = await subscribers.stay(stack)
            rate = OVERLOAD * capacity * sum(SHARES.values()) / SHARES["good"]
            seconds = self._num_requests / rate
            print(f"It answers {capacity:.1f} a second.", end=" ")
            print(f"For {seconds:.0f} s it will get {rate:.1f} a second.", flush=True)
            async with asyncio.TaskGroup() as group:
                visits = (subscribers.come_and_go(seconds / 50) for _ in range(VISITORS))
                others = [
                    self._sample(seconds / SAMPLES),
                    subscribers.stall_now_and_then(seconds / 4),
                ]
                tasks = [group.create_task(task) for task in (*visits, *others)]
                took = await self._send(caller, rate, info.limits.max_queued_requests / capacity)
                for task in tasks:
                    task.cancel()
            await asyncio.gather(*self.calls)

            while (info := await self._info()).queue.requests or info.telemetry.queued_bytes:
                await asyncio.sleep(0.1)
            self._server.terminate()
            await asyncio.gather(*streams)
            status = await asyncio.to_thread(self._server.wait)

        load = OVERLOAD * seconds / took
        print(f"Its cache had {info.cache.hits} hits and {info.cache.evictions} evictions.")
        slowest = 1000 * caller.tally.slowest_refusal, 1000 * self._slowest_health
        print("Its slowest refusal took {:.0f} ms, and health check {:.0f} ms.".format(*slowest))
        left = info.telemetry.subscribers - len(streams)
        return [
            Check("twice the load", round(load, 1) >= OVERLOAD, f"{load:.2f} times, in good calls"),
            *_call_checks(caller),
            *_record_checks(subscribers),
            Check("health says SERVING", not self._num_unhealthy, f"{len(self._samples)} checks"),
            Check("no visitor is left", not left, f"{left} of {subscribers.num_visits}"),
            Check("SIGTERM ends it well", status == 0, f"status {status}"),
            *_resource_checks(self._samples),
        ]

    async def _info(self):
        return await DecisionServiceStub(self._channel).GetServerInfo(GetServerInfoRequest())

    async def _capacity(self, caller: Caller, queue_length: int) -> float:
        """Measures answers a second with the queue nearly full and no subscribers."""
        remaining = iter(range(count := max(self._num_requests // 20, 2 * queue_length)))

        async def client() -> None:
            for number in remaining:
                await caller.call("good", f"capacity/{number}")

        started = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(queue_length)))
        return count / (time.perf_counter() - started)

    async def _send(self, caller: Caller, rate: float, queue_seconds: float) -> float:
        """Sends calls at random times, in an open loop, and returns the seconds that it took."""
        draw, count = random.Random(3), self._num_requests
        times = sorted(draw.uniform(0, count / rate) for _ in range(count))
        kinds = draw.choices(list(SHARES), list(SHARES.values()), k=count)
        started = time.perf_counter()
        for number, due, kind in zip(itertools.count(), times, kinds):
            if (early := started + due - time.perf_counter()) > 0:
                await asyncio.sleep(early)
            name = f"{KEPT if kind == 'good' else kind}{number}"
            self.calls.add(call := asyncio.create_task(caller.call(kind, name, queue_seconds)))
            call.add_done_callback(self.calls.remove)
            self.num_sent += 1
        return time.perf_counter() - started

    async def _sample(self, seconds: float) -> None:
        process, health = psutil.Process(self._server.pid), HealthStub(self._channel)
        while True:
            started = time.perf_counter()
            status = (await health.Check(HealthCheckRequest())).status
            self._slowest_health = max(self._slowest_health, time.perf_counter() - started)
            self._num_unhealthy += status != HealthCheckResponse.SERVING
            memory = process.memory_info().rss, (await self._info()).device_memory_bytes
            mib = (nbytes / 2**20 for nbytes in memory)
            self._samples.append(Sample(*mib, process.num_threads(), process.num_fds()))
            await asyncio.sleep(seconds)


def _call_checks(caller: Caller) -> list[Check]:
    tally = caller.tally
    ends = "answered", "overloaded", "refused", "cancelled", "expired"
    counts = ", ".join(f"{tally.outcomes[end]} {end}" for end in ends)
    unexpected = "".join(f"; {count} {what}" for what, count in tally.unexpected.most_common(5))
    return [
        Check("every call ends as it may", not tally.unexpected, counts + unexpected),
        Check("every end occurs", all(tally.outcomes[end] for end in ends), ""),
        Check(
            "answers equal those alone", not tally.wrong_answers, f"{tally.wrong_answers} differ"
        ),
    ]


def _record_checks(subscribers: Subscribers) -> list[Check]:
    checks = []
    for name, (reader, due) in zip(("steady", "stalling"), subscribers.due().items(), strict=True):
        received, missed = reader.received, reader.missed
        counts = f"{received.total()} received and {missed.total()} in gaps, of {due.total()}"
        checks.append(Check(f"the {name} subscriber's add up", received + missed == due, counts))
    readers, unaccounted = subscribers.readers, subscribers.unaccounted_decisions()
    decisions = f"{unaccounted} unaccounted for, of {subscribers.unfiltered.received.total()}"
    wrong, total = sum(r.num_wrong for r in readers), sum(r.received.total() for r in readers)
    return [
        *checks,
        Check("all calls' decisions add up", not unaccounted, decisions),
        Check("stalling makes gaps", bool(subscribers.stalling.missed), ""),
        Check("records are in turn and their own", not wrong, f"{wrong} of {total} are not"),
    ]


def _resource_checks(samples: list[Sample]) -> list[Check]:
    """Compares the medians of the second and last quarters. The first is the warm-up."""
    bounds = itertools.pairwise(len(samples) * quarter // 4 for quarter in range(5))
    quarters = [Sample(*map(statistics.median, zip(*samples[a:b], strict=True))) for a, b in bounds]
    _, warm, _, last = quarters
    margins = MEMORY_GROWTH * warm.host_mib, MEMORY_GROWTH * warm.gpu_mib, 0, VISITORS
    return [
        Check(f"{name} flat", end <= start + margin, ", ".join(f"{value:.0f}" for value in values))
        for name, start, end, margin, *values in zip(
            Sample._fields, warm, last, margins, *quarters, strict=True
        )
        if end  # A CPU has no GPU memory.
    ]


async def soak(
    address: str, server: subprocess.Popen[str], requests: int, max_seconds: float
) -> bool:
    run = Soak(address, server, requests)
    task = asyncio.create_task(run.run())
    if not (await asyncio.wait([task], timeout=max_seconds))[0]:
        print(f"Not done within --max-seconds: {run.num_sent} calls sent, {len(run.calls)} open.")
        return False
    checks = task.result()
    rows = ([claim, "yes" if holds else "NO", evidence] for claim, holds, evidence in checks)
    print_table(["check", "holds", "evidence"], rows)
    return all(check.holds for check in checks)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoakSettings(Settings):
    telemetry_queue_mib: int = 2  # A stalled subscriber soon overflows this.


def main(
    *,
    requests: PositiveInt = 20_000,
    max_seconds: float = 1800,
    settings: Annotated[SoakSettings, Parameter(name="*", group="Settings")] = SoakSettings(),
) -> int:
    """Overload a server, and exit 1 unless every check holds.

    Args:
        requests: How many calls to send.
        max_seconds: Give up this long after the server has loaded.
    """
    with started_server(settings) as (address, server):
        try:
            return 0 if asyncio.run(soak(address, server, requests, max_seconds)) else 1
        finally:
            server.kill()  # A hung server would ignore SIGTERM.


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv))
