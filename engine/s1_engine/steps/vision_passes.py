"""Binds the vision tower to static buffers: one program for each bucket of image tokens.

An image always runs alone, in a bucket that its own size picks, so its bits depend on nothing else.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from s1_engine.graphs.program import Layout, Program, Stage
from s1_engine.inputs.patches import Patches, coordinates
from s1_engine.messages import Size
from s1_engine.models.vision import VisionBuffers, VisionTower, position_taps
from s1_engine.steps.staging import Staging

_PROBE_WIDTH = 8  # In tokens. It divides every bucket.


@functools.lru_cache(maxsize=32)  # An agent's screens nearly all have one size.
def _geometry(grid: Size, merge: int, table_side: int, capacity: int) -> list[np.ndarray]:
    """The fields of VisionBuffers that depend on the grid alone, padded to `capacity` patches."""
    places = coordinates(grid, merge)
    taps, weights = position_taps(places, table_side)
    padding = ((0, capacity - len(places)), (0, 0))
    length = np.array([len(places)], np.int32)
    return [length, *(np.pad(array, padding) for array in (places, taps, weights))]


class VisionPasses:
    def __init__(self, tower: VisionTower, features: Tensor) -> None:
        """`features` [largest bucket, decoder width] receives each image's result."""
        self._tower = tower
        self._features = features
        self._programs: dict[int, Program] = {}
        self._staging = Staging(self._blank(len(features)), features.device)
        patches = len(features) * tower.merge**2
        self._variances = torch.zeros(len(tower.blocks), patches, device=features.device)

    def program(self, rows: int) -> Program:
        if rows not in self._programs:
            buffers = VisionBuffers._make(self._staging.views(self._blank(rows)))
            features = self._features[:rows]
            variances = self._variances[:, : len(buffers.pixels)]
            self._programs[rows] = Program(
                Layout("vision", rows),
                stages=[Stage(functools.partial(self._tower.run, buffers, features, variances))],
                load_probe=functools.partial(self._load_probe, rows),
                outputs=[features],
                layer_traces=variances,
            )
        return self._programs[rows]

    def load(self, image: Patches, rows: int) -> None:
        self._staging.upload(self._arrays(image.grid, image.pixels, rows))

    def _arrays(self, grid: Size, pixels: np.ndarray, rows: int) -> list[np.ndarray]:
        merge = self._tower.merge
        return [*_geometry(grid, merge, self._tower.table_side, rows * merge**2), pixels]

    def _pixel_shape(self, tokens: int) -> tuple[int, int]:
        return tokens * self._tower.merge**2, len(self._tower.pixel_mean)

    def _blank(self, rows: int) -> list[np.ndarray]:
        return self._arrays(Size(1, 1), np.empty(self._pixel_shape(rows), np.uint8), rows)

    def _load_probe(self, rows: int, full: bool) -> None:
        grid = Size(_PROBE_WIDTH, rows // _PROBE_WIDTH) if full else Size(3, 5)
        draw = np.random.default_rng(2 * rows + full)
        pixels = draw.integers(256, size=self._pixel_shape(grid[0] * grid[1]), dtype=np.uint8)
        self._staging.upload(self._arrays(grid, pixels, rows))
