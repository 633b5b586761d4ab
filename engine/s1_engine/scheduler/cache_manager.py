"""Hands out pages and slots, and keeps finished states in what is left as the prefix cache.

An entry is *in use* while the step being scheduled, or a running job, needs it. A *cached* one can
be found by its key. Unless it is also in use, it is evicted for whatever needs its memory: least
recently used first, but last if it is *awaited* by a job that has not begun. All steps run on one
stream, so memory may be handed out again once its step has been launched.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from itertools import chain
from typing import NamedTuple

from s1.v1 import decision_pb2 as pb
from s1_engine.scheduler.segments import CacheEntry, Segment
from s1_kernels.tables import NO_SLOT


class CacheBudget(NamedTuple):
    """Bounds the bytes of the cached states."""

    max_bytes: int = 0
    page_bytes: int = 1
    slot_bytes: int = 1

    def bytes_of(self, entry: CacheEntry) -> int:
        return len(entry.pages) * self.page_bytes + self.slot_bytes


class CacheManager:
    def __init__(
        self, pages: Iterable[int], slots: Iterable[int], budget: CacheBudget | None = None
    ) -> None:
        self._free_pages, self._free_slots = list(pages), list(slots)
        self.num_pages = len(self._free_pages)
        self.spare_pages = self.num_pages  # Spare memory is free, or cached and not in use.
        self.spare_slots = len(self._free_slots)
        self._budget = budget or CacheBudget()
        self._in_use: set[CacheEntry] = set()
        self._spent_slots: list[int] = []  # The step being scheduled is the last to read these.
        self._cached: OrderedDict[Hashable, CacheEntry] = OrderedDict()  # The oldest is first.
        self._keys: dict[CacheEntry, Hashable] = {}
        # These cached entries are unfinished, or too large to keep. A small model caches thousands
        # of states, so no step may look at them all.
        self._unfit: dict[CacheEntry, None] = {}
        self._awaited: Counter[Hashable] = Counter()  # It counts jobs by key, and holds no zeros.
        self._cached_bytes = 0  # It may pass the budget while a step is being scheduled.
        self.stats = pb.CacheInfo(max_mib=self._budget.max_bytes >> 20)

    def find(self, segment: Segment) -> CacheEntry | None:
        """The entry may be unfinished, if the job that began it is running or was cancelled."""
        return self._cached.get(segment.key)

    def is_in_use(self, entry: CacheEntry) -> bool:
        return entry in self._in_use

    def start_awaiting(self, state: Segment) -> None:
        """Lets the state stay cached beyond the budget, so that it is computed once."""
        self._awaited[state.key] += 1
        if state.key in self._cached:
            self._cached.move_to_end(state.key)

    def stop_awaiting(self, state: Segment) -> None:
        self._awaited[state.key] -= 1
        if not self._awaited[state.key]:
            del self._awaited[state.key]

    def reuse(self, segment: Segment) -> None:
        """Gives a segment that has not begun the cached entry of its key, if there is one."""
        if segment.entry.pages or not (entry := self.find(segment)):
            return
        segment.entry = entry
        self.stats.hits += 1
        self._cached.move_to_end(segment.key)
        if entry not in self._in_use:
            self._in_use.add(entry)
            self.spare_pages -= len(entry.pages)
            self.spare_slots -= 1

    def allocate_pages(self, segment: Segment, num_pages: int) -> None:
        entry = segment.entry
        while len(self._free_pages) < num_pages:
            self._evict_one()
        entry.pages = [self._free_pages.pop() for _ in range(num_pages)]
        self.spare_pages -= num_pages
        self._in_use.add(entry)
        if segment.key is not None:
            self._cached[segment.key], self._keys[entry] = entry, segment.key
            self._cached_bytes += self._budget.bytes_of(entry)
            self.stats.misses += 1

    def renew_slot(self, entry: CacheEntry, is_continued: bool) -> None:
        """A piece cannot write to the slot that it reads, since its chunks run side by side."""
        if entry.slot != NO_SLOT:
            self._spent_slots.append(entry.slot)
            entry.slot = NO_SLOT
        if is_continued:
            while not self._free_slots:
                self._evict_one()
            entry.slot = self._free_slots.pop()
            self.spare_slots -= 1

    def release(self, unfinished: Iterable[Segment]) -> None:
        """Ends the scheduling of a step. Only what `unfinished` continues from stays in use."""
        needed = {ancestor.entry for segment in unfinished for ancestor in segment.lineage()}
        for entry in filter(self._keys.__contains__, self._in_use):
            if entry.is_unfinished or self._budget.bytes_of(entry) > self._budget.max_bytes:
                self._unfit[entry] = None
            else:
                self._unfit.pop(entry, None)
        for entry in self._in_use - needed:
            self.spare_pages += len(entry.pages)
            self.spare_slots += entry.slot != NO_SLOT
            if entry not in self._keys:
                self._free(entry)
        self._in_use &= needed
        self._free_slots += self._spent_slots
        self.spare_slots += len(self._spent_slots)
        self._spent_slots.clear()
        if self._cached_bytes > self._budget.max_bytes:
            self._trim()
        self.stats.states, self.stats.bytes = len(self._cached), self._cached_bytes

    def forget(self, entry: CacheEntry) -> None:
        """Takes an entry out of the prefix cache."""
        if entry in self._keys:
            del self._cached[self._keys.pop(entry)]
            self._unfit.pop(entry, None)
            self._cached_bytes -= self._budget.bytes_of(entry)
            if entry not in self._in_use:
                self._free(entry)

    def _trim(self) -> None:
        """Evicts down to the budget. Unfinished and oversized entries go first."""
        bytes_of = self._budget.bytes_of
        spared = {self._cached.get(key) for key in self._awaited} | self._in_use
        for entry in self._unfit.keys() - spared:
            self._evict(entry)
        excess = self._cached_bytes - sum(map(bytes_of, self._unfit)) - self._budget.max_bytes
        oldest = []
        for entry in self._cached.values():
            if excess <= 0:
                break
            if entry not in spared:
                oldest.append(entry)
                excess -= bytes_of(entry)
        for entry in oldest:
            self._evict(entry)

    def _evict_one(self) -> None:
        """If all are awaited the most recent goes, since jobs come back in the same order."""
        unfinished = (entry for entry in self._unfit if entry.is_unfinished)
        in_order = chain(unfinished, self._cached.values())
        unawaited = (entry for entry in in_order if self._keys[entry] not in self._awaited)
        candidates = chain(unawaited, reversed(self._cached.values()))
        self._evict(next(entry for entry in candidates if entry not in self._in_use))

    def _evict(self, entry: CacheEntry) -> None:
        self.forget(entry)
        self.stats.evictions += 1

    def _free(self, entry: CacheEntry) -> None:
        """The entry still names its pages, for the step that has yet to be packed."""
        self._free_pages += entry.pages
        if entry.slot != NO_SLOT:
            self._free_slots.append(entry.slot)
