"""What HTTP, and replicas, add to a call over gRPC to a single server.

Takes the settings of `s1 serve`: python benchmarks/transport_cost.py --random-weights

The ways take turns call by call, each with a new screen. A call's time includes the client's
encoding and decoding. Replicas share the single server's card, so this shows no scaling.
"""

import asyncio
import base64
import contextlib
import functools
import http.client
import itertools
import json
import random
import sys
import time
from collections.abc import Callable

import numpy as np
from latency_under_load import measure

from s1.v1.decision_pb2 import PredictRequest
from s1_client import Client
from s1_engine import Settings
from s1_server import cases
from s1_server.cli.command import run_command
from s1_server.cli.flags import PositiveInt, SettingsFlags
from s1_server.cli.process import started_server
from s1_server.cli.terminal import print_table

RUNS = {"text-139": 500, "640x480-8-distinct": 60}
WARM_UP_CALLS = 10
CLIENTS, SECONDS = 32, 3

Ask = Callable[[PredictRequest], int]  # Gives the prompts' tokens.
screen_numbers = itertools.count()


def over_grpc(client: Client, request: PredictRequest) -> int:
    response = client.predict(request.questions, image=request.image, text=request.text)
    return response.usage.prompt_tokens


def http_body(request: PredictRequest) -> dict[str, object]:
    image = {"image": f"data:image/png;base64,{base64.b64encode(request.image).decode()}"}
    questions = {
        asked.id: {
            "type": "choice",
            "instructions": asked.goal,
            "criteria": {option.id: option.label for option in asked.options},
        }
        for asked in request.questions
    }
    return {"model": "jev-latest", "state": request.text or image, "questions": questions}


def over_http(connection: http.client.HTTPConnection, request: PredictRequest) -> int:
    connection.request("POST", "/v1/systemone", json.dumps(http_body(request)).encode())
    return json.load(connection.getresponse())["usage"]["input_tokens"]


def compare(name: str, case: PredictRequest, ways: dict[str, Ask]) -> None:
    turns = [
        (way, cases.variant(case, next(screen_numbers)))
        for _ in range(WARM_UP_CALLS + RUNS[name])
        for way in random.sample(list(ways), len(ways))
    ]
    ms: dict[str, list[float]] = {way: [] for way in ways}
    tokens = set()
    for way, request in turns:
        started = time.perf_counter()
        tokens.add(ways[way](request))
        ms[way].append(1000 * (time.perf_counter() - started))
    assert len(tokens) == 1, "the ways did not send the same prompts"
    figures = {way: np.percentile(own[WARM_UP_CALLS:], (50, 99)) for way, own in ms.items()}
    rows = (
        [way, f"{median:.2f}", f"{p99:.2f}", f"{median - figures['gRPC'][0]:+.2f}"]
        for way, (median, p99) in figures.items()
    )
    print_table([name, "median ms", "p99 ms", "over gRPC"], rows)


def main(*, replicas: PositiveInt | None = None, settings: SettingsFlags = Settings()) -> None:
    """Measure what HTTP and replicas add to a call.

    Args:
        replicas: Also time this many replicas.
    """
    bundled = cases.load()
    with contextlib.ExitStack() as stack:
        address, process = stack.enter_context(started_server(settings, "--http-port=0"))
        assert process.stdout
        connection = http.client.HTTPConnection(process.stdout.readline().split("//")[1].strip())
        client, addresses = stack.enter_context(Client(address)), {"one server": address}
        info = client.server_info()
        ways: dict[str, Ask] = {
            "gRPC": functools.partial(over_grpc, client),
            "HTTP": functools.partial(over_http, connection),
        }
        if replicas:
            share = [] if info.device == "cpu" else [f"--gpus-per-replica={1 / replicas}"]
            replicated = started_server(settings, f"--replicas={replicas}", *share)
            addresses["replicas"], _ = stack.enter_context(replicated)
            front = stack.enter_context(Client(addresses["replicas"]))
            ways["gRPC to replicas"] = functools.partial(over_grpc, front)
        print(info.device_name)
        for name in RUNS:
            compare(name, bundled[name], ways)
        for name, own in addresses.items():
            texts = (cases.variant(bundled["text-139"], number) for number in screen_numbers)
            rate = asyncio.run(measure(own, texts, CLIENTS, SECONDS)).rate
            print(f"With {CLIENTS} clients, {name} answered {rate:.0f} of text-139 a second.")


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv))
