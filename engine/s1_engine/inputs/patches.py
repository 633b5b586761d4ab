"""Cuts a picture into the patches that a vision tower reads."""

from dataclasses import dataclass

import numpy as np

from s1_engine.messages import Size


@dataclass(frozen=True, eq=False)
class Patches:
    """An image as the model sees it. Each token stands for a square of merge x merge patches."""

    pixels: np.ndarray  # uint8 [patches, patch * patch * 3]; a token's patches are adjacent
    grid: Size  # In tokens.
    size: Size  # In pixels.

    @property
    def num_tokens(self) -> int:
        return self.grid.width * self.grid.height


def cut(picture: np.ndarray, patch: int, merge: int) -> Patches:
    """`picture` is [height, width, 3], each side a multiple of patch * merge."""
    height, width, _ = picture.shape
    grid = Size(width // (patch * merge), height // (patch * merge))
    blocks = picture.reshape(grid.height, merge, patch, grid.width, merge, patch * 3)
    pixels = blocks.transpose(0, 3, 1, 4, 2, 5).reshape(-1, patch * patch * 3)
    return Patches(pixels, grid, Size(width, height))


def coordinates(grid: Size, merge: int) -> np.ndarray:
    """The row and column of each patch, in the order of `Patches.pixels`: [patches, 2]."""
    row, column, down, across = np.indices((grid.height, grid.width, merge, merge), np.int32)
    return np.stack([row * merge + down, column * merge + across], axis=-1).reshape(-1, 2)
