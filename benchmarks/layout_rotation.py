"""Twelve prompt lengths in rotation with room for eight layouts, beside eager.

Takes the settings of `s1 serve`. Captures happen while serving, and count in the mean.
"""

import dataclasses
import sys
import time

from s1_client import Client, Option, Question
from s1_engine import Settings
from s1_server import LocalServer
from s1_server.cli.command import run_command
from s1_server.cli.flags import SettingsFlags

ROUNDS = 20
QUESTIONS = [Question(id="q", options=[Option(id="Open"), Option(id="Wait")])]
# Each digit is one token, so each text lands in a layout of its own.
TEXTS = ["7" * digits for digits in (*range(1, 512, 64), *range(513, 1024, 128))]


def measure(name: str, settings: Settings) -> None:
    with LocalServer(settings) as server, Client(server.address) as client:
        started = time.perf_counter()
        responses = [client.predict(QUESTIONS, text=t, skip_cache=True) for t in TEXTS * ROUNDS]
        mean_ms = 1000 * (time.perf_counter() - started) / len(responses)
        layouts = {response.executions[0].layout for response in responses}
        info = client.server_info()
    print(
        f"{name}: {mean_ms:.1f} ms a request, {len(layouts)} layouts, "
        f"{info.graphs.captures} captures, {info.device_name}"
    )


def main(*, settings: SettingsFlags = Settings()) -> None:
    settings = dataclasses.replace(settings, modality="text")
    measure("eager", dataclasses.replace(settings, graph=False))
    measure("room for 8", dataclasses.replace(settings, graph_max_shapes=8))


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv))
