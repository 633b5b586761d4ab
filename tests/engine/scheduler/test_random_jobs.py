"""Random jobs, drops and failures, against a record of what each page and slot holds."""

import math
import random

import pytest

from s1_engine.scheduler import prefixes
from s1_engine.scheduler.cache_manager import CacheBudget, CacheManager
from s1_engine.scheduler.segments import Segment
from s1_engine.scheduler.shapes import pages_for
from s1_engine.scheduler.step_builder import steps_for
from s1_kernels.tables import NO_SLOT, PAGE
from support.scheduling import Bench, job_of, questions_of, sharing, tree

PAGES, SLOTS, LONGEST = 40, 5, 900


class Memory:
    """A page or slot holds the prompt up to its last token, and the weights that computed it."""

    def __init__(self, preamble, has_slots):
        self._has_slots = has_slots
        self._pages = dict.fromkeys(preamble.entry.pages, "preamble")
        self._slots = {preamble.entry.slot: "preamble"}

    def write(self, step, weights):
        pages, slots = [], []
        for piece in step:
            segment, stop = piece.segment, piece.start + piece.length
            for index in range(piece.start // PAGE, pages_for(stop)):
                pages.append((segment.entry.pages[index], up_to(segment, PAGE * (index + 1))))
            saved = {piece.start + rows: own.slot for rows, own in piece.checkpoints.items()}
            saved |= {stop: piece.to_slot} if piece.to_slot != NO_SLOT else {}
            slots += ((slot, up_to(segment, end)) for end, slot in saved.items())
        for memory, writes in ((self._pages, pages), (self._slots, slots)):
            assert len(dict(writes)) == len(writes)
            memory |= {place: (weights, content) for place, content in writes}
        # Only a piece of the second wave may read a slot that this step writes.
        assert not {piece.from_slot for piece in step if not piece.follows} & dict(slots).keys()

    def read(self, step, weights):
        def expected(segment, stop):
            return (weights, up_to(segment, stop)) if segment.parent else "preamble"

        for piece in step:
            own = piece.segment
            source = own if piece.start else own.parent
            if self._has_slots:
                assert self._slots[piece.from_slot] == expected(source, piece.start or None)
            for segment in own.lineage():
                stop = piece.start + piece.length if segment is own else len(segment.tokens)
                for index, page in enumerate(segment.entry.pages[: pages_for(stop)], 1):
                    assert self._pages[page] == expected(segment, PAGE * index)


def up_to(segment, stop):
    return segment.parent and (up_to(segment.parent, None), segment.tokens[:stop])


def changed(tokens, draw):
    """Grows a state, edits it, cuts it short or replaces it."""
    place, new = draw.randrange(len(tokens)), [draw.randrange(1 << 30)]
    grown = tokens[:-1] + new * draw.choice([1, 20, 64, 300])
    ways = [grown[:LONGEST]] * 4 + [tokens[:place] + new + tokens[place + 1 :]] * 2
    ways += tokens[: place + 1], tokens[: place // PAGE * PAGE + PAGE]
    return draw.choice([*ways, new * draw.choice([1, 40, 64, 200, LONGEST])])


@pytest.mark.parametrize("slot_bytes", [1, 0], ids=["recurrent", "attention only"])
@pytest.mark.parametrize("budget", [0, 12, 25, 1000])
def test_no_page_or_slot_is_overwritten_while_it_is_needed(budget, slot_bytes, monkeypatch):
    monkeypatch.setattr(prefixes, "CHECKPOINT_PAGES", 4)
    draw, preamble = random.Random(budget), Segment([0] * 79)
    bench = Bench(PAGES, SLOTS + budget // 5, CacheBudget(budget, 1, slot_bytes))
    [_] = steps_for([preamble], CacheManager([PAGES, PAGES + 1], [-2]))
    memory, unanswered = Memory(preamble, slot_bytes), {}
    states = [[number] * length for number, length in enumerate([1, 64, 200, 200, 600, LONGEST])]

    def new_job():
        segments, weights = [], draw.choice(["image", "text", "text", "text"])
        for index in draw.sample(range(len(states)), draw.choice([1, 1, 1, 1, 5])):
            if draw.random() < 0.5:
                states[index] = changed(states[index], draw)
            questions = [draw.choice([1, 9, 9, 64, 300]) for _ in range(draw.choice([1, 2, 12]))]
            if draw.random() < 0.9:
                segments += sharing(states[index], *questions, parent=preamble, scope=weights)
            else:
                segments += tree(len(states[index]), *questions, parent=preamble)
        return job_of(segments, weights)

    def drop_at_times():
        if unanswered and draw.random() < 0.02:
            bench.scheduler.drop(job := draw.choice(list(unanswered)))
            del unanswered[job]

    for turn in range(100_000):
        if turn < 6000 and draw.random() < (0.25 if turn % 1000 < 200 else 0.1):
            bench.scheduler.add(job := new_job())
            unanswered[job] = set(questions_of(job))
        drop_at_times()
        queues = bench.scheduler.queues()
        drop_at_times()  # This is when a job is refused for its deadline.
        if not (batch := bench.scheduler.next_batch(queues, dict.fromkeys(unanswered, math.inf))):
            assert not unanswered and bench.cache.stats.bytes <= budget
            if turn >= 6000:
                break
            continue
        assert sum(piece.length for piece in batch.step) <= 256
        is_failed, weights = draw.random() < 0.02, batch.jobs[0].job.weights
        # All writes come first, since within a wave pieces run side by side.
        memory.write(batch.step, "rubbish" if is_failed else weights)
        if is_failed:
            for job in bench.scheduler.abort(batch):
                del unanswered[job]
            continue
        memory.read(batch.step, weights)
        answered = {piece.segment for piece in batch.step if piece.ends_question}
        for job, _, answers, _, is_last in batch.jobs:
            assert set(answers.values()) <= answered and answers.keys() <= unanswered[job]
            unanswered[job] -= answers.keys()
            assert is_last == (not unanswered[job])
            if is_last:
                del unanswered[job]

    cache, stats = bench.cache, bench.cache.stats
    assert not unanswered and (cache.spare_pages, cache.spare_slots) == (PAGES, SLOTS + budget // 5)
    assert stats.hits > 20 and (stats.prefix_hits > 20 or not budget)
    # Nothing has leaked if one step can take every slot, and another every page.
    every_slot = [segment for _ in range(min(PAGES, cache.spare_slots)) for segment in tree(1)]
    for segments in (every_slot, tree(PAGES * PAGE)):
        [_] = steps_for(segments, cache)
    assert (stats.states, stats.bytes) == (0, 0)
