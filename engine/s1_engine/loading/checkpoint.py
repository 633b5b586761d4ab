"""Opens and checks all the files that the settings name, without loading a weight."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from s1_engine.core.errors import LoadError
from s1_engine.core.files import blaming, read_json
from s1_engine.core.messages import Option, Question, Request
from s1_engine.core.settings import MODALITIES, Modality, Settings
from s1_engine.inputs.tokenizer import Control
from s1_engine.loading.libraries import STOCK_ATTENTION, from_folder, quietly
from s1_engine.loading.lora import CONFIG_FILE, Adapter
from s1_engine.loading.sources import ADAPTER_FOLDERS, adapter_folder, sources
from s1_engine.loading.tensors import RandomTensors, StoredTensors, Tensors, check_shapes
from s1_engine.models.architecture import HEAD, Family
from s1_engine.models.idefics3 import SmolVlm
from s1_engine.models.qwen3_5 import Qwen35

_FAMILIES: dict[str, type[Qwen35 | SmolVlm]] = {"qwen3_5": Qwen35, "idefics3": SmolVlm}
_DRAFT_PREFIX = "mtp."  # Qwen's multi-token prediction, which only generation uses.
_TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    family: Family
    tokenizer: Any  # Transformers' own.
    tensors: Tensors
    adapters: dict[Modality, Adapter | None]  # For each modality that is served.
    names: dict[Modality, str]


@quietly()
def open_checkpoint(settings: Settings) -> Checkpoint:
    base, adapter_source = sources(settings)
    is_random = settings.random_weights
    folder = base.fetch(with_weights=not is_random)
    with blaming(folder / "config.json"):
        family = _read_family(folder, settings.max_pixels)
        with torch.device("meta"):
            skeleton = AutoModelForImageTextToText.from_config(
                family.config, attn_implementation=STOCK_ATTENTION, trust_remote_code=False
            )
    shapes = {name: tuple(tensor.shape) for name, tensor in skeleton.named_parameters()}
    tensors = RandomTensors(shapes, seed="") if is_random else StoredTensors(folder, "model")
    found = {n: shape for n, shape in tensors.shapes.items() if not n.startswith(_DRAFT_PREFIX)}
    if HEAD in found:  # When tied, it is not among the parameters.
        shapes[HEAD] = tuple(skeleton.get_parameter(HEAD).shape)
    check_shapes(folder, found, shapes)
    tokenizer = _read_tokenizer(folder, family)

    adapters: dict[Modality, Adapter | None] = dict.fromkeys(settings.modalities)
    if adapter_source:
        root = adapter_source.fetch(with_weights=not is_random)
        folders = {modality: adapter_folder(root, modality) for modality in adapters}
        opened = {}
        for path in dict.fromkeys(folders.values()):
            with blaming(path / CONFIG_FILE):
                opened[path] = Adapter(path, skeleton, family.language_prefix, is_random)
        adapters = {modality: opened[path] for modality, path in folders.items()}

    label, note = (adapter_source or base).label(), " (random weights)" if is_random else ""
    names = {modality: f"{label}:{ADAPTER_FOLDERS[modality]}{note}" for modality in adapters}
    return Checkpoint(folder, family, tokenizer, tensors, adapters, names)


def _read_family(folder: Path, max_pixels: int) -> Family:
    config = read_json(folder / "config.json")
    if (model_type := config.get("model_type")) not in list(_FAMILIES):
        supported = " and ".join(_FAMILIES)
        raise LoadError(f"{folder}: model_type is {model_type!r}; {supported} are supported")
    if config.get("quantization_config"):
        raise LoadError(f"{folder}: quantized checkpoints are not supported")
    return _FAMILIES[model_type](from_folder(AutoConfig, folder), folder, max_pixels)


def _read_tokenizer(folder: Path, family: Family) -> Any:
    path = folder / "tokenizer.json"
    with blaming(path, *(folder / name for name in _TOKENIZER_EXTRAS)):
        tokenizer = from_folder(AutoTokenizer, folder)
        ids = list(tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False).values())
        if len(ids) < len(family.prompt.letters):  # Without files, Transformers makes a blank one.
            raise ValueError("it has no vocabulary")
    # Added tokens that no prompt holds are never looked up, so they need no row.
    added = tokenizer.get_added_vocab()
    for spelling in _control_tokens(family):
        if spelling not in added:
            raise LoadError(f"{folder}: the tokenizer lacks the control token {spelling}")
        ids.append(added[spelling])
    if max(ids) >= (rows := family.text.vocab_size):
        raise LoadError(
            f"{folder}: the tokenizer has ids up to {max(ids)}, but the embedding has {rows} rows; "
            "it is another model's"
        )
    return tokenizer


def _control_tokens(family: Family) -> list[str]:
    prompt, question = family.prompt, Question("", "", (Option(""),))
    parts = [prompt.image_token, prompt.image_end, *prompt.question(Request(()), question)]
    parts += (part for modality in MODALITIES for part in prompt.preamble(modality))
    return [part.spelling for part in parts if isinstance(part, Control)]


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
