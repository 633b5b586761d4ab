"""A prompt's answer does not depend on how it is cut, packed, or what free memory holds."""

import dataclasses
import random

import pytest
import torch

from s1.v1.decision_pb2 import PredictRequest
from s1_engine.inputs.jobs import Job
from s1_engine.runtime import Runtime
from s1_engine.steps.scheduler import Segment
from s1_engine.watching.hub import Hub
from s1_engine.watching.lulls import Lulls
from s1_server.translation import to_request
from support.samples import QUESTIONS, TREE, logits, png, question


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def runtime(request, tiny):
    """The engine without its threads, in fp32."""
    with torch.no_grad():
        settings = dataclasses.replace(tiny, device=request.param, dtype="float32", graph=False)
        yield Runtime(settings, Hub(max_queued_bytes=0), Lulls())


def answer(runtime, **screen):
    request = to_request(PredictRequest(questions=QUESTIONS[:2], **screen))
    image = runtime.jobs.read_image(request.image).patches if request.image else None
    job = runtime.jobs.build(runtime.jobs.tokenize(request), image)
    by_segment = runtime.executor.run(job).letter_logits
    return torch.tensor([by_segment[segment] for segment in job.answer_segments])


@pytest.mark.parametrize(
    "lengths",
    [(1, 1, 1, 1, 1), (2, 1, 3), (3, 2, 4, 1), (63, 64, 65), (65, 1, 63), (64, 4, 2)],
    ids=str,
)
def test_segments_of_any_length_equal_one_whole_forward(runtime, stock, lengths):
    draw = random.Random(0)
    chain = [None]
    for length in lengths:
        chain.append(Segment(draw.choices(range(500), k=length), parent=chain[-1]))
    _, *segments = chain
    segments[-1].is_question = True
    ours = runtime.executor.run(Job("text", segments, segments[-1:])).letter_logits[segments[-1]]
    whole = stock.letter_logits([token for segment in segments for token in segment.tokens])
    torch.testing.assert_close(torch.tensor(ours), whole, atol=1e-4, rtol=0)


def test_nan_in_padding_scratch_and_free_carries_changes_nothing(runtime, stock):
    image = png(270, 250)
    clean = answer(runtime, image=image)
    torch.testing.assert_close(clean[0, :3], stock.logits(QUESTIONS[0], image), atol=1e-4, rtol=0)

    passes = runtime.executor._passes
    free = {"Attention": passes.scheduler._free_pages, "DeltaNet": passes.scheduler._free_slots}
    for layer, carry in zip(runtime.executor._distinct[0].layers, passes.carries, strict=True):
        for tensor in carry:
            tensor[free[type(layer.mixer).__name__]] = torch.nan
    for tensor in (*passes._stream, *passes._answers, passes._turns, passes._image_features):
        tensor.fill_(torch.nan)
    torch.use_deterministic_algorithms(True, warn_only=True)  # Makes torch.empty give NaN.
    try:
        assert torch.empty(1).isnan()
        assert torch.equal(answer(runtime, image=image), clean)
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
