import random
import subprocess
import sys

import pytest

from s1_engine.steps import shapes
from s1_engine.steps.scheduler import BLANK_SLOT, Scheduler, Segment
from s1_kernels.tables import NO_SLOT


def tree(state_length, *question_lengths, parent=None):
    state = Segment([0] * state_length, parent)
    return [state, *(Segment([0] * n, state, is_question=True) for n in question_lengths)]


def plan(scheduler, segments):
    scheduler.add(segments)
    return [
        [(piece.start, piece.length) for piece in step] for step in iter(scheduler.next_step, [])
    ]


def test_a_state_and_its_questions_share_one_step():
    scheduler = Scheduler(range(10), [1])
    scheduler.add(tree(100, 30, 40))
    state, *questions = scheduler.next_step()
    assert [(piece.first_row, piece.wave) for piece in (state, *questions)] == [
        (0, 0),
        (100, 1),
        (130, 1),
    ]
    assert (state.from_slot, state.to_slot) == (BLANK_SLOT, 1)
    assert {(piece.from_slot, piece.to_slot) for piece in questions} == {(1, NO_SLOT)}


def test_long_segments_are_cut_on_their_own_page_grid():
    steps = plan(Scheduler(range(20), [1, 2, 3], max_rows=256), tree(300, 10, 220))
    assert steps == [[(0, 256)], [(256, 44), (0, 10), (0, 192)], [(192, 28)]]


def test_states_wait_for_a_free_slot():
    assert plan(Scheduler(range(10), [1]), tree(5, 6) + tree(7, 8)) == [
        [(0, 5), (0, 6)],
        [(0, 7), (0, 8)],
    ]


def test_a_prompt_beyond_the_pool_is_an_error_that_leaks_nothing():
    scheduler = Scheduler(range(3), [1])
    with pytest.raises(MemoryError):
        plan(scheduler, tree(128, 65))
    scheduler.clear()
    assert plan(scheduler, tree(128, 64)) == [[(0, 128), (0, 64)]]


def test_no_carry_is_overwritten_while_it_is_needed():
    draw = random.Random(0)
    scheduler = Scheduler(range(30), range(1, 5), max_rows=256)
    preamble = Segment([0] * 79)
    scheduler.add([preamble])
    scheduler.next_step()
    scheduler.keep(preamble)
    slot_holds, page_holds = (
        {preamble.slot: (preamble, 79)},
        dict.fromkeys(preamble.pages, preamble),
    )
    for _ in range(200):
        segments = []
        for _ in range(draw.randint(1, 4)):
            lengths = [draw.choice([1, 9, 64, 300]) for _ in range(draw.randint(1, 12))]
            segments += tree(draw.randint(1, 900), *lengths, parent=preamble)
        scheduler.add(segments)
        answered = []
        for step in iter(scheduler.next_step, []):
            assert sum(piece.length for piece in step) <= 256
            for piece in step:  # All writes first: within a wave, pieces run side by side.
                slot_holds[piece.to_slot] = piece.segment, piece.start + piece.length
                page_holds |= dict.fromkeys(piece.segment.pages, piece.segment)
            for piece in step:
                own, parent = piece.segment, piece.segment.parent
                continues = (own, piece.start) if piece.start else (parent, len(parent.tokens))
                assert slot_holds[piece.from_slot] == continues
                assert all(page_holds[page] is s for s in own.lineage() for page in s.pages)
            answered += [piece.segment for piece in step if piece.gives_answer]
        assert answered == [segment for segment in segments if segment.is_question]


def test_every_step_fits_a_listed_bucket():
    listed = set(shapes.buckets_through(shapes.MAX_STEP_ROWS))
    for rows in range(1, shapes.MAX_STEP_ROWS + 1):
        for segments in {1, min(rows, 7), min(rows, shapes.MAX_SEGMENTS)}:
            bucket = shapes.step_bucket(rows, segments)
            assert bucket in listed and bucket >= rows and shapes.max_segments(bucket) >= segments


@pytest.mark.parametrize("module", ["s1_engine.steps.packing", "s1_client", "s1_server.cli"])
def test_imports_no_torch(module):
    check = f"import sys, {module}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", check]).returncode == 0
