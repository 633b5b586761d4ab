"""Writes a step as the int32 tables that the decoder and its kernels read.

A lone request waits for this while the CPU's caches are cold, when each kind of call to numpy costs
more than a small table does. So the tables are plain arrays, some sliced from precomputed ones.
"""

import functools
import math
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from s1_engine.core.messages import Size
from s1_engine.inputs.patches import ResizedImage
from s1_engine.scheduler import shapes
from s1_engine.scheduler.segments import CacheEntry, Piece, Segment, Step
from s1_kernels.tables import CONV_HISTORY, NO_SLOT, PAGE, WAVES, Chunk, PathEntry, Scan, saved_row

_NO_IMAGE = -1
_POSITIONS_AT_ONCE = 1 << 16
_AXES = 3
_ROWS = array("i", range(shapes.MAX_STEP_ROWS))


class PackedStep(NamedTuple):
    """Every shape but that of `paths` depends on the bucket alone."""

    tokens: memoryview  # [rows]
    image_rows: memoryview  # [rows]: a row of the step's image features, or negative for text
    positions: memoryview  # [rows, 3]: time, row, column
    read_rows: memoryview  # [reads]: the rows that the head reads, in order
    chunks: memoryview
    scans: memoryview
    paths: memoryview  # An empty step has one blank entry, since a view cannot be empty.


class ImageSpan(NamedTuple):
    """Some of an image's tokens, and the rows of the step that they and their features lie in."""

    image: ResizedImage
    tokens: slice
    rows: slice


def pack(step: Step, rows: int, max_reads: int, spatial: bool) -> PackedStep:
    """With `spatial`, an image token's position is its row and column, as in mRoPE."""
    tokens, positions, read_rows, chunks, paths = (array("i") for _ in range(5))
    image_rows = array("i", [_NO_IMAGE]) * rows
    scans = [array("i") for _ in range(WAVES)]
    known_paths: dict[CacheEntry, array] = {}

    for piece in step:
        segment, start, length, first_row = piece[:4]
        tokens.extend(segment.tokens[start : start + length])
        positions += _positions(piece, spatial)
        for span in image_spans(piece):
            image_rows[span.rows] = _ROWS[span.rows]
        read_rows.extend([first_row + index for index in piece.reads])

        first_chunk = len(chunks) // len(Chunk._fields)
        scans[piece.wave].extend(Scan(first_row, length, first_chunk, *piece[-2:]))
        path_start = len(paths) // len(PathEntry._fields)
        pages_before = segment.prompt_pages - len(segment.entry.pages) + start // PAGE
        for chunk in _chunks(piece, path_start, pages_before):
            chunks.extend(chunk)
        paths += _path(segment, known_paths)

    return PackedStep(
        _padded([tokens], rows),
        memoryview(image_rows),
        _padded([positions], rows, _AXES),
        _padded([read_rows], min(rows, max_reads)),
        _padded([chunks], shapes.max_chunks(rows), len(Chunk._fields)),
        _padded(scans, WAVES, shapes.max_segments(rows), len(Scan._fields)),
        _padded([paths], len(paths) // len(PathEntry._fields) or 1, len(PathEntry._fields)),
    )


def image_spans(piece: Piece) -> Iterator[ImageSpan]:
    to_row = piece.first_row - piece.start
    for start, image in piece.segment.images:
        first = max(start, piece.start)
        stop = min(start + image.num_tokens, piece.start + piece.length)
        if first < stop:
            rows = slice(first + to_row, stop + to_row)
            yield ImageSpan(image, slice(first - start, stop - start), rows)


def _padded(parts: list[array], *shape: int) -> memoryview:
    """Divides the table evenly among the parts, and pads each with zeros."""
    share_bytes = math.prod(shape) * _ROWS.itemsize // len(parts)
    table = b"".join([part.tobytes().ljust(share_bytes, b"\0") for part in parts])
    return memoryview(table).cast("i", shape)


def _path(segment: Segment | None, known: dict[CacheEntry, array]) -> array:
    """Returns the PathEntry of each page of the prompt that ends in `segment`."""
    if not segment:
        return array("i")
    if segment.entry not in known:
        pages = segment.entry.pages
        own = array("i", PathEntry(0, PAGE)) * len(pages)
        own[:: len(PathEntry._fields)] = array("i", pages)
        own[-1] = len(segment.tokens) - PAGE * (len(pages) - 1)
        known[segment.entry] = _path(segment.parent, known) + own
    return known[segment.entry]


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
    """Says where the convolution finds a piece's token. A negative index is in an ancestor."""
    if index >= 0:
        return piece.first_row + index
    if piece.follows:
        return _conv_input(piece.follows, piece.follows.length + index)
    return saved_row(piece.from_slot, CONV_HISTORY + index)


def _positions(piece: Piece, spatial: bool) -> array:
    segment, done, stop = piece.segment, piece.start, piece.start + piece.length
    # A text token's position is its index in the segment plus `shift`.
    shift, positions = _next_position(segment.parent, spatial), array("i")
    for start, image in segment.images if spatial else ():
        positions += _text_positions(shift + done, min(start, stop) - done)
        own = slice(_AXES * max(0, done - start), _AXES * max(0, stop - start))
        positions += _grid_positions(image.grid, shift + start)[own]
        done, shift = max(done, start + image.num_tokens), shift - _saved_positions(image)
    return positions + _text_positions(shift + done, stop - done)


def _next_position(segment: Segment | None, spatial: bool) -> int:
    if not segment:
        return 0
    saved = sum(_saved_positions(image) for _, image in segment.images) if spatial else 0
    return _next_position(segment.parent, spatial) + len(segment.tokens) - saved


def _saved_positions(image: ResizedImage) -> int:
    """A spatial image takes up only as many positions as its longer side."""
    return image.num_tokens - max(image.grid)


def _text_positions(first: int, count: int) -> array:
    stop = first + max(0, count)
    return _position_table(-(-stop // _POSITIONS_AT_ONCE) or 1)[_AXES * first : _AXES * stop]


@functools.cache
def _position_table(multiple: int) -> array:
    """Returns [positions, 3], since text has the same position on every axis."""
    positions = range(multiple * _POSITIONS_AT_ONCE)
    return array("i", (position for position in positions for _ in range(_AXES)))


@functools.lru_cache(maxsize=32)  # An agent's screens nearly all have one size.
def _grid_positions(grid: Size, first: int) -> array:
    rows, columns = range(first, first + grid.height), range(first, first + grid.width)
    return array("i", [axis for row in rows for column in columns for axis in (first, row, column)])
