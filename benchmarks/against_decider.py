"""s1serve beside decider's own server, over HTTP, on one GPU and one random checkpoint.

python benchmarks/against_decider.py

It needs `pip install "decider-ai[serve]"`, and room for the checkpoint in the temporary folder. The
servers take turns of twelve calls. Each call has a new state, unless its case says "seen before".
"""

import asyncio
import contextlib
import http.client
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from http_timing import CLIENTS, LOAD_SECONDS, ask, bodies_to_time, http_server, under_load
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer

from s1_engine import Settings
from s1_engine.loading.checkpoint import Checkpoint
from s1_engine.loading.sources import Source
from s1_server import cases
from s1_server.cli.command import run_command
from s1_server.cli.flags import PositiveInt
from s1_server.cli.terminal import CommandError, print_table

WARM_UP_CALLS, TIMED_CALLS = 2, 10  # A server gets these in each of its turns.
# The cases fall in these of its buckets, and capturing its others would take many minutes.
DECIDER_BUCKETS = "128,192,512,640,768,3072"


def write_checkpoint(base: str, folder: Path) -> None:
    source = Source(base).fetch(with_weights=False)
    AutoConfig.from_pretrained(source).get_text_config().save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    (folder / "decider_config.json").write_text('{"isolated_levels": false}')
    drawn = Checkpoint(Settings(model=folder, random_weights=True)).tensors
    tensors = {name: drawn.read(name, torch.device("cuda")).bfloat16() for name in drawn.shapes}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tensors.clear()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def deciders_server(folder: Path) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "uvicorn", "decider.serve:app", f"--port={port}"]
    env = os.environ | {"DECIDER_MODEL": str(folder), "DECIDER_T_BUCKETS": DECIDER_BUCKETS}
    with subprocess.Popen([*command, "--log-level=warning"], env=env) as process:
        try:
            yield f"127.0.0.1:{port}", process
        finally:
            process.terminate()


def wait_until_listening(address: str, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:
        with contextlib.suppress(ConnectionRefusedError):
            return http.client.HTTPConnection(address).connect()
        time.sleep(0.5)
    raise CommandError("decider's server ended at start-up")


def probabilities(answers: Any) -> list[float]:
    by_option = (each.get("probabilities") or {"": each["noul"]} for each in answers.values())
    return [p for each in by_option for p in each.values()]


def latency_row(name: str, bodies: list[bytes], ours: str, theirs: str) -> list[str]:
    calls: dict[str, list[tuple[float, Any]]] = {ours: [], theirs: []}
    for start in range(0, len(bodies), WARM_UP_CALLS + TIMED_CALLS):
        for address, own in calls.items():
            connection = http.client.HTTPConnection(address)
            turn = bodies[start : start + WARM_UP_CALLS + TIMED_CALLS]
            own += [ask(connection, data) for data in turn][WARM_UP_CALLS:]
    our_ms, their_ms = (statistics.median(ms for ms, _ in own) for own in calls.values())
    apart = max(
        abs(a - b)
        for (_, one), (_, other) in zip(*calls.values(), strict=True)
        for a, b in zip(probabilities(one), probabilities(other), strict=True)
    )
    return [name, f"{our_ms:.2f}", f"{their_ms:.2f}", f"{their_ms / our_ms:.2f}", f"{apart:.3f}"]


def compare(ours: str, theirs: str, turns: int) -> None:
    bodies, sent = cases.load_bodies(), bodies_to_time(turns * (WARM_UP_CALLS + TIMED_CALLS))
    rows = [latency_row(name, own, ours, theirs) for name, own in sent.items()]
    our_calls, their_calls = (
        asyncio.run(under_load(a, bodies["ticket-6"])) for a in (ours, theirs)
    )
    rates = (f"{len(calls) / LOAD_SECONDS:.1f}" for calls in (our_calls, their_calls))
    name = f"ticket-6, a second, {CLIENTS} clients"
    rows.append([name, *rates, f"{len(our_calls) / len(their_calls):.2f}", ""])
    print(f"{torch.cuda.get_device_name()}, random weights, median milliseconds")
    print_table(["case", "s1serve", "decider", "times as fast", "probabilities apart"], rows)

    connection, sample = http.client.HTTPConnection(ours), our_calls[::10]
    differing = sum(ask(connection, data)[1] != answers for data, answers in sample)
    print(
        f"Asked again alone, {differing} of {len(sample)} requests got other bits than under load."
    )


def main(*, base: str = "Qwen/Qwen3.5-4B", turns: PositiveInt = 5) -> None:
    """Time the System One cases on s1serve and on decider's own server.

    Args:
        base: The hub id or folder whose configuration and tokenizer the random checkpoint takes.
        turns: The turns that each server gets on each case.
    """
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(base, Path(folder))
        with (
            deciders_server(Path(folder)) as (theirs, their_process),
            http_server(Settings(model=folder)) as (_, ours),
        ):
            wait_until_listening(theirs, their_process)
            compare(ours, theirs, turns)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv))
