"""The attention of each question segment's last row over its state, from what a pass leaves.

Only those rows are scored, so the work and the memory are linear in a prompt's length.
"""

import numpy as np
import torch
from torch import Tensor

from s1_engine.observing.request_subscribers import map_regions
from s1_engine.runner.decoder_passes import Pass
from s1_engine.runner.page_lists import PageLists
from s1_engine.runner.staging import to_device
from s1_engine.scheduler.segments import Piece
from s1_engine.scheduler.shapes import pages_for
from s1_kernels import mm_bpr, reduce_rr, softmax_inplace_r
from s1_kernels.tables import PAGE


class AttentionMaps:
    """Maps the questions that end among some pieces. Use it before the next pass is loaded."""

    def __init__(self, done: Pass, pieces: list[Piece]) -> None:
        decoder, step, packed, self._buffers, _, self._chooser = done
        questions = [piece.segment for piece in pieces if piece.ends_question]
        self._kv_heads, device = decoder.kv_heads, decoder.embedding.device
        last_chunks = np.cumsum([pages_for(piece.length) for piece in step]) - 1
        answer_chunks = last_chunks[[piece.segment in questions for piece in step]]
        [self._answer_chunks] = to_device([answer_chunks], device)
        chunks, paths = np.asarray(packed.chunks), np.asarray(packed.paths)
        self._pages = PageLists.of(chunks[answer_chunks], paths, self._kv_heads, device)
        self._key_offsets, self._num_entries = self._pages.offsets * PAGE, len(paths)
        _, lengths = self._buffers.tables.paths[self._pages.entries].unbind(1)
        self._is_padding = torch.arange(PAGE, device=device) >= lengths[:, None]

        # Each map's region is a slice of one head's keys, the padding of their pages included.
        self._regions: list[slice] = []
        num_pages = 0
        for question in questions:
            state = question.state
            first = PAGE * (num_pages + state.prompt_pages - pages_for(len(state.tokens)))
            regions = map_regions(state)
            self._regions += (slice(first + own.start, first + own.stop) for own, _ in regions)
            num_pages += question.prompt_pages
        self.num_values = sum(region.stop - region.start for region in self._regions)

    def compute(self, layer: int, out: Tensor) -> None:
        """Writes each answer's map to `out` [num_values], which may be in pinned host memory."""
        (offsets, indices, _), (keys, *_) = self._pages, self._buffers.caches[layer]
        groups = self._buffers.last_queries[layer].unflatten(1, (self._kv_heads, -1))
        queries = groups.transpose(0, 1).index_select(1, self._answer_chunks).flatten(0, 1)
        _, group, dim = queries.shape
        scores = queries.new_empty(len(indices), PAGE, group, dtype=torch.float32)
        mm_bpr(queries, keys.flatten(0, 1), indices, offsets, out=scores)
        scores.masked_fill_(self._is_unseen(layer)[..., None], -torch.inf)
        # From here on each key is an entry of its own.
        weights = softmax_inplace_r(scores.view(-1, 1, group), self._key_offsets, dim**-0.5)
        by_kv_head = weights.new_empty(len(weights), 1)
        reduce_rr(weights, self._key_offsets, 2, "mean", out=by_kv_head)
        means = by_kv_head.view(self._kv_heads, -1).mean(0)
        out.copy_(torch.cat([means[region] for region in self._regions]), non_blocking=True)

    def _is_unseen(self, layer: int) -> Tensor:
        """Masks [pages, PAGE] the padding, and in a sparse step the pages that were not chosen."""
        chooser = self._chooser
        if not chooser or chooser.has_dense_questions:
            return self._is_padding
        # Each answer has rows of `paths` to itself. Moving up by one makes room for the padding.
        chosen = 1 + chooser.chosen[layer][:, self._answer_chunks].flatten(1).long()
        is_skipped = chosen.new_ones(self._kv_heads, 1 + self._num_entries, dtype=torch.bool)
        is_skipped.scatter_(1, chosen, False)
        entries = self._pages.entries.view(self._kv_heads, -1)[0]
        return self._is_padding | is_skipped[:, 1 + entries].reshape(-1, 1)
