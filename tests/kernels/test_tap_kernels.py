"""The recorder's tap kernels run on the GPU if there is one, or else in Triton's interpreter."""

import pytest
import torch

tap_kernels = pytest.importorskip("s1_telemetry.tap_kernels")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


# The last size is more than the 2 MiB that the largest grid copies at once, so its programs loop.
@pytest.mark.parametrize("count", [0, 1, 1023, 5000, 530_000])
def test_an_armed_tap_copies_publishes_and_disarms(count):
    source = torch.arange(2.0 * count, device=DEVICE)[::2]
    record, flag = torch.full([count + 8], -1.0, device=DEVICE), torch.tensor([0, 0], device=DEVICE)
    target = torch.zeros(3, dtype=torch.int64, device=DEVICE)
    tap_kernels.arm(target, record, flag[1], 1)  # The next call cancels this record.
    tap_kernels.arm(target, record[4:], flag[0], 1 << 40)
    for tensor in (source, source + 1):
        tap_kernels.copy_and_publish(tensor, target)
        assert record.tolist() == [-1] * 4 + source.tolist() + [-1] * 4
        assert flag.tolist() == [1 << 40, -1]
