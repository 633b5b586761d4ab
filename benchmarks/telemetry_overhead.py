"""What telemetry adds to a request's latency at the client, against --no-telemetry.

Takes the settings of `s1 serve`. Servers with and without telemetry run side by side, and the
conditions take turns in a new order each round. A turn is a burst of back-to-back calls, so work
that one call leaves behind falls on the next call of the same condition.
"""

import contextlib
import dataclasses
import multiprocessing
import random
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Annotated

import numpy as np
from cyclopts import Parameter

from s1_client import Client, RecordKind
from s1_engine import Settings
from s1_engine.core.messages import Request
from s1_server import cases
from s1_server.cli.command import run_command
from s1_server.cli.flags import PositiveInt, SettingsFlags
from s1_server.cli.process import started_server
from s1_server.cli.terminal import print_table

KINDS = ["step", "decision", "hidden_state", "layer_stats", "logit_lens"]
MAP_KINDS = ["decision", "attention_map"]
OFF, UNWATCHED, STREAMING, STALLED = "--no-telemetry", "nobody watching", "streaming", "never reads"
WARM_UP_CALLS, TIMED_CALLS = 2, 10


def read(address: str, kinds: list[str]) -> int:
    """Runs in a process of its own, and reads one burst's records. Gives their number."""
    with Client(address) as client, client.stream_records(kinds) as stream:
        decisions = 0
        for record in stream:
            assert record.kind != RecordKind.RECORD_KIND_GAP, "the reader fell behind"
            decisions += record.kind == RecordKind.RECORD_KIND_DECISION
            if decisions == WARM_UP_CALLS + TIMED_CALLS:
                return record.sequence
    raise AssertionError("the stream ended early")


@contextlib.contextmanager
def under(
    condition: str, kinds: list[str], address: str, client: Client, pool: ProcessPoolExecutor
) -> Iterator[None]:
    def await_subscribers(count: int) -> None:
        while client.server_info().telemetry.subscribers != count:
            time.sleep(0.001)

    await_subscribers(0)
    if condition == STREAMING:
        reading = pool.submit(read, address, kinds)
        await_subscribers(1)
        yield
        reading.result()
    elif condition == STALLED:
        with Client(address) as other, other.stream_records(kinds):
            yield
    else:
        yield


def main(
    *,
    case_name: Annotated[
        str, Parameter("--case", choices=list(cases.load()))
    ] = "640x480-8-distinct",
    rounds: PositiveInt = 60,
    pairs: PositiveInt = 1,
    maps: bool = False,
    settings: SettingsFlags = Settings(),
) -> None:
    """Measure what telemetry adds to a request's latency.

    A small --telemetry-queue-mib overflows within each burst that nobody reads.

    Args:
        pairs: Pairs of servers. Two alike can differ by more than telemetry costs.
        maps: Watch attention maps and decisions.
    """
    case, kinds = cases.load()[case_name], MAP_KINDS if maps else KINDS
    on = dataclasses.replace(settings, telemetry=True, modality=Request.of(case).modality)
    all_settings = [dataclasses.replace(on, telemetry=False), on] * pairs
    screens = [cases.variant(case, number) for number in range(WARM_UP_CALLS + TIMED_CALLS)]

    # By condition, then by round: the burst's latencies, and its milliseconds in the model.
    bursts = defaultdict(list)
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(len(all_settings)) as starting:
            addresses = list(starting.map(stack.enter_context, map(started_server, all_settings)))
        clients = [stack.enter_context(Client(address)) for address in addresses]
        pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        for client in clients:
            client.predict(case.questions, image=case.image, text=case.text)
            assert client.server_info().telemetry.ring_bytes == 0
        draw = random.Random(0)
        for number in range(pairs + rounds):
            for condition in draw.sample([OFF, UNWATCHED, STREAMING, STALLED], 4):
                server = number % pairs * 2 + (condition != OFF)
                client, samples = clients[server], []
                with under(condition, kinds, addresses[server], client, pool):
                    for screen in screens:
                        started = time.perf_counter()
                        reply = client.predict(
                            case.questions, image=screen.image, text=screen.text, skip_cache=True
                        )
                        ms = 1000 * (time.perf_counter() - started)
                        samples.append((ms, reply.timing.model_ms))
                if number >= pairs:  # Each server's first round warms it up.
                    bursts[condition].append(samples[WARM_UP_CALLS:])
        info = clients[-1].server_info()
    print(f"{case_name}, {', '.join(info.models.values())}, {info.dtype}, {info.device_name}")
    report(
        {name: np.array(bursts[name]) for name in (OFF, UNWATCHED, STREAMING, STALLED)},
        pairs,
    )


def report(bursts: dict[str, np.ndarray], pairs: int) -> None:
    """`bursts` are [rounds, calls, 2]. The interval is from resampling rounds, not servers."""
    off = bursts[OFF][..., 0]
    resampled = np.random.default_rng(0).integers(len(off), size=(2000, len(off)))
    rows = []
    for condition, samples in bursts.items():
        ms = samples[..., 0]
        ratios = np.median(ms[resampled], axis=(1, 2)) / np.median(off[resampled], axis=(1, 2))
        low, high = np.quantile(ratios, [0.025, 0.975]) - 1
        rows.append(
            (
                condition,
                f"{np.median(ms):.2f}",
                f"{np.median(ms) / np.median(off) - 1:+.2%}",
                f"{low:+.2%} to {high:+.2%}",
                f"{np.quantile(ms, 0.95):.2f}",
                f"{np.median(samples[..., 1]):.3f}",
                " ".join(f"{np.median(ms[pair::pairs]):.2f}" for pair in range(pairs)),
            )
        )
    header = "condition", "median ms", "added", "95% interval", "p95 ms", "model ms", "by server"
    print_table(header, rows)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv))
