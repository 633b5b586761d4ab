"""Writes a step as the int32 tables that the decoder and its kernels read. No torch.

A lone request waits for this with every cache cold, when each kind of call to numpy costs more than
a small table does. So the tables are plain arrays, some cut from ones that are made once.
"""

import functools
import math
from array import array
from typing import NamedTuple

from s1_engine.core.messages import Size
from s1_engine.core.settings import Limits
from s1_engine.scheduler import shapes
from s1_engine.scheduler.segments import Carry, Piece, Segment, Step
from s1_kernels.tables import CONV_HISTORY, NO_SLOT, PAGE, WAVES, Chunk, PathEntry, Scan, saved_row

NO_IMAGE = -1
_AXES = 3
_ROWS = array("i", range(shapes.MAX_STEP_ROWS))


class PackedStep(NamedTuple):
    """Every shape but that of `paths` depends on the bucket alone."""

    tokens: memoryview  # [rows]
    image_rows: memoryview  # [rows]: a row of the step's image features, or NO_IMAGE
    positions: memoryview  # [rows, 3]: time, row, column
    answer_rows: memoryview  # [MAX_SEGMENTS], in the order of the pieces that give answers
    chunks: memoryview
    scans: memoryview
    paths: memoryview  # One blank entry in an empty step, since a view cannot have no rows.


def pack(step: Step, rows: int, spatial_positions: bool) -> PackedStep:
    """`spatial_positions` gives image tokens their row and column, not their place in line."""
    tokens, positions, answer_rows, chunks, paths = (array("i") for _ in range(5))
    image_rows = array("i", [NO_IMAGE]) * rows
    scans = [array("i") for _ in range(WAVES)]
    known_paths: dict[Carry, array] = {}

    for piece in step:
        segment, start, length, first_row = piece[:4]
        tokens.extend(segment.tokens[start : start + length])
        positions += _positions(piece, spatial_positions)
        if seen := image_tokens(piece):
            own = slice(first_row, first_row + len(seen))
            image_rows[own] = _ROWS[own]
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
        memoryview(image_rows),
        _padded([positions], rows, _AXES),
        _padded([answer_rows], shapes.MAX_SEGMENTS),
        _padded([chunks], shapes.max_chunks(rows), len(Chunk._fields)),
        _padded(scans, WAVES, shapes.max_segments(rows), len(Scan._fields)),
        _padded([paths], len(paths) // len(PathEntry._fields) or 1, len(PathEntry._fields)),
    )


def image_tokens(piece: Piece) -> range:
    """Those that it holds, in its first rows. Their features lie in the same rows of the step."""
    image = piece.segment.image
    return range(piece.start, min(piece.start + piece.length, image.num_tokens if image else 0))


def _padded(parts: list[array], *shape: int) -> memoryview:
    """Each part begins an equal share of the table, whose rest is zeros."""
    share_bytes = math.prod(shape) * _ROWS.itemsize // len(parts)
    table = b"".join([part.tobytes().ljust(share_bytes, b"\0") for part in parts])
    return memoryview(table).cast("i", shape)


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


def _positions(piece: Piece, spatial: bool) -> array:
    segment, start, stop = piece.segment, piece.start, piece.start + piece.length
    first, positions = _next_position(segment.parent, spatial), array("i")
    if spatial and segment.image and (seen := image_tokens(piece)):
        positions = _grid_positions(segment.image.grid, first)[_AXES * start : _AXES * seen.stop]
        start = seen.stop
    first -= _saved_positions(segment, spatial)
    in_line = _in_line(-(-(first + stop) // Limits.max_prompt_tokens))
    return positions + in_line[_AXES * (first + start) : _AXES * (first + stop)]


@functools.cache
def _in_line(multiple: int) -> array:
    """[positions, 3] for a multiple of the usual limit: text has its place on every axis."""
    places = range(multiple * Limits.max_prompt_tokens)
    return array("i", (place for place in places for _ in range(_AXES)))


def _next_position(segment: Segment | None, spatial: bool) -> int:
    if not segment:
        return 0
    taken = len(segment.tokens) - _saved_positions(segment, spatial)
    return _next_position(segment.parent, spatial) + taken


def _saved_positions(segment: Segment, spatial: bool) -> int:
    """A spatial image takes up only as many positions as its longer side."""
    return segment.image.num_tokens - max(segment.image.grid) if spatial and segment.image else 0


@functools.lru_cache(maxsize=32)  # An agent's screens nearly all have one size.
def _grid_positions(grid: Size, first: int) -> array:
    rows, columns = range(first, first + grid.height), range(first, first + grid.width)
    return array("i", [axis for row in rows for column in columns for axis in (first, row, column)])
