"""Sparse attention's choice of pages, for each chunk of query rows and each KV head.

A chunk lies within one segment and scores only its own prompt's pages, so its choice cannot depend
on another question. A page's score is the mean of its scores for the chunk's rows.

This runs eagerly in every attention layer, and the public operators' checks of their arguments take
longer than their kernels. So it calls the operators beneath them.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from s1.v1 import decision_pb2 as pb
from s1_engine.runner.packing import PackedStep
from s1_engine.runner.page_lists import PAGES_BEFORE, PATH_START, PageLists, by_head
from s1_engine.runner.staging import to_device
from s1_engine.scheduler.segments import Segment, Step
from s1_engine.scheduler.shapes import pages_for
from s1_kernels import ops
from s1_kernels.tables import StepTables

_MIN_NEAREST = 2  # A chunk always sees its own page, and the one before for its first rows' sake.
_NEAREST_SHARE = 4  # One in this many of the budget's other pages goes to the nearest.


def min_page_budget(preambles: Iterable[Segment]) -> int:
    return max(map(_num_first_pages, [None, *preambles])) + _MIN_NEAREST


def _num_first_pages(preamble: Segment | None) -> int:
    """Every chunk sees the preamble's pages, which have no summaries, and the state's first."""
    return (preamble.prompt_pages if preamble else 0) + 1


class PageChooser:
    """Chooses for one step, whose segments all have the same sparsity and preamble."""

    def __init__(self, step: Step, packed: PackedStep, tables: StepTables, kv_heads: int) -> None:
        segment, device = step[0].segment, tables.paths.device
        assert segment.sparsity
        self._budget, self._scorer, self.has_dense_questions = segment.sparsity
        first = _num_first_pages(segment.state.parent)
        nearest = max(_MIN_NEAREST, (self._budget - first) // _NEAREST_SHARE)
        self._reserved = first, nearest
        self._tables, self._kv_heads = tables, kv_heads
        paths = np.asarray(packed.paths)
        self._all_pages = tables.paths[: len(paths)].expand(kv_heads, -1, -1)
        # Each layer chooses rows of the step's `paths`, [KV heads, chunks, budget] padded with -1.
        self.chosen: dict[int, Tensor] = {}

        is_sparse = np.repeat(
            [not (piece.segment.is_question and self.has_dense_questions) for piece in step],
            [pages_for(piece.length) for piece in step],
        )
        chunks = np.array(packed.chunks[: len(is_sparse)])
        self._candidates = PageLists.of(chunks, paths, kv_heads, device)
        pages, lengths = paths[chunks[:, PATH_START] + chunks[:, PAGES_BEFORE]].T
        # The tables that `choose` returns list all pages and then the chosen ones.
        chunks[is_sparse, PATH_START] = len(paths) + self._budget * np.flatnonzero(is_sparse)
        chunks[is_sparse, PAGES_BEFORE] = chunks[is_sparse, PAGES_BEFORE].clip(max=self._budget - 1)
        arrays = [chunks, by_head(pages, kv_heads), np.tile(lengths, kv_heads)]
        self._chunks, self._own_pages, self._own_lengths = to_device(arrays, device)

    def choose(self, layer: int, q: Tensor, keys: Tensor, summaries: Tensor) -> StepTables:
        """Summarizes the step's own pages, which are in `keys` by now, and picks among all."""
        offsets, _, entries = self._candidates
        by_query = self._score(q, keys.flatten(0, 1), summaries.flatten(0, 1))
        scores = ops.reduce_rr(by_query, offsets, 2, "max", by_query.new_empty(len(entries), 1))
        chosen = entries.new_empty(len(offsets) - 1, self._budget)
        ops.top_k_pages(scores.view(-1), entries, offsets, *self._reserved, chosen)
        self.chosen[layer] = chosen.view(self._kv_heads, -1, self._budget)
        chosen_pages = self._tables.paths[chosen.view(self._kv_heads, -1)]
        paths = torch.cat([self._all_pages, chosen_pages], dim=1)
        return replace(self._tables, chunks=self._chunks, paths=paths)

    def _score(self, q: Tensor, keys: Tensor, summaries: Tensor) -> Tensor:
        """Returns scores [candidates, 1, group]."""
        offsets, indices, _ = self._candidates
        own, dim = (keys, self._own_pages, self._own_lengths), keys.shape[2]
        is_quest = self._scorer == pb.PAGE_SCORER_QUEST
        if is_quest:
            # In Quest's bound, a query's positive part meets the maxima, and the rest the minima.
            ops.summarize_pages(*own, "max", summaries[:, :dim])
            ops.summarize_pages(*own, "min", summaries[:, dim:])
        else:
            summaries = ops.summarize_pages(*own, "mean", summaries[:, :dim])
        queries = ops.mean_queries(q, self._chunks, self._kv_heads, is_quest).flatten(0, 1)
        scores = q.new_empty(len(indices), 1, queries.shape[1], dtype=torch.float32)
        ops.mm_bpr(queries, summaries[:, None], indices, offsets, scores)
        if not is_quest:
            ops.softmax_inplace_r(scores, offsets, dim**-0.5, *self._reserved)
        return scores
