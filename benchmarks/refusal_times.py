"""Measures how long a request past each limit waits for its refusal, sending included.

Takes the settings of `s1 serve`: python benchmarks/refusal_times.py --random-weights
"""

import statistics
import sys
import time

import grpc
from bad_requests import PREDICT, over_limits

from s1_client import Client
from s1_engine import Settings
from s1_server.cli.command import run_command
from s1_server.cli.flags import SettingsFlags
from s1_server.cli.process import started_server
from s1_server.cli.terminal import print_table

CALLS = 5  # There is no warm-up, since a real server has rarely seen such a request before.


def refusal_ms(predict: grpc.UnaryUnaryMultiCallable, data: bytes, limit: str) -> float:
    started = time.perf_counter()
    error = predict.future(data).exception()
    elapsed = time.perf_counter() - started
    named = "larger than max" if limit == "max_message_bytes" else f"({limit})"
    assert error and named in error.details(), error or f"{limit} accepted it"
    return 1000 * elapsed


def main(*, settings: SettingsFlags = Settings()) -> None:
    with (
        started_server(settings) as (address, _),
        Client(address) as client,
        grpc.insecure_channel(address) as channel,
    ):
        info, rows = client.server_info(), []
        for (limit, what), data in over_limits(info).items():
            times = [refusal_ms(channel.unary_unary(PREDICT), data, limit) for _ in range(CALLS)]
            rows.append([limit, what, f"{statistics.median(times):.0f}", f"{max(times):.0f}"])
    print(f"{info.models['text']}, {info.device_name}")
    print_table(["limit", "request", "median ms", "slowest ms"], rows)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv))
