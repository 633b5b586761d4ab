"""Makes a large card stand in for a smaller one."""

import contextlib
import gc

import torch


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
