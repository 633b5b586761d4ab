"""Makes a large card stand in for a smaller one."""

import contextlib
import gc

import pytest
import torch


def skip_under_24_gb():
    if torch.cuda.get_device_properties(0).total_memory < 21 << 30:
        pytest.skip("needs a 24 GB card")


@contextlib.contextmanager
def memory_to_spare(num_bytes):
    gc.collect()
    torch.cuda.empty_cache()
    before, total = torch.cuda.get_per_process_memory_fraction(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + num_bytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before)
