"""An image as the model sees it, and how a vision tower's patches lie in it."""

from dataclasses import dataclass

import numpy as np

from s1_engine.core.messages import Size


@dataclass(frozen=True, eq=False)
class Picture:
    pixels: np.ndarray  # uint8 [height, width, 3]
    grid: Size  # In tokens, each of which stands for a square of merge x merge patches.

    @property
    def num_tokens(self) -> int:
        return self.grid.width * self.grid.height

    @property
    def size(self) -> Size:
        return Size(*self.pixels.shape[1::-1])


def patch_places(grid: Size, merge: int) -> np.ndarray:
    """The row and column of each patch, with a token's patches adjacent: [patches, 2]."""
    row, column, down, across = np.indices((grid.height, grid.width, merge, merge), np.int32)
    return np.stack([row * merge + down, column * merge + across], axis=-1).reshape(-1, 2)


def patch_lines(places: np.ndarray, patch: int) -> np.ndarray:
    """Each patch's lines, among the picture's runs of `patch` pixels: [patches, patch]."""
    row, column = places.T[:, :, None]
    return (row * patch + np.arange(patch, dtype=np.int32)) * (column.max() + 1) + column
