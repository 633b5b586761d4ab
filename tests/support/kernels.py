"""What the kernels' tests share. They run on the card if there is one, else in the interpreter."""

import pytest
import torch

from s1_engine.runner.packing import pack
from s1_engine.runner.staging import to_device
from s1_engine.scheduler import shapes
from s1_engine.scheduler.cache_manager import CacheManager
from s1_engine.scheduler.step_builder import steps_for
from s1_kernels import twins
from s1_kernels.tables import StepTables

gpu = pytest.importorskip("s1_kernels.gpu")

ON_CARD = torch.cuda.is_available()
DEVICE = "cuda" if ON_CARD else "cpu"
HALF = torch.bfloat16 if ON_CARD else torch.float16  # The interpreter gets bf16 wrong.
PAGES, SLOTS = 24, 8
NAN = float("nan")

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=["fp32", "half"])
each_implementation = pytest.mark.parametrize("ops", [twins, gpu], ids=["twin", "kernel"])


def steps(segments, max_rows=512, pages=range(PAGES), slots=range(1, SLOTS)):
    """For each step: its tables, its real rows, and its padded rows."""
    for step in steps_for(segments, CacheManager(pages, slots), max_rows):
        rows = sum(piece.length for piece in step)
        padded = shapes.step_bucket(rows, len(step))
        tables = pack(step, padded, False)[-3:]
        yield StepTables(*to_device(tables, torch.device(DEVICE))), rows, padded
