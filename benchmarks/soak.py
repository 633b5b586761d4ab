"""Overloads a server with good, bad, cancelled and expired calls, and checks that it holds.

Takes the settings of `s1 serve`: python benchmarks/soak.py --random-weights --requests 60000

It starts its own server, on loopback. It learns each request's answer alone, measures how many the
server answers a second, and then sends good calls at twice that rate, with the others on top and a
deadline on each. Meanwhile uploads stall, and subscribers come, go and stall. Last, it restarts
the server under a recorder. It exits 1 unless every check holds.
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
from collections.abc import Callable
from typing import Annotated, NamedTuple

import psutil
from cyclopts import Parameter
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from soak_calls import KEPT, MAY_HAVE_RUN, SHARES, Caller, connect
from soak_recorder import Recording, recording
from soak_subscribers import Subscribers
from soak_uploads import StalledUploads

from s1.v1.decision_pb2 import GetServerInfoRequest
from s1.v1.decision_pb2_grpc import DecisionServiceStub
from s1_engine import Settings
from s1_server.cli.command import run_command
from s1_server.cli.flags import PositiveInt
from s1_server.cli.process import started_server
from s1_server.cli.terminal import print_table

OVERLOAD, GOODPUT = 2, 0.8
RECONNECT_SECONDS, CALLS_AFTER_RESTART = 2, 20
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


Start = Callable[..., tuple[str, subprocess.Popen[str]]]  # Starts a server with these flags.


class Soak:
    def __init__(self, start: Start, num_requests: int) -> None:
        self._start, self._num_requests = start, num_requests
        self._address, self._server = start("--http-port=0")
        self._http_url = self._server.stdout.readline().split()[-1]
        self._channel = connect(self._address, ("grpc.max_reconnect_backoff_ms", 200))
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
            caller.begin(capacity)

            subscribers = Subscribers(self._address, caller, len(info.layer_types))
            streams = await subscribers.stay(stack)
            recorder = stack.enter_context(recording(self._address))
            stalling = await stack.enter_async_context(connect(self._address))
            uploads = StalledUploads(stalling, self._http_url)
            rate = OVERLOAD * capacity * sum(SHARES.values()) / SHARES["good"]
            seconds = self._num_requests / rate
            print(f"It answers {capacity:.1f} a second.", end=" ")
            print(f"For {seconds:.0f} s it will get {rate:.1f} a second.", flush=True)
            async with asyncio.TaskGroup() as group:
                visits = (subscribers.come_and_go(seconds / 50) for _ in range(VISITORS))
                others = [
                    self._sample(seconds / SAMPLES),
                    subscribers.stall_now_and_then(seconds / 4),
                    uploads.come_in_waves(info.limits.max_queued_requests, seconds / 8),
                ]
                tasks = [group.create_task(task) for task in (*visits, *others)]
                started = time.perf_counter()
                took = await self._send(caller, rate)
                for task in tasks:
                    task.cancel()
            await asyncio.gather(*self.calls)
            # Like the capacity, this counts the calls that were still queued, and their time.
            answered = caller.tally.outcomes["answered"] / (time.perf_counter() - started)
            goodput = answered / capacity

            while (info := await self._info()).queue.requests or info.telemetry.queued_bytes:
                await asyncio.sleep(0.1)
            self._server.terminate()
            await asyncio.gather(*streams)
            status = await asyncio.to_thread(self._server.wait)
            checks = [*_call_checks(caller), *_record_checks(subscribers, caller)]
            absence = await self._restart(caller)
            checks += _recorder_checks(recorder.finish(), caller, absence)

        load = OVERLOAD * seconds / took
        print(f"Its cache had {info.cache.hits} hits and {info.cache.evictions} evictions.")
        slowest = 1000 * caller.tally.slowest_refusal, 1000 * self._slowest_health
        print("Its slowest refusal took {:.0f} ms, and health check {:.0f} ms.".format(*slowest))
        left = info.telemetry.subscribers - len(streams) - 1  # The recorder stays too.
        return [
            Check("twice the load", round(load, 1) >= OVERLOAD, f"{load:.2f} times, in good calls"),
            Check("most of capacity is answered", goodput >= GOODPUT, f"{goodput:.0%}"),
            *checks,
            Check("stalled uploads are ended", uploads.have_ended_well, f"{dict(uploads.ends)}"),
            Check("health says SERVING", not self._num_unhealthy, f"{len(self._samples)} checks"),
            Check("no visitor is left", not left, f"{left} of {subscribers.num_visits}"),
            Check("SIGTERM ends it well", status == 0, f"status {status}"),
            *_resource_checks(self._samples),
        ]

    async def _info(self):
        stub = DecisionServiceStub(self._channel)
        return await stub.GetServerInfo(GetServerInfoRequest(), wait_for_ready=True)

    async def _restart(self, caller: Caller) -> float:
        """Returns how long the new server waited for the recorder, and then sends it some calls."""
        await asyncio.to_thread(self._start, f"--port={self._address.rpartition(':')[2]}")
        started = time.perf_counter()
        while not (await self._info()).telemetry.subscribers:
            await asyncio.sleep(0.02)
        absence = time.perf_counter() - started
        for number in range(CALLS_AFTER_RESTART):
            await caller.call("good", f"restarted{number}")
        return absence

    async def _capacity(self, caller: Caller, queue_length: int) -> float:
        """Measures answers a second with the queue nearly full and no subscribers."""
        remaining = iter(range(count := max(self._num_requests // 20, 8 * queue_length)))

        async def client() -> None:
            for number in remaining:
                await caller.call("good", f"capacity/{number}")

        started = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(queue_length)))
        return count / (time.perf_counter() - started)

    async def _send(self, caller: Caller, rate: float) -> float:
        """Sends calls at random times, in an open loop, and returns the seconds that it took."""
        draw, count = random.Random(3), self._num_requests
        times = sorted(draw.uniform(0, count / rate) for _ in range(count))
        kinds = draw.choices(list(SHARES), list(SHARES.values()), k=count)
        started = time.perf_counter()
        for number, due, kind in zip(itertools.count(), times, kinds):
            if (early := started + due - time.perf_counter()) > 0:
                await asyncio.sleep(early)
            name = f"{KEPT if kind == 'good' else kind}{number}"
            self.calls.add(call := asyncio.create_task(caller.call(kind, name)))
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
    counts = ", ".join(f"{count} {end}" for end, count in tally.outcomes.most_common())
    unexpected = "".join(f"; {count} {what}" for what, count in tally.unexpected.most_common(5))
    return [
        Check("every call ends as it may", not tally.unexpected, counts + unexpected),
        Check("every end occurs", all(tally.outcomes[end] for end in ends), ""),
        Check(
            "answers equal those alone", not tally.wrong_answers, f"{tally.wrong_answers} differ"
        ),
    ]


def _record_checks(subscribers: Subscribers, caller: Caller) -> list[Check]:
    checks = []
    for name, reader in (("steady", subscribers.steady), ("stalling", subscribers.stalling)):
        received, missed = reader.received, reader.missed
        least, most = (subscribers.due(reader, ends) for ends in ({"answered"}, MAY_HAVE_RUN))
        due = f"{least.total()} to {most.total()}"
        counts = f"{received.total()} received and {missed.total()} in gaps, of {due}"
        adds_up = least <= received + missed <= most
        checks.append(Check(f"the {name} subscriber's add up", adds_up, counts))
    readers, unfiltered = subscribers.readers, subscribers.unfiltered
    unaccounted = caller.unaccounted_decisions(unfiltered.decided, unfiltered.missed.total())
    decisions = f"{unaccounted} unaccounted for, of {unfiltered.received.total()}"
    wrong, total = sum(r.num_wrong for r in readers), sum(r.received.total() for r in readers)
    return [
        *checks,
        Check("all calls' decisions add up", not unaccounted, decisions),
        Check("stalling makes gaps", bool(subscribers.stalling.missed), ""),
        Check("records are in turn and their own", not wrong, f"{wrong} of {total} are not"),
    ]


def _recorder_checks(recorded: Recording, caller: Caller, absence: float) -> list[Check]:
    unaccounted = caller.unaccounted_decisions(recorded.decided, recorded.num_missed)
    decisions = f"{unaccounted} unaccounted for, of {recorded.decided.total()}"
    after = sum(id.startswith("restarted") for id in recorded.decided)
    goes_on = after and (recorded.status, recorded.num_disconnections) == (0, 1)
    how = f"{recorded.num_disconnections} gap, then {after} decisions; status {recorded.status}"
    return [
        Check("the recorder's decisions add up", not unaccounted, decisions),
        Check("the recorder outlasts a restart", bool(goes_on), how),
        Check("the recorder is soon back", absence <= RECONNECT_SECONDS, f"{absence:.2f} s"),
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


async def soak(start: Start, requests: int, max_seconds: float) -> bool:
    run = Soak(start, requests)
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
    with contextlib.ExitStack() as servers:

        def start(*flags: str) -> tuple[str, subprocess.Popen[str]]:
            address, server = servers.enter_context(started_server(settings, *flags))
            servers.callback(server.kill)  # A hung server would ignore SIGTERM.
            return address, server

        return 0 if asyncio.run(soak(start, requests, max_seconds)) else 1


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv))
