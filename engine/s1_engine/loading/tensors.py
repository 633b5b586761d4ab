"""Named tensors: read from safetensors files, or drawn at random for a model without weights."""

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3
from safetensors import safe_open
from torch import Tensor

from s1_engine.core.errors import LoadError
from s1_engine.core.files import read_json, reading_tensors
from s1_engine.loading.stock import EMBEDDING

Shapes = Mapping[str, tuple[int, ...]]


class StoredTensors:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._places: dict[str, tuple[Path, Any, str]] = {}  # Each has a path, its file and a key.
        for path in paths:
            with reading_tensors(path):
                file = safe_open(path, "pt")
            self._places |= {key: (path, file, key) for key in file.keys()}  # noqa: SIM118
        self.shapes = {
            key: tuple(file.get_slice(key).get_shape()) for _, file, key in self._places.values()
        }

    def move_decoder(self, prefix: str) -> None:
        """Renames the decoder's tensors, since makers save them under different prefixes."""
        old = decoder_prefix(self.shapes)
        own = tuple(old + start for start in (EMBEDDING, "layers.", "norm."))
        if prefix + EMBEDDING not in self.shapes:
            names = {n: prefix + n[len(old) :] if n.startswith(own) else n for n in self.shapes}
            self._places = {names[name]: place for name, place in self._places.items()}
            self.shapes = {names[name]: shape for name, shape in self.shapes.items()}

    def as_stored(self, name: str) -> Tensor:
        """Returns a tensor on the host, in the file's dtype."""
        _, file, key = self._places[name]
        return file.get_tensor(key)

    def read(self, name: str, device: torch.device) -> Tensor:
        """Returns a new fp32 tensor."""
        return as_fp32(self._places[name][0], name, self.as_stored(name), device)

    def digest(self, name: str) -> str:
        """Hashes every byte where the file is mapped, and lets go of the GIL meanwhile."""
        stored = self.as_stored(name)
        hasher = blake3(f"{stored.dtype} {self.shapes[name]}".encode())
        return hasher.update(stored.flatten().view(torch.uint8).numpy().data).hexdigest()


def as_fp32(path: Path, name: str, stored: Tensor, device: torch.device) -> Tensor:
    """Returns a copy, and refuses values that no model could use."""
    if not stored.is_floating_point():
        raise LoadError(f"{path}: {name} is {stored.dtype}; quantized weights are not supported")
    tensor = stored.detach().to(device).to(torch.float32, copy=True)
    if not torch.stack(tensor.aminmax()).isfinite().all():  # This needs no mask in memory.
        raise LoadError(f"{path}: {name} holds NaN or infinity")
    return tensor


def weight_files(folder: Path, stem: str) -> list[Path]:
    """Returns `stem`.safetensors, or failing that the shards that its index lists."""
    single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        places = read_json(index).get("weight_map")
        if not (isinstance(places, dict) and all(map(_is_safetensors, places.values()))):
            raise LoadError(f"{index}: weight_map must give each tensor's .safetensors file")
        return [folder / name for name in sorted(set(places.values()))]
    if any(folder.glob(f"{stem}-*.safetensors")):
        raise LoadError(f"{folder} has shards, but lacks {index.name}")
    raise LoadError(f"{folder} lacks {single.name}; only safetensors is read, never .bin or .pt")


def _is_safetensors(name: object) -> bool:
    """Transformers would open a shard of any other name as a pickle."""
    return isinstance(name, str) and name.endswith(".safetensors")


class RandomTensors:
    """Each tensor depends on its name, the seed and the kind of device, and on nothing else."""

    def __init__(self, shapes: Shapes, seed: str) -> None:
        self.shapes = shapes
        self._seed = seed

    def read(self, name: str, device: torch.device) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{self._seed}{name}".encode()))
        tensor = torch.empty(self.shapes[name], dtype=torch.float32, device=device)
        if name.endswith("A_log"):  # The decay is slow, so that DeltaNet's state matters.
            tensor.uniform_(-7, -1, generator=generator)
        elif name.endswith("bias"):
            tensor.normal_(0, 0.1, generator=generator)
        elif tensor.ndim == 1:  # This suits both a norm's weight and its offset from 1.
            tensor.uniform_(0.25, 0.75, generator=generator)
        else:
            std = 0.02 if "lora_B" in name else tensor[0].numel() ** -0.5
            tensor.normal_(0, std, generator=generator)
        # As a published checkpoint's values do, these load into either dtype without rounding.
        return tensor.bfloat16().float()

    def digest(self, name: str) -> str:
        return f"random {self._seed} {self.shapes[name]}"


Tensors = StoredTensors | RandomTensors


def decoder_prefix(names: Iterable[str]) -> str:
    """Returns what stands before the names of the decoder's tensors, such as "model."."""
    return next((name.removesuffix(EMBEDDING) for name in names if name.endswith(EMBEDDING)), "")


def check_shapes(where: Path | str, found: Shapes, expected: Shapes) -> None:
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
