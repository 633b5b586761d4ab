"""Reads a PEFT LoRA adapter. Whatever PEFT would do with it is either honoured or refused."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import Tensor, nn

from s1_engine.core.errors import LoadError
from s1_engine.core.files import read_json
from s1_engine.loading.stock import EMBEDDING, LM_HEAD
from s1_engine.loading.tensors import (
    RandomTensors,
    StoredTensors,
    Tensors,
    check_shapes,
    decoder_prefix,
    weight_files,
)

CONFIG_FILE = "adapter_config.json"

_HONOURED = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"),
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "eva_config"),
    "ensure_weight_tying",  # It acts only on adapted or trained embeddings, which are refused.
}
_NOTES_PREFIX = "unsloth_"  # Such keys say how Unsloth trained the adapter, and PEFT drops them.
# PEFT's other initialisations, such as PiSSA, also change the base weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_KEY_PREFIX = "base_model.model."
# An adapter's names begin with these if it was trained on a bare decoder, a causal LM or a VLM.
_DECODER_PREFIXES = ("", "model.", "model.language_model.")


class Adapter:
    def __init__(self, folder: Path, model: nn.Module, base: Tensors, seed: str) -> None:
        """`model` is the base without weights. If those are random, `seed` draws the adapter's."""
        options, prefix = read_json(folder / CONFIG_FILE), decoder_prefix(base.shapes)
        self.config = _honoured_config(folder / CONFIG_FILE, options)
        stored = None
        if isinstance(base, StoredTensors):
            stored = StoredTensors(weight_files(folder, "adapter_model"))
            _drop_saved_embeddings(folder, stored, base)
        keys = [key.removeprefix(_KEY_PREFIX) for key in stored.shapes] if stored else []
        used = (p for p in _DECODER_PREFIXES if any(key.startswith(f"{p}layers.") for key in keys))
        own_prefix = next(used, prefix)
        reachable = {
            name.replace(prefix, own_prefix, 1): (name, module)
            for name, module in model.named_modules()
            if name and (own_prefix == prefix or name.startswith((prefix, "lm_head")))
        }
        if str(self.config.target_modules).lower() == "all-linear":
            linears = {name for name, (_, each) in reachable.items() if isinstance(each, nn.Linear)}
            self.config.target_modules = linears - {"lm_head"}

        # Maps each adapted module to the start of its keys and its scale.
        self.targets: dict[str, tuple[str, float]] = {}
        shapes = {}
        for own_name, (name, module) in reachable.items():
            if not check_target_module_exists(self.config, own_name):
                continue
            if not isinstance(module, nn.Linear) or name == "lm_head":
                raise LoadError(f"{folder} adapts {own_name}, which is not supported")
            key, (rank, scale) = _KEY_PREFIX + own_name, self._rank_and_scale(own_name)
            self.targets[name] = key, scale
            shapes[f"{key}.lora_A.weight"] = (rank, module.in_features)
            shapes[f"{key}.lora_B.weight"] = (module.out_features, rank)
        self.tensors: Tensors = stored or RandomTensors(shapes, seed)
        base_name = options.get("base_model_name_or_path")
        where = f"{folder} (an adapter for {base_name})" if base_name else folder
        check_shapes(where, self.tensors.shapes, shapes)
        if not shapes:
            raise LoadError(f"{where}: target_modules matches no module of this model")

    def update(self, module: str, device: torch.device) -> Tensor:
        """Returns what the adapter adds to a module's weight, in fp32."""
        key, scale = self.targets[module]
        a, b = (self.tensors.read(f"{key}.lora_{side}.weight", device) for side in "AB")
        return (b * scale) @ a

    def _rank_and_scale(self, module: str) -> tuple[int, float]:
        config = self.config
        ranks, alphas = config.rank_pattern or {}, config.alpha_pattern or {}
        rank = ranks.get(get_pattern_key(ranks, module), config.r)
        alpha = alphas.get(get_pattern_key(alphas, module), config.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if config.use_rslora else rank)


def refuse_as_model(folder: Path) -> None:
    """Says which flags to use if a folder that lacks a model's files holds an adapter's."""
    for path in (*folder.glob(CONFIG_FILE), *sorted(folder.glob(f"*/{CONFIG_FILE}"))):
        base_name = read_json(path).get("base_model_name_or_path")
        advice = f"give it as --adapter, with --model {base_name or 'set to its base'}"
        raise LoadError(f"{folder} holds an adapter, and no whole model; {advice}")


def _drop_saved_embeddings(folder: Path, stored: StoredTensors, base: StoredTensors) -> None:
    """PEFT may save the base's embeddings along, and would then load them in the base's place."""
    embedding = decoder_prefix(base.shapes) + EMBEDDING
    head = LM_HEAD if LM_HEAD in base.shapes else embedding
    for key in [key for key in stored.shapes if key.endswith((EMBEDDING, LM_HEAD))]:
        saved = stored.as_stored(key)
        original = base.as_stored(head if key.endswith(LM_HEAD) else embedding)
        # In slices, two dtypes can be compared without a copy of either matrix.
        slices = zip(saved.split(1024), original.split(1024), strict=True)
        if saved.shape != original.shape or not all((a == b).all() for a, b in slices):
            advice = "merge the adapter into its base, and give that as --model"
            raise LoadError(f"{folder}: {key} differs from the base's; {advice}")
        del stored.shapes[key]


def _honoured_config(path: Path, options: dict[str, Any]) -> LoraConfig:
    defaults = dataclasses.asdict(LoraConfig())
    for name, value in options.items():
        if name == "init_lora_weights":
            is_supported = value in _PLAIN_INITIALISATIONS
        else:
            is_unset = not value or value == defaults.get(name)
            is_without_effect = name in _WITHOUT_EFFECT or name.startswith(_NOTES_PREFIX)
            is_supported = is_unset or is_without_effect or name in _HONOURED
        if not is_supported:
            raise LoadError(f"{path}: {name} = {value!r} is not supported")
    honoured = {name: options.get(name, defaults[name]) for name in _HONOURED}
    for name, kinds in (("r", int), ("lora_alpha", int | float)):
        if not (isinstance(value := honoured[name], kinds) and 0 < value < math.inf):
            raise LoadError(f"{path}: {name} = {value!r} is not a positive number")
    for name in ("rank_pattern", "alpha_pattern"):
        by_module = honoured[name] or {}
        if not (isinstance(by_module, dict) and all(map(_is_finite, by_module.values()))):
            raise LoadError(f"{path}: {name} = {by_module!r} does not give modules numbers")
    if not isinstance(targets := honoured["target_modules"], str | list) or not targets:
        raise LoadError(f"{path}: target_modules = {targets!r} names no modules")
    return LoraConfig(**honoured)


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
