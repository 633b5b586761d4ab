"""Named tensors: read from safetensors files, or drawn at random for a model without weights."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from s1_engine.errors import LoadError

Shapes = Mapping[str, tuple[int, ...]]


class Tensors(Protocol):
    shapes: Shapes

    def read(self, name: str, device: torch.device) -> Tensor:
        """A new fp32 tensor."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise LoadError(f"{path} does not hold a JSON object")
    return content


class StoredTensors:
    def __init__(self, folder: Path, stem: str) -> None:
        """Opens `stem`.safetensors, or the shards that its index lists."""
        index = folder / f"{stem}.safetensors.index.json"
        names = [f"{stem}.safetensors"]
        if index.exists():
            names = sorted(set(read_json(index).get("weight_map", {}).values()))
        self._files: dict[str, Any] = {}
        for name in names:
            try:
                file = safe_open(folder / name, "pt")
            except (OSError, SafetensorError) as error:
                raise LoadError(f"cannot read {folder / name}: {error}") from error
            self._files |= dict.fromkeys(file.keys(), file)
        self.shapes: Shapes = {
            name: tuple(file.get_slice(name).get_shape()) for name, file in self._files.items()
        }

    def read(self, name: str, device: torch.device) -> Tensor:
        return self._files[name].get_tensor(name).to(device).to(torch.float32, copy=True)


class RandomTensors:
    """Each tensor depends on its name, the seed and the kind of device, and on nothing else."""

    def __init__(self, shapes: Shapes, seed: str) -> None:
        self.shapes = shapes
        self._seed = seed

    def read(self, name: str, device: torch.device) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{self._seed}{name}".encode()))
        tensor = torch.empty(self.shapes[name], dtype=torch.float32, device=device)
        if name.endswith("A_log"):  # Slow decay, so that DeltaNet's state matters.
            tensor.uniform_(-7, -1, generator=generator)
        elif name.endswith("bias"):
            tensor.normal_(0, 0.1, generator=generator)
        elif tensor.ndim == 1:  # Sensible both as a norm's weight and as its offset from 1.
            tensor.uniform_(0.25, 0.75, generator=generator)
        else:
            std = 0.02 if "lora_B" in name else tensor[0].numel() ** -0.5
            tensor.normal_(0, std, generator=generator)
        # As a published checkpoint's values do, these load into either dtype without rounding.
        return tensor.bfloat16().float()


def check_shapes(where: Path, found: Shapes, expected: Shapes) -> None:
    """Refuses any tensor that is unused, missing or of another shape."""
    for problem, names in (
        ("has tensors that the model does not use", found.keys() - expected.keys()),
        ("lacks tensors that the model needs", expected.keys() - found.keys()),
    ):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise LoadError(f"{where} {problem}: {min(names)}{more}")
    for name, shape in expected.items():
        if found[name] != shape:
            raise LoadError(f"{where}: {name} has shape {found[name]}; the model needs {shape}")
