"""What only CUDA can show about the recorder: real events, streams and graphs."""

import threading

import pytest
import torch

from s1_telemetry import DrainError, Recorder
from support.waiting import until

pytestmark = pytest.mark.gpu

CYCLES = 500_000_000  # At least 250 ms at any clock up to 2 GHz.


def tapped_graph(recorder, rows=5):
    """Gives a graph, its input, and a tap on each of its two layers' outputs."""
    x = torch.zeros(rows, 333, device="cuda")
    taps = [recorder.tap(x.shape, x.dtype) for _ in range(2)]

    def forward():
        hidden = x
        for tap in taps:
            hidden = hidden * 2 + 1
            tap(hidden)

    forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        forward()
    return graph, x, taps


@pytest.mark.parametrize("policy", ["step_gated", "autonomous"])
@pytest.mark.parametrize("ring_bytes", [4096, 50_000, 1 << 26])
def test_1000_replays_with_changing_inputs_arrive_exactly_once(policy, ring_bytes):
    seen, inputs = [], torch.randint(1000, (1000, 5, 333)).float()
    on_card = inputs.cuda()
    with Recorder(seen.append, drain_policy=policy, ring_bytes=ring_bytes) as recorder:
        graph, x, (first, second) = tapped_graph(recorder)
        assert recorder.held_bytes == 0
        for number in range(1000):
            x.copy_(on_card[number])
            recorder.begin_step()
            first.arm((number, 2, 1))
            if number % 3:
                second.arm((number, 4, 3))
            graph.replay()
            x.zero_()
            graph.replay()  # Unarmed, it must overwrite nothing.
            recorder.allow_flush_step()
    expected = [m for n in range(1000) for m in ((n, 2, 1), (n, 4, 3))[: 2 if n % 3 else 1]]
    assert [record.metadata for record in seen] == expected
    for record, (number, scale, shift) in zip(seen, expected, strict=True):
        assert torch.equal(record.tensor, inputs[number] * scale + shift)


@pytest.mark.parametrize("work_is", ["before the emit", "after it"])
def test_with_250_ms_queued_nothing_reaches_the_sink_before_the_event(work_is):
    work_done, seen = torch.cuda.Event(), []
    x = torch.zeros(1000, device="cuda")

    def sink(record):
        seen.append((work_done.query(), record.tensor.sum().item()))

    with Recorder(sink, drain_policy="step_gated") as recorder:
        torch.cuda._sleep(1)  # Loading a kernel may wait for the card, so each runs once first.
        recorder.emit(x.add_(1))
        recorder.allow_flush_step()
        until(lambda: seen)
        recorder.begin_step()
        if work_is == "after it":
            recorder.emit(x.add_(1))
        torch.cuda._sleep(CYCLES)
        if work_is == "before the emit":
            recorder.emit(x.add_(1))
        work_done.record()
        recorder.allow_flush_step()
        assert not work_done.query()  # None of those calls waited.
        until(lambda: len(seen) == 2)
    assert seen[1] == (True, 2000)


def test_the_drain_does_not_wait_for_later_steps():
    seen, later = [], torch.cuda.Event()
    with Recorder(seen.append, drain_policy="step_gated") as recorder:
        recorder.emit(torch.ones(4, device="cuda"))
        torch.cuda._sleep(CYCLES // 10)
        recorder.allow_flush_step()
        torch.cuda._sleep(10 * CYCLES)
        later.record()
        until(lambda: seen)
        assert not later.query()


def test_a_record_written_on_another_stream_fails_the_drain_unless_the_grant_waits_for_it():
    seen, side, x = [], torch.cuda.Stream(), torch.ones(4, device="cuda")
    recorder = Recorder(seen.append, drain_policy="step_gated")
    for waits in (True, False):
        with torch.cuda.stream(side):
            torch.cuda._sleep(4 * CYCLES)
            recorder.emit(x)
        if waits:
            torch.cuda.current_stream().wait_stream(side)
        recorder.allow_flush_step()
        until(lambda waits=waits: seen if waits else recorder.error)
    with pytest.raises(DrainError, match="record 2 of step 0 was still unpublished"):
        recorder.close()


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_a_graph_can_be_captured_while_the_drain_copies(mode):
    seen, capturing, x = [], threading.Event(), torch.ones(4, device="cuda")

    def sink(record):
        capturing.wait(60)
        seen.append(record)

    with Recorder(sink, drain_policy="step_gated") as recorder:
        for _ in range(3):
            recorder.emit(x)
            recorder.allow_flush_step()
        graph, y = torch.cuda.CUDAGraph(), x + 1
        with torch.cuda.graph(graph, capture_error_mode=mode):
            y = x + 1
            capturing.set()
            until(lambda: len(seen) == 3 or recorder.error)
            with pytest.raises(RuntimeError, match="use a tap"):
                recorder.emit(x)
    graph.replay()
    assert y.tolist() == [2] * 4


def test_close_frees_the_card_and_disarms_the_taps():
    recorder = Recorder(print, ring_bytes=1 << 24)
    graph, _, taps = tapped_graph(recorder)
    before = torch.cuda.memory_allocated()
    taps[0].arm()
    assert torch.cuda.memory_allocated() - before >= 1 << 24
    with pytest.raises(DrainError, match="unpublished"):
        recorder.close()
    assert torch.cuda.memory_allocated() == before
    assert not taps[0]._target.any()
    graph.replay()


def test_a_graph_may_outlive_its_taps():
    with Recorder(print) as recorder:
        graph, _, taps = tapped_graph(recorder)
        addresses = {tap._target.data_ptr() for tap in taps}
    del taps
    others = [torch.ones(3, dtype=torch.int64, device="cuda") for _ in range(4096)]
    assert not addresses & {tensor.data_ptr() for tensor in others}
    graph.replay()
    torch.cuda.synchronize()


def test_a_ring_too_large_for_the_card_leaves_nothing():
    x = torch.ones(4, device="cuda")
    before = torch.cuda.memory_allocated()
    with Recorder(print, ring_bytes=1 << 42) as recorder:
        with pytest.raises(torch.OutOfMemoryError):
            recorder.emit(x)
        assert (recorder.held_bytes, torch.cuda.memory_allocated()) == (0, before)
