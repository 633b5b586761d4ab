"""Picks the device and the dtype."""

import re

import torch

from s1_engine.core.errors import LoadError
from s1_engine.core.settings import Settings


def pick_device(settings: Settings) -> tuple[torch.device, torch.dtype]:
    name = settings.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise LoadError(f"device must be cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu":
        return torch.device("cpu"), getattr(torch, settings.dtype or "float32")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise LoadError(f"device {name}: PyTorch sees {torch.cuda.device_count()} CUDA devices")
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise LoadError(f"{torch.cuda.get_device_name(index)} is older than Ampere; use device cpu")
    return torch.device("cuda", index), getattr(torch, settings.dtype or "bfloat16")
