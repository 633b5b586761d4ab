"""A launch with priority has the interpreter to itself, for a while, and gives the same bits."""

import asyncio
import dataclasses
import threading
from types import SimpleNamespace

import pytest

from s1_engine.runner import priority
from s1_engine.runner.priority import LaunchPriority
from support.mixed import assert_served_alike
from support.waiting import PATIENCE, a_while


def loop_runs_during_a_launch(is_on, patience):
    async def main():
        loop, has_run = asyncio.get_running_loop(), threading.Event()
        own = LaunchPriority(loop)
        if is_on:
            own.turn_on()

        def launch():
            with own.launching():
                a_while()
                loop.call_soon_threadsafe(loop.call_later, 0.02, has_run.set)
                return has_run.wait(patience)

        return await asyncio.to_thread(launch)

    return asyncio.run(main())


def test_only_priority_pauses_the_loop_and_only_until_the_launch_ends(monkeypatch):
    monkeypatch.setattr(priority, "_MAX_PAUSE_SECONDS", 10 * PATIENCE)
    assert loop_runs_during_a_launch(False, PATIENCE) and not loop_runs_during_a_launch(True, 0.3)


def test_a_stuck_launch_does_not_hold_the_loop():
    assert loop_runs_during_a_launch(True, PATIENCE)


def test_priority_lasts_only_while_launches_drag_on(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(priority, "time", SimpleNamespace(monotonic=lambda: clock.now))
    own = LaunchPriority(SimpleNamespace(call_soon_threadsafe=lambda *_: None))

    def is_on_after_launches_of(seconds):
        for _ in range(20):
            with own.launching():
                clock.now += seconds
            clock.now += 0.04
        return own.is_on

    assert not is_on_after_launches_of(0.02)
    own.turn_on()
    assert is_on_after_launches_of(0.02) and not is_on_after_launches_of(0.002)


@pytest.mark.gpu
def test_steps_that_are_launched_early_keep_their_bits(tiny, monkeypatch):
    monkeypatch.setattr(LaunchPriority, "is_on", True)
    settings = dataclasses.replace(tiny, device="cuda", cache_mib=4, graph_max_tokens=1024)
    assert_served_alike(settings, count=64, longest=600, tolerance=0)
