"""The vision tower's forward pass over one image: a ViT, then a merger of neighbouring patches."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from s1_engine.models.layers import Linear, Norm, Rotary, Stream
from s1_kernels import ops


class VisionBuffers(NamedTuple):
    length: Tensor  # [1]: the number of patches, padding not counted
    coordinates: Tensor  # [patches, 2]: row and column
    neighbours: Tensor  # [patches, 4]: see `interpolate_positions`
    neighbour_weights: Tensor
    lines: Tensor  # [patches, patch]: see `patch_lines`
    pixels: Tensor  # These are the image's bytes, row by row.


@dataclass(frozen=True)
class VisionBlock:
    qkv: Linear
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear
    next_norm: Norm  # This is the next block's input norm, or the final norm.


@dataclass(frozen=True)
class VisionTower:
    pixel_mean: Tensor  # [patch * patch * 3], on the scale of uint8
    pixel_std: Tensor
    patch_embedding: Linear
    position_table: Tensor  # fp32 [table_side ** 2, width]
    rotary: Rotary | None
    first_norm: Norm
    blocks: list[VisionBlock]
    merger: list[Linear]  # A GELU stands between each two.
    heads: int
    merge: int

    def run(self, image: VisionBuffers, features: Tensor, variances: Tensor) -> None:
        """Writes `features` [tokens, decoder width], and `variances` [blocks, patches]."""
        # Patches are cut by a table, so a graph does not depend on the image's width.
        lines = image.pixels.view(image.lines.numel(), -1).index_select(0, image.lines.flatten())
        patches = lines.view(len(image.lines), -1)
        pixels = ((patches - self.pixel_mean) / self.pixel_std).to(features.dtype)
        positions = F.embedding_bag(
            image.neighbours,
            self.position_table,
            mode="sum",
            per_sample_weights=image.neighbour_weights,
        )
        stream = Stream(positions, torch.empty_like(positions, dtype=pixels.dtype))
        self.first_norm.add(self.patch_embedding(pixels), stream)
        cos_sin = self.rotary.cos_sin(image.coordinates) if self.rotary else None

        for block, block_variances in zip(self.blocks, variances, strict=True):
            heads = block.qkv(stream.normed).unflatten(1, (3 * self.heads, -1))
            qk, v = heads.split(2 * self.heads, dim=1)
            q, k = (qk if cos_sin is None else ops.rotate(qk, cos_sin, None, 0.0)).chunk(2, dim=1)
            mixed = ops.full_attention(q, k, v, image.length)
            block.mlp_norm.add(block.out(mixed.flatten(1)), stream)
            assert block.up.bias is not None
            update = block.down(ops.gelu_linear(stream.normed, block.up.weight, block.up.bias))
            block.next_norm.add(update, stream, block_variances)

        merged = stream.normed.view(len(features), -1)  # A token's patches are adjacent rows.
        for linear in self.merger[:-1]:
            merged = F.gelu(linear(merged))
        features.copy_(self.merger[-1](merged))


def interpolate_positions(
    coordinates: np.ndarray, table_side: int
) -> tuple[np.ndarray, np.ndarray]:
    """Stretches the square table of learned positions over an image's patches, corner to corner.

    For each patch, returns the four nearest rows of the table and their bilinear weights.
    """
    extent = np.maximum(coordinates.max(axis=0), 1).astype(np.float32)
    exact = (coordinates * (table_side - 1)).astype(np.float32) / extent
    below = exact.astype(np.int32)
    past = exact - below.astype(np.float32)
    nearest = np.stack([below, np.minimum(below + 1, table_side - 1)], axis=-1)
    weights = np.stack([1 - past, past], axis=-1)  # Both are [patches, axis, 2].
    neighbours = nearest[:, 0, :, None] * table_side + nearest[:, 1, None, :]
    bilinear = weights[:, 0, :, None] * weights[:, 1, None, :]
    return neighbours.reshape(-1, 4), bilinear.reshape(-1, 4)
