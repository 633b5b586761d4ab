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
from s1_engine.loading.tensors import (
    RandomTensors,
    StoredTensors,
    Tensors,
    check_shapes,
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
}
# PEFT's other initialisations, such as PiSSA, also change the base weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
_KEY_PREFIX = "base_model.model."
# An adapter's names begin with these if it was trained on a bare decoder, a causal LM or a VLM.
_DECODER_PREFIXES = ("", "model.", "model.language_model.")


class Adapter:
    def __init__(self, folder: Path, model: nn.Module, prefix: str, random: bool) -> None:
        """`model` is the base without weights, and `prefix` begins its decoder's names."""
        self.folder = folder
        self.options = read_json(folder / CONFIG_FILE)
        self.config = _honoured_config(folder / CONFIG_FILE, self.options)
        stored = None if random else StoredTensors(weight_files(folder, "adapter_model"))
        keys = [key.removeprefix(_KEY_PREFIX) for key in stored.shapes] if stored else []
        used = (p for p in _DECODER_PREFIXES if any(key.startswith(f"{p}layers.") for key in keys))
        self.decoder_prefix = next(used, prefix)

        # Maps each adapted module to the start of its keys and its scale.
        self.targets: dict[str, tuple[str, float]] = {}
        shapes = {}
        for name, module in model.named_modules():
            own_name = name.replace(prefix, self.decoder_prefix, 1)
            in_reach = self.decoder_prefix == prefix or name.startswith((prefix, "lm_head"))
            if not (name and in_reach and check_target_module_exists(self.config, own_name)):
                continue
            if not isinstance(module, nn.Linear) or name == "lm_head":
                raise LoadError(f"{folder} adapts {own_name}, which is not supported")
            key, (rank, scale) = _KEY_PREFIX + own_name, self._rank_and_scale(own_name)
            self.targets[name] = key, scale
            shapes[f"{key}.lora_A.weight"] = (rank, module.in_features)
            shapes[f"{key}.lora_B.weight"] = (module.out_features, rank)
        self.tensors: Tensors = stored or RandomTensors(shapes, seed=folder.name)
        base = self.options.get("base_model_name_or_path")
        where = f"{folder} (an adapter for {base})" if base else folder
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


def _honoured_config(path: Path, options: dict[str, Any]) -> LoraConfig:
    defaults = dataclasses.asdict(LoraConfig())
    for name, value in options.items():
        if name == "init_lora_weights":
            is_supported = value in _PLAIN_INITIALISATIONS
        else:
            is_unset = not value or value == defaults.get(name)
            is_supported = is_unset or name in _HONOURED or name in _WITHOUT_EFFECT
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
