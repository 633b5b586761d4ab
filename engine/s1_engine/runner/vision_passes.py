"""Binds the vision tower to static buffers: one program for each bucket of image tokens.

An image always runs alone, in a bucket that its own size picks, so its bits depend on nothing else.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from s1_engine.core.messages import Size
from s1_engine.inputs.pictures import Picture, patch_lines, patch_places
from s1_engine.models.vision import VisionBuffers, VisionTower, position_taps
from s1_engine.runner.graphs.program import Layout, Program, Stage
from s1_engine.runner.staging import Staging

_PROBE_WIDTH = 8  # In tokens. It divides every bucket.
_COLOURS = 3


@functools.lru_cache(maxsize=32)  # An agent's screens nearly all have one size.
def _geometry(grid: Size, merge: int, patch: int, table_side: int, rows: int) -> list[np.ndarray]:
    """The fields of VisionBuffers that depend on the grid alone, and the patches' lines."""
    places = patch_places(grid, merge)
    by_patch = places, *position_taps(places, table_side), patch_lines(places, patch)
    padding = ((0, rows * merge**2 - len(places)), (0, 0))
    return [np.array([len(places)], np.int32), *(np.pad(array, padding) for array in by_patch)]


class VisionPasses:
    def __init__(self, tower: VisionTower, features: Tensor) -> None:
        """`features` [largest bucket, decoder width] receives each image's result."""
        self.features = features
        self._tower = tower
        self._patch = math.isqrt(len(tower.pixel_mean) // _COLOURS)
        self._programs: dict[int, Program] = {}
        self._staging = Staging(self._blank(len(features)), features.device)
        patches = len(features) * tower.merge**2
        self._variances = features.new_zeros(len(tower.blocks), patches, dtype=torch.float32)

    def program(self, rows: int) -> Program:
        if rows not in self._programs:
            inputs = self._staging.views(self._blank(rows))
            features = self.features[:rows]
            variances = self._variances[:, : rows * self._tower.merge**2]
            self._programs[rows] = Program(
                Layout("vision", rows),
                stages=[Stage(functools.partial(self._run, inputs, features, variances))],
                load_probe=functools.partial(self._load_probe, rows),
                outputs=[features],
                layer_traces=variances,
            )
        return self._programs[rows]

    def load(self, image: Picture, rows: int) -> None:
        self._staging.upload(self._arrays(image.grid, image.pixels, rows))

    def _run(self, inputs: list[Tensor], features: Tensor, variances: Tensor) -> None:
        """Patches are cut by a table, so the program does not depend on the picture's width."""
        *geometry, lines, pixels = inputs
        patches = pixels.view(-1, self._patch * _COLOURS).index_select(0, lines.flatten())
        image = VisionBuffers._make([*geometry, patches.view(len(lines), -1)])
        self._tower.run(image, features, variances)

    def _arrays(self, grid: Size, pixels: np.ndarray, rows: int) -> list[np.ndarray]:
        tower = self._tower
        return [*_geometry(grid, tower.merge, self._patch, tower.table_side, rows), pixels]

    def _num_bytes(self, tokens: int) -> int:
        return tokens * self._tower.merge**2 * len(self._tower.pixel_mean)

    def _blank(self, rows: int) -> list[np.ndarray]:
        return self._arrays(Size(1, 1), np.empty(self._num_bytes(rows), np.uint8), rows)

    def _load_probe(self, rows: int, full: bool) -> None:
        grid = Size(_PROBE_WIDTH, rows // _PROBE_WIDTH) if full else Size(3, 5)
        draw = np.random.default_rng(2 * rows + full)
        pixels = draw.integers(256, size=self._num_bytes(grid[0] * grid[1]), dtype=np.uint8)
        self._staging.upload(self._arrays(grid, pixels, rows))
