"""The pages that some chunks of a step can see, in the form that the indexer's operators take."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from s1_engine.runner.staging import to_device
from s1_kernels.tables import Chunk

PATH_START, PAGES_BEFORE = map(Chunk._fields.index, ("path_start", "pages_before"))


class PageLists(NamedTuple):
    """Has a list for each KV head and, within that, each chunk. A chunk's own page is last."""

    offsets: Tensor
    indices: Tensor  # They index a cache whose axes of pages and KV heads are flattened into one.
    entries: Tensor  # These are the same pages as rows of the step's `paths`, for any head.

    @classmethod
    def of(
        cls, chunks: np.ndarray, paths: np.ndarray, kv_heads: int, device: torch.device
    ) -> "PageLists":
        lengths = chunks[:, PAGES_BEFORE] + 1
        spans = zip(chunks[:, PATH_START], lengths, strict=True)
        entries = np.concatenate([np.arange(a, a + n, dtype=np.int32) for a, n in spans])
        offsets = np.r_[0, np.tile(lengths, kv_heads)].cumsum(dtype=np.int32)
        pages, _ = paths.T
        indices = by_head(pages[entries], kv_heads)
        return cls(*to_device([offsets, indices, np.tile(entries, kv_heads)], device))


def by_head(pages: np.ndarray, kv_heads: int) -> np.ndarray:
    """Indexes these pages in a flattened cache: all for the first KV head, then for the next."""
    return (pages * kv_heads + np.arange(kv_heads, dtype=np.int32)[:, None]).ravel()
