"""The device memory of all carries, allocated once and divided among the pools that use it."""

from collections.abc import Collection

from torch import Tensor

from s1_engine.models.decoder import Decoder
from s1_engine.models.mixers import Attention
from s1_engine.scheduler import shapes
from s1_engine.scheduler.cache_manager import Budget, CacheManager
from s1_engine.scheduler.segments import BLANK_SLOT, Segment

_WORK_SLOTS = 8  # States that one step can hold when the cache lends it none.
_TYPICAL_PAGES = 16  # A 1280x800 screen's. It splits the cache's memory between slots and pages.


class KVCache:
    def __init__(
        self,
        decoder: Decoder,
        preambles: Collection[Segment],
        max_prompt_tokens: int,
        max_probe_rows: int,
        cache_bytes: int,
    ) -> None:
        mixers = [layer.mixer for layer in decoder.layers]
        page_bytes = slot_bytes = 0
        for mixer in mixers:
            size = sum(tensor.nbytes for tensor in mixer.allocate_carry(pages=1, slots=1))
            page_bytes += size * isinstance(mixer, Attention)
            slot_bytes += size * (not isinstance(mixer, Attention))
        # A model that lacks one kind of layer has the numbers of that memory for nothing.
        typical = slot_bytes + page_bytes * (_TYPICAL_PAGES if slot_bytes else 1)
        cache_slots = cache_bytes // typical
        cache_pages = cache_slots * _TYPICAL_PAGES
        if page_bytes:
            cache_pages = (cache_bytes - cache_slots * slot_bytes) // page_bytes

        scratch_pages = shapes.max_chunks(shapes.bucket(min(shapes.STEP_ROWS, max_probe_rows)))
        # The longest prompt, and beside it the partial pages of a step.
        work_pages = shapes.pages_for(max_prompt_tokens) + shapes.MAX_SEGMENTS
        pool_pages, pool_slots = work_pages + cache_pages, _WORK_SLOTS + cache_slots
        # Tensors come first: for a cache that no device holds, a pool's lists would fill the host.
        num_pages = scratch_pages + sum(p.prompt_pages for p in preambles) + pool_pages
        num_slots = (BLANK_SLOT + 1) + 1 + len(preambles) + pool_slots
        self.by_layer = [mixer.allocate_carry(num_pages, num_slots) for mixer in mixers]

        self._num_pages, self._num_slots = 0, BLANK_SLOT + 1
        self.scratch_pool = self._set_aside(scratch_pages, 1)
        # Each is used once, so what it hands out is never handed out again.
        self.preamble_pools = {p: self._set_aside(p.prompt_pages, 1) for p in preambles}
        budget = Budget(cache_bytes, page_bytes, slot_bytes)
        self.pool = self._set_aside(pool_pages, pool_slots, budget)

        self.scratch_pages: list[Tensor] = []
        self.scratch_slots: list[Tensor] = []
        for mixer, carry in zip(mixers, self.by_layer, strict=True):
            if isinstance(mixer, Attention):
                self.scratch_pages += (tensor[:scratch_pages] for tensor in carry)
            else:
                self.scratch_slots += (tensor[BLANK_SLOT + 1] for tensor in carry)

    def _set_aside(
        self, num_pages: int, num_slots: int, budget: Budget | None = None
    ) -> CacheManager:
        pages = range(self._num_pages, self._num_pages + num_pages)
        slots = range(self._num_slots, self._num_slots + num_slots)
        self._num_pages, self._num_slots = pages.stop, slots.stop
        return CacheManager(pages, slots, budget)
