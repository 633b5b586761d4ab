"""Writes a step as the int32 arrays that the decoder and its kernels read. No torch."""

import functools
from typing import NamedTuple

import numpy as np

from s1_engine.steps import shapes
from s1_engine.steps.scheduler import Piece, Segment, Step
from s1_kernels.tables import CONV_HISTORY, NO_SLOT, PAGE, WAVES, Chunk, PathEntry, Scan, saved_row

NO_IMAGE = -1


class PackedStep(NamedTuple):
    """Every shape but that of `paths` depends on the bucket alone."""

    tokens: np.ndarray  # [rows]
    image_rows: np.ndarray  # [rows]: a row of the image's features, or NO_IMAGE
    positions: np.ndarray  # [rows, 3]: time, row, column
    answer_rows: np.ndarray  # [MAX_SEGMENTS], in the order of the pieces that give answers
    chunks: np.ndarray
    scans: np.ndarray
    paths: np.ndarray


def pack(step: Step, rows: int, spatial_positions: bool) -> PackedStep:
    """`spatial_positions` gives image tokens their row and column, not their place in line."""
    tokens = np.zeros(rows, np.int32)
    image_rows = np.full(rows, NO_IMAGE, np.int32)
    positions = np.zeros((rows, 3), np.int32)
    chunks: list[Chunk] = []
    scans: list[list[Scan]] = [[] for _ in range(WAVES)]
    paths = [_table([], 0, len(PathEntry._fields))]
    path_start = 0
    pages_of = functools.cache(_pages)

    for piece in step:
        segment = piece.segment
        own = slice(piece.first_row, piece.first_row + piece.length)
        span = slice(piece.start, piece.start + piece.length)
        tokens[own] = segment.tokens[span]
        positions[own] = _positions(segment, spatial_positions)[span]
        if segment.image:
            features = np.arange(segment.image.num_tokens)[span]
            image_rows[own][: len(features)] = features

        path = np.concatenate([pages_of(ancestor) for ancestor in segment.lineage()])
        pages_before = len(path) - len(segment.pages) + piece.start // PAGE
        scans[piece.wave].append(
            Scan(piece.first_row, piece.length, len(chunks), piece.from_slot, piece.to_slot)
        )
        chunks += _chunks(piece, path_start, pages_before)
        paths.append(path)
        path_start += len(path)

    answer_rows = np.zeros(shapes.MAX_SEGMENTS, np.int32)
    last_rows = [piece.first_row + piece.length - 1 for piece in step if piece.gives_answer]
    answer_rows[: len(last_rows)] = last_rows
    return PackedStep(
        tokens,
        image_rows,
        positions,
        answer_rows,
        _table(chunks, shapes.max_chunks(rows), len(Chunk._fields)),
        np.stack([_table(wave, shapes.max_segments(rows), len(Scan._fields)) for wave in scans]),
        np.concatenate(paths),
    )


def _table(entries: list, capacity: int, fields: int) -> np.ndarray:
    table = np.zeros((capacity, fields), np.int32)
    if entries:
        table[: len(entries)] = entries
    return table


def _pages(segment: Segment) -> np.ndarray:
    lengths = np.minimum(PAGE, len(segment.tokens) - PAGE * np.arange(len(segment.pages)))
    return np.stack([segment.pages, lengths], axis=1, dtype=np.int32)


def _chunks(piece: Piece, path_start: int, pages_before: int) -> list[Chunk]:
    return [
        Chunk(
            piece.first_row + offset,
            min(PAGE, piece.length - offset),
            path_start,
            pages_before + offset // PAGE,
            piece.to_slot if offset + PAGE >= piece.length else NO_SLOT,
            *(_conv_input(piece, index) for index in range(offset - CONV_HISTORY, offset)),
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


def _positions(segment: Segment, spatial: bool) -> np.ndarray:
    """[tokens, 3]. A spatial image takes up as many positions as its longer side."""

    def saved(of: Segment) -> int:
        return of.image.num_tokens - max(of.image.grid) if spatial and of.image else 0

    *ancestors, _ = segment.lineage()
    first = sum(len(ancestor.tokens) - saved(ancestor) for ancestor in ancestors)
    positions = np.arange(len(segment.tokens))[:, None].repeat(3, axis=1) - saved(segment)
    if spatial and segment.image:
        width, height = segment.image.grid
        positions[: width * height] = np.indices((1, height, width)).reshape(3, -1).T
    return first + positions
