"""Llama: grouped-query attention in every layer, with plain or scaled RoPE."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from s1_engine.models.architecture import Architecture, require
from s1_engine.models.layers import Norm, Rotary, rotary_frequencies
from s1_engine.models.mixers import Attention
from s1_engine.models.weights import Weights


class Llama(Architecture):
    # These only change the frequencies. The others also scale attention, or follow the length.
    rope_types = ("default", "linear", "llama3")

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        require("mlp_bias", getattr(config, "mlp_bias", False), False)
        require("partial_rotary_factor", config.rope_parameters.get("partial_rotary_factor", 1), 1)

    def mixer(self, weights: Weights, layer: str, index: int) -> Attention:
        module = f"{layer}.self_attn"
        project = weights.linear(*(f"{module}.{part}_proj" for part in "qkv"))
        return self.attention(weights, module, project)

    def norm(self, weights: Weights, module: str) -> Norm:
        return Norm(weights.fp32(f"{module}.weight"), None, self.config.rms_norm_eps)

    def rotary(self, device: torch.device) -> Rotary:
        rope, pairs = self.config.rope_parameters, self.config.head_dim // 2
        if rope["rope_type"] == "default":
            frequencies = rotary_frequencies(rope["rope_theta"], pairs)
        else:
            frequencies, _ = ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.config)
        return Rotary.of(frequencies, [0] * pairs, device)
