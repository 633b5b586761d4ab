"""Under random emits, grants, flushes and wraparounds, records arrive once, whole and in order."""

import random
import time

import pytest
import torch

from s1_telemetry import Recorder, links, ring
from s1_telemetry.drain import Drain
from support.waiting import until

RING_BYTES = 4096
DTYPES = (torch.uint8, torch.int16, torch.float32, torch.int64)


def run_at_random(seed, device, policy, num_records, monkeypatch):
    """Counts how often a record wrapped around, went to the host, and was flushed early."""
    draw, values = random.Random(seed), torch.Generator().manual_seed(seed)
    monkeypatch.setattr(ring, "MAX_RECORDS", draw.choice([23, 1024]))
    # Like a GPU's staging buffer, this makes the drain read the ring in parts.
    monkeypatch.setattr(links.CpuLink, "read", lambda _, memory: memory[:1000].numpy().copy())
    counts = dict.fromkeys(["wrapped", "on host", "early"], 0)
    allocate = ring.Ring.allocate

    def counting_allocate(self, header, **where):
        tail = self.tail
        if entry := allocate(self, header, **where):
            is_behind = entry.start // RING_BYTES > tail // RING_BYTES and self.tail < entry.start
            counts["wrapped"] += is_behind
            counts["on host"] += entry.on_host is not None
        return entry

    monkeypatch.setattr(ring.Ring, "allocate", counting_allocate)

    expected, seen, unwritten = [], [], []
    granted = steps = 0

    def sink(record):
        time.sleep(0 if record.sequence % 4 else 1e-4)  # This lets the producer get ahead.
        seen.append(record)

    def write_all():
        draw.shuffle(unwritten)
        while unwritten:
            reservation, tensor = unwritten.pop()
            reservation.tensor.copy_(tensor, non_blocking=True)
            reservation.publish()

    last_flush = note_flushes(monkeypatch)
    options = {"ring_bytes": RING_BYTES, "device": device, "flush_seconds": 0.002}
    with Recorder(sink, drain_policy=policy, **options) as recorder:
        while len(expected) < num_records:
            action = draw.choices(["emit", "reserve", "grant", "flush"], [12, 3, 4, 0.4])[0]
            if action in ("emit", "reserve"):
                size = draw.choices([0, 3, 40, 300, RING_BYTES], [1, 8, 20, 4, 0.5])[0]
                tensor = torch.randint(100, [draw.randint(0, size)], generator=values)
                tensor = tensor.to(draw.choice(DTYPES))
                if action == "emit":
                    recorder.emit(tensor.to(device), len(expected))
                else:
                    reservation = recorder.reserve(tensor.shape, tensor.dtype, len(expected))
                    unwritten.append((reservation, tensor.to(device)))
                expected.append((steps, tensor))
                if unwritten and len(expected) - unwritten[0][0].sequence > 10:
                    write_all()
            elif action == "grant":
                write_all()
                recorder.allow_flush_step()
                granted = len(expected)
                if policy == "step_gated" and draw.random() < 0.1:
                    until(lambda granted=granted: len(seen) == granted)
                recorder.begin_step()
                steps += 1
            else:
                recorder.flush_and_wait()
                assert len(seen) == (unwritten[0][0].sequence - 1 if unwritten else len(expected))
            counts["early"] += len(seen) > granted
            assert policy == "autonomous" or len(seen) <= max(granted, last_flush["through"])
        write_all()

    assert [(r.sequence - 1, r.metadata) for r in seen] == [(n, n) for n in range(len(expected))]
    for record, (step, tensor) in zip(seen, expected, strict=True):
        assert record.step == step and record.tensor.dtype == tensor.dtype
        assert torch.equal(record.tensor, tensor)
    return counts


def note_flushes(monkeypatch):
    """Notes how many records had been reserved at the last forced flush."""
    last, flush = {"through": 0}, Drain.flush

    def noting(drain, **options):
        last["through"] = drain.ring.num_reserved
        flush(drain, **options)

    monkeypatch.setattr(Drain, "flush", noting)
    return last


@pytest.mark.parametrize("policy", ["step_gated", "autonomous"])
@pytest.mark.parametrize("seed", range(8))
def test_a_recorder_behaves_like_a_list(seed, policy, monkeypatch):
    assert all(run_at_random(seed, "cpu", policy, 1000, monkeypatch).values())


@pytest.mark.gpu
@pytest.mark.parametrize("policy", ["step_gated", "autonomous"])
def test_10_000_records_on_a_gpu(policy, monkeypatch):
    assert all(run_at_random(0, "cuda", policy, 10_000, monkeypatch).values())
