"""A short soak holds, and its checks catch what they are there for. Memory is for a long one."""

import os
import subprocess
import sys

import pytest

from s1_server.cli.flags import flags_for
from support.samples import ROOT

pytestmark = pytest.mark.slow

# Run by every interpreter that finds it, and so by the soak's server.
FAULTS = """
import os, random, sys, threading
if "serve" in sys.orig_argv:
    from s1_engine import engine
    from s1_engine.observing.request_subscribers import RequestSubscribers
    write, announce, kept = engine.write_answer, RequestSubscribers.announce, []
    def leaky(subscribers, *arguments):
        if random.random() < 0.8:
            return announce(subscribers, *arguments)
        kept.append((os.open(os.devnull, os.O_RDONLY), b"x" * (8 << 20)))
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    RequestSubscribers.announce = leaky
    engine.write_answer = lambda answer, format, question, logits: write(
        answer, format, question, logits + [0.01 * random.random(), *[0] * 25][: len(logits)]
    )
"""
# These depend on how fast the machine is, or on a longer run.
NOT_JUDGED = {
    "twice the load",
    "most of capacity is answered",
    "the recorder is soon back",
    "stalling makes gaps",
    "host_mib flat",
    "threads flat",
}


def soak(tiny, *flags, **environment):
    """The checks that failed, and all the output."""
    small = ["--modality=text", "--cache-mib=4", "--max-queued-requests=16", "--requests=1500"]
    command = [sys.executable, ROOT / "benchmarks/soak.py", *flags_for(tiny), *small, *flags]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    ended = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment)
    rows = [line.split("|") for line in ended.stdout.splitlines() if line.startswith("| ")]
    failed = {claim.strip() for _, claim, holds, *_ in rows if holds.strip() == "NO"}
    assert ended.returncode == (0 if rows and not failed else 1)
    return failed, ended.stdout


def test_a_short_soak_holds(tiny):
    failed, output = soak(tiny)
    assert "descriptors flat" in output and failed <= NOT_JUDGED, output


def test_the_soak_catches_wrong_answers_lost_records_and_leaks(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))
    failed, output = soak(tiny, PYTHONPATH=path)
    assert failed >= {
        "answers equal those alone",
        "the steady subscriber's add up",
        "the stalling subscriber's add up",
        "records are in turn and their own",
        "all calls' decisions add up",
        "the recorder's decisions add up",
        "host_mib flat",
        "threads flat",
        "descriptors flat",
    }, output


def test_the_soak_is_bounded_in_time(tiny):
    _, output = soak(tiny, "--requests=1000000", "--max-seconds=1")
    assert "Not done within --max-seconds" in output
