"""A server's peak memory over idle, for a usual job and for one ten times its size. Linux only.

Takes the settings of `s1 serve`: python benchmarks/memory_growth.py --random-weights

The server runs in this process, and the client in another.
"""

import asyncio
import contextlib
import ctypes
import gc
import io
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from bad_requests import questions
from PIL import Image

from s1_client import AsyncClient
from s1_engine import Settings
from s1_server import LocalServer, cases
from s1_server.cli.command import run_command
from s1_server.cli.flags import SettingsFlags
from s1_server.cli.terminal import print_table

USUAL = {
    "pixels of a PNG": 1920 * 1080,
    "pixels of a JPEG": 1920 * 1080,
    "tokens of a tree": 6000,
    "questions about a screen": 25,
    "goals over a tree": 25,
    "questions with a capture": 2,
    "requests at once": 25,
    "subscribers": 6,
}
_M_MMAP_THRESHOLD = -3


class Job(NamedTuple):
    request: dict[str, Any]
    copies: int = 1
    subscribers: int = 0


def job_of(name: str, size: int) -> Job:
    bundled = cases.load()
    screen, one = {"image": bundled["640x480-8-distinct"].image}, {"questions": questions(1)}
    match name.split():
        case ["pixels", *_, format]:
            picture = Image.open(io.BytesIO(bundled["1920x1080-8-distinct"].image))
            scale = (size / picture.width / picture.height) ** 0.5
            picture = picture.resize([round(scale * side) for side in picture.size])
            picture.save(file := io.BytesIO(), format)
            return Job(one | {"image": file.getvalue()})
        case ["tokens", *_]:
            return Job(one | {"text": "7" * size})
        case ["goals", *_]:
            return Job({"questions": questions(size), "text": bundled["text-712"].text})
        case ["questions", "about", *_]:
            return Job({"questions": questions(size, options=26), **screen})
        case ["questions", *_]:
            capture = {"kinds": ["hidden_state", "logit_lens"]}
            return Job({"questions": questions(size), "capture": capture, **screen})
        case ["requests", *_]:
            return Job(one | screen, copies=size)
    return Job({"questions": questions(8), **screen}, subscribers=size)


def send(address: str, name: str, size: int) -> None:
    async def run(job: Job) -> None:
        async with AsyncClient(address) as client, contextlib.AsyncExitStack() as stack:
            streams = []
            for _ in range(job.subscribers):
                stream = await client.stream_records(["hidden_state", "decision"])
                streams.append(await stack.enter_async_context(stream))
            calls = (client.predict(**job.request, skip_cache=True) for _ in range(job.copies))
            await asyncio.gather(*calls)
            for stream in streams:
                while not (await anext(stream)).HasField("decision"):
                    pass

    asyncio.run(run(job_of(name, size)))


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


def main(*, settings: SettingsFlags = Settings()) -> None:
    import torch  # Not in the client's process.

    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 1 << 16)  # Or a job would reuse what the last one had freed.

    def peaks(name: str, size: int) -> tuple[float, float]:
        gc.collect()
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()
        host, device = resident_mib("VmRSS"), torch.cuda.memory_allocated()
        clients.submit(send, server.address, name, size).result()
        return resident_mib("VmHWM") - host, (torch.cuda.max_memory_allocated() - device) / 2**20

    rows, context = [], multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as clients, LocalServer(settings) as server:
        for name, size in USUAL.items():
            peaks(name, size)  # What a first use allocates for good, such as the ring, is no job's.
            host, device = zip(peaks(name, size), peaks(name, 10 * size), strict=True)
            rows.append([name, f"{size:,}", *(f"{mib:.1f}" for mib in (*host, *device))])
    print(torch.cuda.get_device_name() if torch.cuda.is_initialized() else "CPU")
    print_table(["job", "usual", "host MiB", "at ten times", "GPU MiB", "at ten times"], rows)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv))
