"""Writes a step as the int32 arrays that the decoder and its kernels read. No torch.

A lone request waits for this, so the tables grow as plain arrays, with few calls to numpy.
"""

import functools
from array import array
from typing import NamedTuple

import numpy as np

from s1_engine.messages import Size
from s1_engine.steps import shapes
from s1_engine.steps.segments import Carry, Piece, Segment, Step
from s1_kernels.tables import CONV_HISTORY, NO_SLOT, PAGE, WAVES, Chunk, PathEntry, Scan, saved_row

NO_IMAGE = -1
_ROWS = np.arange(shapes.MAX_STEP_ROWS, dtype=np.int32)


class PackedStep(NamedTuple):
    """Every shape but that of `paths` depends on the bucket alone."""

    tokens: np.ndarray  # [rows]
    image_rows: np.ndarray  # [rows]: a row of the step's image features, or NO_IMAGE
    positions: np.ndarray  # [rows, 3]: time, row, column
    answer_rows: np.ndarray  # [MAX_SEGMENTS], in the order of the pieces that give answers
    chunks: np.ndarray
    scans: np.ndarray
    paths: np.ndarray


def pack(step: Step, rows: int, spatial_positions: bool) -> PackedStep:
    """`spatial_positions` gives image tokens their row and column, not their place in line."""
    tokens, answer_rows, chunks, paths = (array("i") for _ in range(4))
    image_rows = np.full(rows, NO_IMAGE, np.int32)
    positions = np.zeros((rows, 3), np.int32)
    scans = [array("i") for _ in range(WAVES)]
    known_paths: dict[Carry, array] = {}

    for piece in step:
        segment, start, length, first_row = piece[:4]
        tokens.extend(segment.tokens[start : start + length])
        first = _next_position(segment.parent, spatial_positions)
        offset = first - _saved_positions(segment, spatial_positions) + start
        positions[first_row : first_row + length] = _ROWS[:length, None] + offset
        if seen := image_tokens(piece):
            own = slice(first_row, first_row + len(seen))
            image_rows[own] = _ROWS[own]
            if spatial_positions and segment.image:
                positions[own] = first + _grid_positions(segment.image.grid)[start : seen.stop]
        if piece.gives_answer:
            answer_rows.append(first_row + length - 1)

        first_chunk = len(chunks) // len(Chunk._fields)
        scans[piece.wave].extend(Scan(first_row, length, first_chunk, *piece[-2:]))
        path_start = len(paths) // len(PathEntry._fields)
        pages_before = segment.prompt_pages - len(segment.carry.pages) + start // PAGE
        for chunk in _chunks(piece, path_start, pages_before):
            chunks.extend(chunk)
        paths += _path(segment, known_paths)

    return PackedStep(
        _padded([tokens], rows),
        image_rows,
        positions,
        _padded([answer_rows], shapes.MAX_SEGMENTS),
        _padded([chunks], shapes.max_chunks(rows), len(Chunk._fields)),
        _padded(scans, WAVES, shapes.max_segments(rows), len(Scan._fields)),
        np.frombuffer(paths, np.int32).reshape(-1, len(PathEntry._fields)),
    )


def image_tokens(piece: Piece) -> range:
    """Those that it holds, in its first rows. Their features lie in the same rows of the step."""
    image = piece.segment.image
    return range(piece.start, min(piece.start + piece.length, image.num_tokens if image else 0))


def _padded(parts: list[array], *shape: int) -> np.ndarray:
    """Each part begins an equal share of the table, whose rest is zeros."""
    table = np.zeros(shape, np.int32)
    for share, part in zip(table.reshape(len(parts), -1), parts, strict=True):
        share[: len(part)] = part
    return table


def _path(segment: Segment | None, known: dict[Carry, array]) -> array:
    """The PathEntry of each page of the prompt that ends in `segment`."""
    if not segment:
        return array("i")
    if segment.carry not in known:
        pages = segment.carry.pages
        own = array("i", PathEntry(0, PAGE)) * len(pages)
        own[:: len(PathEntry._fields)] = array("i", pages)
        own[-1] = len(segment.tokens) - PAGE * (len(pages) - 1)
        known[segment.carry] = _path(segment.parent, known) + own
    return known[segment.carry]


def _chunks(piece: Piece, path_start: int, pages_before: int) -> list[Chunk]:
    return [
        Chunk(
            piece.first_row + offset,
            min(PAGE, piece.length - offset),
            path_start,
            pages_before + offset // PAGE,
            piece.to_slot if offset + PAGE >= piece.length else NO_SLOT,
            *[_conv_input(piece, index) for index in range(offset - CONV_HISTORY, offset)],
        )
        for offset in range(0, piece.length, PAGE)
    ]


def _conv_input(piece: Piece, index: int) -> int:
    """Where the convolution finds token `index` of a piece. A negative one is an ancestor's."""
    if index >= 0:
        return piece.first_row + index
    if piece.follows:
        return _conv_input(piece.follows, piece.follows.length + index)
    return saved_row(piece.from_slot, CONV_HISTORY + index)


def _next_position(segment: Segment | None, spatial: bool) -> int:
    if not segment:
        return 0
    taken = len(segment.tokens) - _saved_positions(segment, spatial)
    return _next_position(segment.parent, spatial) + taken


def _saved_positions(segment: Segment, spatial: bool) -> int:
    """A spatial image takes up only as many positions as its longer side."""
    return segment.image.num_tokens - max(segment.image.grid) if spatial and segment.image else 0


@functools.lru_cache(maxsize=32)  # An agent's screens nearly all have one size.
def _grid_positions(grid: Size) -> np.ndarray:
    return np.indices((1, grid.height, grid.width), np.int32).reshape(3, -1).T
