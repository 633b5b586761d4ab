"""Times the System One cases at an HTTP client."""

import asyncio
import contextlib
import http.client
import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

import aiohttp

from s1_engine import Settings
from s1_server import cases
from s1_server.cli.process import started_server

CLIENTS, WARM_UP_SECONDS, LOAD_SECONDS = 32, 2, 6
HEADERS = {"Content-Type": "application/json"}
numbers = itertools.count()


@contextlib.contextmanager
def http_server(settings: Settings) -> Iterator[tuple[str, str]]:
    """Starts s1serve in another process, and yields its gRPC and HTTP addresses."""
    with started_server(settings, "--http-port=0") as (address, process):
        assert process.stdout
        yield address, process.stdout.readline().split("//")[1].strip()


def bodies_to_time(count: int) -> dict[str, list[bytes]]:
    """Each call has a new state, unless its case says "seen before"."""
    bodies = cases.load_bodies()
    sent = {name: [with_new_state(body) for _ in range(count)] for name, body in bodies.items()}
    return sent | {"log-5, seen before": [with_new_state(bodies["log-5"])] * count}


def with_new_state(body: Any) -> bytes:
    return json.dumps(body | {"state": cases.renumbered(body["state"], next(numbers))}).encode()


def ask(connection: http.client.HTTPConnection, data: bytes) -> tuple[float, Any]:
    started = time.perf_counter()
    connection.request("POST", "/v1/systemone", data, HEADERS)
    answers = json.load(connection.getresponse())["answers"]
    return 1000 * (time.perf_counter() - started), answers


async def under_load(address: str, body: Any) -> list[tuple[bytes, Any]]:
    """Returns the calls that ended within the timed seconds, each with its answers."""
    start, answered = time.perf_counter() + WARM_UP_SECONDS, []

    async def client(session: aiohttp.ClientSession) -> None:
        while time.perf_counter() < start + LOAD_SECONDS:
            data = with_new_state(body)
            async with session.post("/v1/systemone", data=data, headers=HEADERS) as reply:
                answers = (await reply.json())["answers"]
            if 0 <= time.perf_counter() - start < LOAD_SECONDS:
                answered.append((data, answers))

    async with aiohttp.ClientSession(f"http://{address}") as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
    return answered
