"""Binds the vision tower to static buffers: one program for each bucket of image tokens.

An image always runs alone, in a bucket that its own size picks, so it is batch invariant.
"""

import functools
import math
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from s1.v1 import decision_pb2 as pb
from s1_engine.core.messages import Size
from s1_engine.inputs.patches import ResizedImage, patch_coordinates, patch_lines
from s1_engine.models.vision import VisionBuffers, VisionTower, interpolate_positions
from s1_engine.runner.graphs.cache import GraphCache
from s1_engine.runner.graphs.program import Layout, Program, Stage
from s1_engine.runner.packing import image_spans
from s1_engine.runner.staging import Staging
from s1_engine.scheduler import shapes
from s1_engine.scheduler.segments import CacheEntry, Piece

_DUMMY_WIDTH = 8  # This many tokens divide every bucket.
_COLOURS = 3


@functools.lru_cache(maxsize=32)  # An agent's screens nearly all have one size.
def _geometry(grid: Size, merge: int, patch: int, table_side: int, rows: int) -> list[np.ndarray]:
    """Returns the fields of VisionBuffers that depend on the grid alone, and the patches' lines."""
    coordinates = patch_coordinates(grid, merge)
    lines = patch_lines(coordinates, patch)
    by_patch = coordinates, *interpolate_positions(coordinates, table_side), lines
    padding = ((0, rows * merge**2 - len(coordinates)), (0, 0))
    return [np.array([len(coordinates)], np.int32), *(np.pad(array, padding) for array in by_patch)]


class VisionPasses:
    def __init__(
        self, tower: VisionTower, max_image_tokens: int, embedding: Tensor, graphs: GraphCache
    ) -> None:
        """The features have the width, dtype and device of the decoder's `embedding`."""
        self._tower, self._graphs = tower, graphs
        self.max_rows = shapes.bucket(max_image_tokens)
        self.features = embedding.new_zeros(self.max_rows, embedding.shape[1])
        self.step_features = embedding.new_zeros(shapes.MAX_STEP_ROWS, embedding.shape[1])
        # An image that spans steps keeps its features here, since others may run between them.
        self._cut_images: WeakKeyDictionary[CacheEntry, Tensor] = WeakKeyDictionary()
        self._patch = math.isqrt(len(tower.pixel_mean) // _COLOURS)
        self._programs: dict[int, Program] = {}
        self._staging = Staging(self._blank(self.max_rows), embedding.device)
        patches = self.max_rows * tower.merge**2
        self._variances = embedding.new_zeros(len(tower.blocks), patches, dtype=torch.float32)

    def run(self, piece: Piece) -> list[pb.Execution]:
        """Puts a piece's image features in its rows of `step_features`, and lists the passes."""
        executions, entry = [], piece.segment.entry
        for image, tokens, step_rows in image_spans(piece):
            if (features := self._cut_images.pop(entry, None)) is None:
                rows, features = shapes.bucket(image.num_tokens), self.features
                load = functools.partial(self._load, image, rows)
                executions.append(self._graphs.run(self.program(rows), load))
            if tokens.stop < image.num_tokens:
                self._cut_images[entry] = features[: image.num_tokens].clone()
            self.step_features[step_rows].copy_(features[tokens])
        return executions

    def program(self, rows: int) -> Program:
        if rows not in self._programs:
            inputs = self._staging.views(self._blank(rows))
            features = self.features[:rows]
            variances = self._variances[:, : rows * self._tower.merge**2]
            self._programs[rows] = Program(
                Layout("vision", rows),
                stages=[Stage(functools.partial(self._forward, inputs, features, variances))],
                load_dummy=functools.partial(self._load_dummy, rows),
                outputs=[features],
                layer_traces=variances,
            )
        return self._programs[rows]

    def _load(self, image: ResizedImage, rows: int) -> None:
        self._staging.upload(self._arrays(image.grid, image.pixels, rows))

    def _forward(self, inputs: list[Tensor], features: Tensor, variances: Tensor) -> None:
        """Patches are cut by a table, so the program does not depend on the image's width."""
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

    def _load_dummy(self, rows: int, full: bool) -> None:
        grid = Size(_DUMMY_WIDTH, rows // _DUMMY_WIDTH) if full else Size(3, 5)
        draw = np.random.default_rng(2 * rows + full)
        pixels = draw.integers(256, size=self._num_bytes(grid[0] * grid[1]), dtype=np.uint8)
        self._staging.upload(self._arrays(grid, pixels, rows))
