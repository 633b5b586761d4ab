"""The cache's policy and the gate, on a program small enough to read."""

import random

import pytest
import torch

from s1.enums import short_name
from s1_client import EagerReason, ExecutionMode
from s1_engine import Settings
from s1_engine.runner.graphs.cache import GraphCache
from s1_engine.runner.graphs.program import Layout, Program, Stage
from support.taped import TapedCapturer

MIB = 1 << 20


class Bench:
    """Four layers, the third of them attention, that each add 1 to the input."""

    def __init__(self, **settings):
        self.capturer = TapedCapturer()
        self.cache = GraphCache(Settings(**settings), self.capturer)
        self.value, self.traces = torch.zeros(1), torch.zeros(4, 1)
        self.input = 0
        self.in_graph = lambda layer: self.value.add_(1)
        self.graphed_layers = set()

    def program(self, rows):
        layers = [Stage(lambda n=n: self._layer(n), is_attention=n == 2) for n in range(4)]
        stages = [Stage(lambda: self.value.fill_(self.input)), *layers]
        return Program(Layout("toy", rows), stages, self._load, [self.value], self.traces)

    def run(self, rows):
        execution = self.cache.run(self.program(rows), lambda: self._load(100))
        assert self.value.item() == 104  # However it ran.
        return short_name(EagerReason, execution.eager_reason) or short_name(
            ExecutionMode, execution.mode
        )

    def _load(self, value):
        self.input = value

    def _layer(self, index):
        if self.capturer.is_replaying:
            self.graphed_layers.add(index)
            self.in_graph(index)
        else:
            self.value += 1
        self.traces[index] = self.value


def test_a_layout_is_captured_once_it_has_had_enough_uses():
    bench = Bench(graph_min_uses=3)
    assert [bench.run(64) for _ in range(4)] == ["too_few_uses"] * 2 + ["whole"] * 2
    stats = bench.cache.stats
    assert (stats.captures, stats.replays, stats.eager_runs) == (1, 2, {"too_few_uses": 2})


@pytest.mark.parametrize(
    ("mode", "graphs", "layers"), [("whole", 1, {0, 1, 2, 3}), ("segmented", 2, {0, 1, 3})]
)
def test_a_mode_partitions_the_layers(mode, graphs, layers):
    bench = Bench(graph_mode=mode, graph_min_uses=1)
    assert bench.run(64) == mode
    assert (len(bench.capturer.live), bench.graphed_layers) == (graphs, layers)


def test_the_token_bound_and_the_switch():
    bench = Bench(graph_max_tokens=128, graph_min_uses=1)
    assert [bench.run(128), bench.run(192)] == ["whole", "too_many_tokens"]
    assert Bench(graph=False, graph_min_uses=1).run(64) == "disabled"


def test_the_least_recently_used_layout_gives_way_to_one_in_more_demand():
    bench = Bench(graph_max_shapes=2, graph_min_uses=1)
    for rows in (64, 128, 64):
        bench.run(rows)
    assert [bench.run(192) for _ in range(3)] == ["cache_full", "cache_full", "whole"]
    assert bench.cache.stats.layouts == ["toy/64", "toy/192"]
    assert (bench.run(64), len(bench.capturer.live)) == ("whole", 2)


def test_old_demand_is_forgotten():
    bench = Bench(graph_max_shapes=1)
    for _ in range(1000):
        bench.run(64)
    assert "whole" in [bench.run(128) for _ in range(200)]


@pytest.mark.parametrize("min_uses", [1, 2])
def test_twelve_layouts_in_rotation_do_not_thrash_room_for_eight(min_uses):
    bench = Bench(graph_max_shapes=8, graph_min_uses=min_uses)
    for turn in range(1200):
        bench.run(64 * (1 + turn % 12))
    stats = bench.cache.stats
    assert (stats.captures, stats.evictions) == (8, 0)
    assert stats.replays >= 790


def test_twelve_layouts_at_random_hardly_thrash_either():
    bench, draw = Bench(graph_max_shapes=8), random.Random(0)
    for _ in range(2000):
        bench.run(64 * draw.randint(1, 12))
    assert bench.cache.stats.captures < 30


def test_the_memory_bound_holds_over_the_whole_pool():
    bench = Bench(graph_max_memory_mib=2, graph_min_uses=1)
    bench.capturer.bytes_per_graph = MIB
    for rows, expected in [(64, "whole"), (128, "whole"), (192, "memory_budget")] * 2:
        assert bench.run(rows) == expected
        assert bench.cache.stats.memory_bytes == bench.capturer.pool_bytes() <= 2 * MIB


def test_a_capture_error_falls_back_and_is_remembered(caplog):
    bench = Bench(graph_min_uses=1)
    bench.capturer.error = RuntimeError("operation not permitted when stream is capturing")
    assert bench.run(64) == "capture_failed"
    assert "toy/64" in caplog.text and "not permitted" in caplog.text
    bench.capturer.error = None
    assert [bench.run(64), bench.run(128)] == ["capture_failed", "whole"]


def test_the_gate_drops_remembers_and_names_the_first_wrong_layer(caplog):
    bench = Bench(graph_min_uses=1)
    bench.in_graph = lambda layer: bench.value.add_(1.001 if layer == 1 else 1)
    assert [bench.run(64), bench.run(64)] == ["gate_failed"] * 2
    assert "first in layer 1" in caplog.text
    stats = bench.cache.stats
    assert (stats.captures, stats.gate_failures, stats.layouts) == (1, 1, [])
    assert not bench.capturer.live


def test_the_gate_catches_a_graph_that_baked_in_its_capture_inputs():
    bench = Bench(graph_min_uses=1)
    capture = bench.capturer.capture

    def baking(launch):
        baked = bench.input
        return capture(lambda: (bench._load(baked), launch()))

    bench.capturer.capture = baking
    assert bench.run(64) == "gate_failed"


def test_the_gate_catches_a_graph_that_does_nothing():
    bench = Bench(graph_min_uses=1)
    capture = bench.capturer.capture
    bench.capturer.capture = lambda launch: capture(lambda: None)
    assert bench.run(64) == "gate_failed"


def test_a_layout_that_fails_the_gate_evicts_nothing():
    bench = Bench(graph_max_shapes=1, graph_min_uses=1)
    bench.run(64)
    bench.in_graph = lambda layer: None
    assert [bench.run(128) for _ in range(3)][-1] == "gate_failed"
    assert bench.cache.stats.layouts == ["toy/64"]
