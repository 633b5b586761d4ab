"""A prompt's answer does not depend on how it is cut, packed, or what free memory holds."""

import random

import pytest
import torch

from s1_engine.models.mixers import Attention
from s1_engine.scheduler import shapes
from s1_engine.scheduler.segments import BLANK_SLOT, Segment
from s1_engine.scheduler.step_builder import steps_for
from support.samples import QUESTIONS, TREE, logits, png, question, serve, serve_with_runner, tree


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def served(request, tiny):
    changes = {"device": request.param, "dtype": "float32", "graph": False, "cache_mib": 0}
    with serve_with_runner(tiny, **changes) as client_and_runner:
        yield client_and_runner


@pytest.mark.parametrize(
    "lengths",
    [(1, 1, 1, 1, 1), (2, 1, 3), (3, 2, 4, 1), (63, 64, 65), (65, 1, 63), (64, 4, 2)],
    ids=str,
)
def test_segments_of_any_length_equal_one_whole_forward(served, stock, lengths):
    draw, (_, runner) = random.Random(0), served
    chain = [None]
    for length in lengths:
        chain.append(Segment(draw.choices(range(500), k=length), parent=chain[-1]))
    _, *segments = chain
    segments[-1].reads = [lengths[-1] - 1]
    with torch.no_grad():
        for step in steps_for(segments, runner.kv_cache.manager):
            rows = shapes.bucket(sum(piece.length for piece in step))
            runner.passes.run_eagerly(runner.model.decoders["text"], step, rows)
    whole = stock.letter_logits([token for segment in segments for token in segment.tokens])
    torch.testing.assert_close(runner.passes.outputs[0].cpu(), whole, atol=1e-4, rtol=0)


def test_nan_in_padding_scratch_and_free_cache_changes_nothing(served, stock):
    (client, runner), image = served, png(270, 250)
    clean = logits(client.predict(QUESTIONS[:2], image=image))
    ours = torch.tensor([clean[0][option.id] for option in QUESTIONS[0].options])
    torch.testing.assert_close(ours, stock.logits(QUESTIONS[0], image), atol=1e-4, rtol=0)

    # Only the blank slot and the preambles' entries may be read before they are written.
    entries, buffers = (
        [p.entry for p in runner.model.preambles],
        runner.passes.buffers(shapes.MAX_STEP_ROWS),
    )
    pages = [page for entry in entries for page in entry.pages]
    slots = [BLANK_SLOT, *(entry.slot for entry in entries)]
    for layer, cache in zip(runner.model.decoders["text"].layers, buffers.caches, strict=True):
        kept = pages if isinstance(layer.mixer, Attention) else slots
        for tensor in cache:
            tensor[sorted(set(range(len(tensor))) - set(kept))] = torch.nan
    features = buffers.image_features, runner.vision.features
    for tensor in (*buffers.stream, *buffers.read_stream, buffers.cos_sin, *features):
        tensor.fill_(torch.nan)
    torch.use_deterministic_algorithms(True, warn_only=True)  # Makes torch.empty give NaN.
    try:
        assert torch.empty(1).isnan()
        assert logits(client.predict(QUESTIONS[:2], image=image)) == clean
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("screen", [{"text": TREE}, {"image": png(90, 70)}], ids=["text", "image"])
def test_answer_does_not_depend_on_its_neighbours(client, screen):
    asked = QUESTIONS[0]
    [alone] = logits(client.predict([asked], **screen))
    same_goal = question(asked.goal, "x", id="same goal")
    for before in ([same_goal], QUESTIONS[1:], [question("7" * 61, "y"), same_goal]):
        *_, packed, _ = logits(client.predict([*before, asked, question("Last", "z")], **screen))
        assert packed == pytest.approx(alone, abs=1e-5)


def test_answers_do_not_depend_on_the_default_dtype_of_the_process(tiny):
    def answers():
        with serve(tiny, dtype="float32") as client:
            screens = (
                {"image": png(90, 70)},
                {"text": tree(1300), "page_budget": 8, "dense_questions": False},
            )
            return [logits(client.predict(QUESTIONS, **screen)) for screen in screens]

    expected = answers()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert answers() == expected
    finally:
        torch.set_default_dtype(torch.float32)
