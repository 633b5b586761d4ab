"""Qwen3.5 at any dense size: the base of Cua-S1."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Resampling
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from s1_engine.core.errors import LoadError
from s1_engine.inputs.images import MAX_ASPECT_RATIO
from s1_engine.inputs.prompts import CuaPrompt
from s1_engine.loading.weights import Weights
from s1_engine.models.architecture import (
    Family,
    layer_norm,
    patch_embedding,
    read_image_processor,
    require,
)
from s1_engine.models.layers import Linear, Norm, Rotary, rotary_frequencies
from s1_engine.models.mixers import Attention, DeltaNet
from s1_engine.models.vision import VisionBlock, VisionTower
from s1_kernels.tables import CONV_TAPS

_VISION_EPS = 1e-6


class Qwen35(Family):
    language_prefix = "model.language_model"

    def __init__(self, config: Any, folder: Path, max_pixels: int) -> None:
        min_pixels = read_image_processor(folder).size["shortest_edge"]
        if max_pixels < min_pixels:
            raise LoadError(f"max_pixels is {max_pixels}; this model needs at least {min_pixels}")
        self._pixel_range = min_pixels, max_pixels
        size = {"shortest_edge": min_pixels, "longest_edge": max_pixels}
        # Where the file has a max_pixels of its own, that would override `size`.
        processor = read_image_processor(folder, size=size, max_pixels=None)
        super().__init__(config, processor)
        self.prompt = CuaPrompt()
        self.patch, self.merge = self.vision.patch_size, self.vision.spatial_merge_size
        require("linear_conv_kernel_dim", self.text.linear_conv_kernel_dim, CONV_TAPS)
        self._sections = self.text.rope_parameters.get("mrope_section", [11, 11, 10])
        require("the length of mrope_section", len(self._sections), 3)
        require("hidden_size modulo num_heads", self.vision.hidden_size % self.vision.num_heads, 0)
        require("the image processor's resample", processor.resample, int(Resampling.BICUBIC))
        # Rounding can pass the budget: a small image's sides go up, and a strip keeps one token.
        largest = max(max_pixels, 4 * min_pixels) // (self.patch * self.merge) ** 2
        self.max_image_tokens = max(largest, MAX_ASPECT_RATIO)

    def resize(self, picture: np.ndarray) -> np.ndarray:
        size = smart_resize(*picture.shape[:2], self.patch * self.merge, *self._pixel_range)
        if size == picture.shape[:2]:
            return picture
        # As torchvision calls it for the stock processor. With colours last in memory, it is fast.
        pixels = torch.from_numpy(np.require(picture, requirements=("C", "W")))
        batch = pixels[None].permute(0, 3, 1, 2)
        resized = F.interpolate(batch, size, mode="bicubic", antialias=True)
        return resized.numpy()[0].transpose(1, 2, 0)

    def vision_tower(self, weights: Weights) -> VisionTower:
        root = "model.visual"
        blocks = [f"{root}.blocks.{index}" for index in range(self.vision.depth)]
        norms = [*(f"{block}.norm1" for block in blocks), f"{root}.merger.norm"]
        # Half of a head's pairs turn with the patch's row, half with its column.
        pairs = self.vision.hidden_size // self.vision.num_heads // 4
        frequencies = rotary_frequencies(self.vision.rope_parameters["rope_theta"], pairs)
        return VisionTower(
            *self._pixel_statistics(weights.device),
            patch_embedding(weights, f"{root}.patch_embed.proj"),
            weights.exact(f"{root}.pos_embed.weight"),
            Rotary.of(frequencies.repeat(2), [0] * pairs + [1] * pairs, weights.device),
            layer_norm(weights, norms[0], _VISION_EPS),
            [
                VisionBlock(
                    weights.linear(f"{block}.attn.qkv"),
                    weights.linear(f"{block}.attn.proj"),
                    layer_norm(weights, f"{block}.norm2", _VISION_EPS),
                    weights.linear(f"{block}.mlp.linear_fc1"),
                    weights.linear(f"{block}.mlp.linear_fc2"),
                    layer_norm(weights, next_norm, _VISION_EPS),
                )
                for block, next_norm in zip(blocks, norms[1:], strict=True)
            ],
            merger=[weights.linear(f"{root}.merger.linear_fc{n}") for n in (1, 2)],
            heads=self.vision.num_heads,
            merge=self.merge,
        )

    def _mixer(self, weights: Weights, layer: str, index: int) -> Attention | DeltaNet:
        if self.text.layer_types[index] == "full_attention":
            return self._gated_attention(weights, f"{layer}.self_attn")
        module, text = f"{layer}.linear_attn", self.text
        return DeltaNet(
            weights.linear(*(f"{module}.in_proj_{part}" for part in ("qkv", "z", "b", "a"))),
            conv=weights.exact(f"{module}.conv1d.weight")[:, 0].T.contiguous(),
            decay_rate=weights.exact(f"{module}.A_log").exp(),
            decay_bias=weights.exact(f"{module}.dt_bias"),
            norm=weights.exact(f"{module}.norm.weight"),
            out=weights.linear(f"{module}.out_proj"),
            key_heads=text.linear_num_key_heads,
            key_dim=text.linear_key_head_dim,
            heads=text.linear_num_value_heads,
            dim=text.linear_value_head_dim,
            eps=text.rms_norm_eps,
        )

    def _gated_attention(self, weights: Weights, module: str) -> Attention:
        heads, kv_heads = self.text.num_attention_heads, self.text.num_key_value_heads
        # The checkpoint follows each query head with its gate; the gates go last here.
        q_gate, k, v = (weights.merged(f"{module}.{part}_proj") for part in "qkv")
        q, gate = (half.flatten(0, 1) for half in q_gate.unflatten(0, (heads, 2, -1)).unbind(1))
        q_norm, k_norm = (self._norm(weights, f"{module}.{part}_norm").weight for part in "qk")
        return self._attention(
            Linear(torch.cat([q, k, v, gate])),
            torch.stack([q_norm] * heads + [k_norm] * kv_heads),
            weights.linear(f"{module}.o_proj"),
        )

    def _norm(self, weights: Weights, module: str) -> Norm:
        # These norms store their weight's offset from 1.
        return Norm(1 + weights.exact(f"{module}.weight"), None, self.text.rms_norm_eps)

    def _rotary(self, device: torch.device) -> Rotary:
        rope = self.text.rope_parameters
        pairs = int(self.text.head_dim * rope.get("partial_rotary_factor", 1.0)) // 2
        # Interleaved mRoPE: pairs take time, row and column in turn, while each section lasts.
        axes = [pair % 3 if pair // 3 < self._sections[pair % 3] else 0 for pair in range(pairs)]
        return Rotary.of(rotary_frequencies(rope["rope_theta"], pairs), axes, device)
