"""Opens and checks all the files that the settings name, without loading a weight."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from s1_engine.errors import LoadError
from s1_engine.loading.lora import Adapter
from s1_engine.loading.sources import ADAPTER_FOLDERS, adapter_folder, sources
from s1_engine.loading.tensors import RandomTensors, StoredTensors, Tensors, check_shapes, read_json
from s1_engine.models.family import HEAD, Family
from s1_engine.models.qwen3_5 import Qwen35
from s1_engine.models.smolvlm import SmolVlm
from s1_engine.settings import Modality, Settings

_FAMILIES: dict[str, type[Qwen35 | SmolVlm]] = {"qwen3_5": Qwen35, "idefics3": SmolVlm}
_DRAFT_PREFIX = "mtp."  # Qwen's multi-token prediction, which only generation uses.


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    family: Family
    tokenizer: Any  # Transformers' own.
    tensors: Tensors
    adapters: dict[Modality, Adapter | None]  # For each modality that is served.
    names: dict[Modality, str]


def open_checkpoint(settings: Settings) -> Checkpoint:
    base, adapter_source = sources(settings)
    is_random = settings.random_weights
    folder = base.fetch(with_weights=not is_random)
    family, tokenizer = _read_configuration(folder, settings.max_pixels)

    with torch.device("meta"):
        skeleton = AutoModelForImageTextToText.from_config(family.config)
    shapes = {name: tuple(tensor.shape) for name, tensor in skeleton.named_parameters()}
    tensors = RandomTensors(shapes, seed="") if is_random else StoredTensors(folder, "model")
    found = {n: shape for n, shape in tensors.shapes.items() if not n.startswith(_DRAFT_PREFIX)}
    if HEAD in found:  # When tied, it is not among the parameters.
        shapes[HEAD] = tuple(skeleton.get_parameter(HEAD).shape)
    check_shapes(folder, found, shapes)

    adapters: dict[Modality, Adapter | None] = dict.fromkeys(settings.modalities)
    if adapter_source:
        root = adapter_source.fetch(with_weights=not is_random)
        folders = {modality: adapter_folder(root, modality) for modality in adapters}
        opened = {
            path: Adapter(path, skeleton, family.language_prefix, is_random)
            for path in dict.fromkeys(folders.values())
        }
        adapters = {modality: opened[path] for modality, path in folders.items()}

    label, note = (adapter_source or base).label(), " (random weights)" if is_random else ""
    names = {modality: f"{label}:{ADAPTER_FOLDERS[modality]}{note}" for modality in adapters}
    return Checkpoint(folder, family, tokenizer, tensors, adapters, names)


def _read_configuration(folder: Path, max_pixels: int) -> tuple[Family, Any]:
    config = read_json(folder / "config.json")
    if (model_type := config.get("model_type")) not in _FAMILIES:
        supported = " and ".join(_FAMILIES)
        raise LoadError(f"{folder}: model_type is {model_type!r}; {supported} are supported")
    if config.get("quantization_config"):
        raise LoadError(f"{folder}: quantized checkpoints are not supported")
    try:
        family = _FAMILIES[model_type](AutoConfig.from_pretrained(folder), folder, max_pixels)
        return family, AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError, StrictDataclassError) as error:
        raise LoadError(f"cannot load {folder}: {' '.join(str(error).split())}") from error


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
