"""The library's tap kernels: on the card if there is one, else in the interpreter."""

import pytest
import torch

tap_kernels = pytest.importorskip("s1_telemetry.tap_kernels")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("count", [0, 1, 1023, 5000])
def test_an_armed_tap_copies_publishes_and_disarms(count, monkeypatch):
    monkeypatch.setattr(tap_kernels, "_MAX_PROGRAMS", 2)
    source = torch.arange(2.0 * count, device=DEVICE)[::2]
    record, mark = torch.full([count + 8], -1.0, device=DEVICE), torch.tensor([0, 0], device=DEVICE)
    target = torch.zeros(3, dtype=torch.int64, device=DEVICE)
    tap_kernels.aim(target, record, mark[1], 1)  # Cancelled by the next.
    tap_kernels.aim(target, record[4:], mark[0], 1 << 40)
    for tensor in (source, source + 1):
        tap_kernels.copy_and_publish(tensor, target)
        assert record.tolist() == [-1] * 4 + source.tolist() + [-1] * 4
        assert mark.tolist() == [1 << 40, -1]
