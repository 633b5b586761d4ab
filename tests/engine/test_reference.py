"""The baseline of `s1 verify` and `s1 bench` is what the tests' own oracle gives."""

import pytest
import torch

from s1.v1.decision_pb2 import PredictRequest
from s1_engine.core.messages import Request
from s1_engine.loading.checkpoint import Checkpoint
from s1_engine.reference import Reference
from support.samples import QUESTIONS, TREE, png


@pytest.mark.parametrize(
    "screen", [{"text": TREE}, {"image": png(300, 200)}], ids=["text", "image"]
)
def test_the_reference_in_both_of_its_ways(tiny, stock, screen):
    request = Request.of(PredictRequest(questions=QUESTIONS, **screen))
    reference = Reference(Checkpoint(tiny), request.modality, torch.device("cpu"), torch.float32)
    expected = [pytest.approx(stock.logits(q, **screen).tolist(), abs=1e-4) for q in QUESTIONS]
    assert reference.one_at_a_time(request) == expected
    assert reference.batched(request) == expected
