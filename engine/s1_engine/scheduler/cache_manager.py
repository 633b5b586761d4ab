"""Hands out the pages and slots of carries, and keeps finished states in what is left. No torch.

A carry is *held* while the step being planned, or a job that is part of the way through, needs it.
A *kept* one can be found by its key. Unless it is also held, it gives way to whatever needs its
memory: least recently used first, but last if it is *awaited* by a job that has not begun. All
steps run on one stream, so memory may be handed out again once its step has been launched.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from s1_engine.core.messages import CacheStats
from s1_engine.scheduler.segments import Carry, Segment
from s1_kernels.tables import NO_SLOT


class Budget(NamedTuple):
    """For the kept states."""

    max_bytes: int = 0
    page_bytes: int = 1
    slot_bytes: int = 1

    def bytes_of(self, carry: Carry) -> int:
        return len(carry.pages) * self.page_bytes + self.slot_bytes


class CacheManager:
    def __init__(
        self, pages: Iterable[int], slots: Iterable[int], budget: Budget | None = None
    ) -> None:
        self._free_pages, self._free_slots = list(pages), list(slots)
        self.num_pages = len(self._free_pages)
        self.spare_pages = self.num_pages  # Like the next: free, or kept and not held.
        self.spare_slots = len(self._free_slots)
        self._budget = budget or Budget()
        self._held: set[Carry] = set()
        self._spent_slots: list[int] = []  # Read by the step being planned, and by no later one.
        self._kept: OrderedDict[Hashable, Carry] = OrderedDict()  # Least recent first.
        self._keys: dict[Carry, Hashable] = {}
        self._awaited: Counter[Hashable] = Counter()  # By key, with no zeros.
        self._kept_bytes = self._hits = self._misses = self._evictions = 0
        self._publish_stats()

    def find(self, segment: Segment) -> Carry | None:
        """A kept carry may be unfinished: another job is at it, or has been cancelled."""
        return self._kept.get(segment.key)

    def is_held(self, carry: Carry) -> bool:
        return carry in self._held

    def start_awaiting(self, state: Segment) -> None:
        """Its carry may outstay the budget, so that it is computed once."""
        self._awaited[state.key] += 1
        if state.key in self._kept:
            self._kept.move_to_end(state.key)

    def stop_awaiting(self, state: Segment) -> None:
        self._awaited[state.key] -= 1
        if not self._awaited[state.key]:
            del self._awaited[state.key]

    def reuse(self, segment: Segment) -> None:
        """Gives a segment that has not begun the kept carry of its key, if there is one."""
        if segment.carry.pages or not (carry := self.find(segment)):
            return
        segment.carry = carry
        self._hits += 1
        self._kept.move_to_end(segment.key)
        if carry not in self._held:
            self._held.add(carry)
            self.spare_pages -= len(carry.pages)
            self.spare_slots -= 1

    def begin(self, segment: Segment, num_pages: int) -> None:
        carry = segment.carry
        while len(self._free_pages) < num_pages:
            self._evict_one()
        carry.pages = [self._free_pages.pop() for _ in range(num_pages)]
        self.spare_pages -= num_pages
        self._held.add(carry)
        if segment.key is not None:
            self._kept[segment.key], self._keys[carry] = carry, segment.key
            self._kept_bytes += self._budget.bytes_of(carry)
            self._misses += 1

    def renew_slot(self, carry: Carry, is_continued: bool) -> None:
        """A piece cannot write to the slot that it reads: its chunks run side by side."""
        if carry.slot != NO_SLOT:
            self._spent_slots.append(carry.slot)
            carry.slot = NO_SLOT
        if is_continued:
            while not self._free_slots:
                self._evict_one()
            carry.slot = self._free_slots.pop()
            self.spare_slots -= 1

    def release(self, unfinished: Iterable[Segment]) -> None:
        """Ends the planning of a step. Only what `unfinished` segments continue from stays held."""
        needed = {ancestor.carry for segment in unfinished for ancestor in segment.lineage()}
        for carry in self._held - needed:
            self.spare_pages += len(carry.pages)
            self.spare_slots += carry.slot != NO_SLOT
            if carry not in self._keys:
                self._free(carry)
        self._held &= needed
        self._free_slots += self._spent_slots
        self.spare_slots += len(self._spent_slots)
        self._spent_slots.clear()
        if self._kept_bytes > self._budget.max_bytes:
            self._trim()
        self._publish_stats()

    def forget(self, carry: Carry) -> None:
        """It will not be found again."""
        if carry in self._keys:
            del self._kept[self._keys.pop(carry)]
            self._kept_bytes -= self._budget.bytes_of(carry)
            if carry not in self._held:
                self._free(carry)

    def _trim(self) -> None:
        """Those that are unfinished, or too large by themselves, go first and push no other out."""
        max_bytes, bytes_of = self._budget.max_bytes, self._budget.bytes_of
        spared, fitting = {self._kept.get(key) for key in self._awaited} | self._held, []
        for carry in list(self._kept.values()):
            if bytes_of(carry) <= max_bytes and not carry.is_unfinished:
                fitting.append(carry)
            elif carry not in spared:
                self._evict(carry)
        excess = sum(map(bytes_of, fitting)) - max_bytes
        for carry in fitting:
            if excess > 0 and carry not in spared:
                excess -= bytes_of(carry)
                self._evict(carry)

    def _evict_one(self) -> None:
        """If all are awaited, the most recent goes: jobs come back for them in the same order."""
        idle = [carry for carry in self._kept.values() if carry not in self._held]
        unawaited = (carry for carry in idle if self._keys[carry] not in self._awaited)
        self._evict(max(unawaited, key=lambda carry: carry.is_unfinished, default=idle[-1]))

    def _evict(self, carry: Carry) -> None:
        self.forget(carry)
        self._evictions += 1

    def _free(self, carry: Carry) -> None:
        """The carry still names its pages, for the step that has yet to be packed."""
        self._free_pages += carry.pages
        if carry.slot != NO_SLOT:
            self._free_slots.append(carry.slot)

    def _publish_stats(self) -> None:
        """Any thread may read them."""
        counts = self._hits, self._misses, self._evictions
        self.stats = CacheStats(len(self._kept), self._kept_bytes, *counts)
