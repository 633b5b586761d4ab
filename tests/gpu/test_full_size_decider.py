"""Promises 1 and 2 for decider in bf16, at the published shapes and with random weights."""

import gc
import shutil

import pytest
import torch

from s1_engine import Settings
from s1_server import cases
from s1_server.cli import main
from support import checkpoints, deciders
from support.records import EVERYTHING, subscribed, through_decisions
from support.samples import launches, logits, png, serve
from support.waiting import held_engine

pytestmark = pytest.mark.gpu

SMALLER = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
SHAPES = {
    "4B": {},
    "2B": SMALLER | {"num_layers": 24, "hidden_size": 2048, "intermediate_size": 6144},
    "0.8B": SMALLER | {"num_layers": 24, "hidden_size": 1024, "intermediate_size": 3584},
}


@pytest.fixture(scope="module", params=SHAPES)
def settings(request, tmp_path_factory):
    if torch.cuda.get_device_properties(0).total_memory < 21 << 30:
        pytest.skip("needs a 24 GB card")
    folder = tmp_path_factory.mktemp("decider")
    deciders.write(folder, checkpoints.config_4b(**SHAPES[request.param]), "cuda", torch.bfloat16)
    gc.collect()
    yield Settings(model=str(folder), device="cuda")
    shutil.rmtree(folder)


def test_an_answer_has_the_same_bits_however_it_is_served(settings):
    texts = map(cases.from_body, cases.load_bodies().values())
    requests = [{"questions": case.questions, "text": case.text} for case in texts]
    requests.append(requests[1] | {"images": [png(640, 480), png(1280, 800)]})
    with serve(settings, graph=False, telemetry=False) as client:
        eager = [logits(client.predict(**each, skip_cache=True)) for each in requests]
    with serve(settings) as client:
        cold, cached = ([client.predict(**each) for each in requests] for _ in range(2))
        assert list(map(logits, cold)) == list(map(logits, cached)) == eager
        assert "whole" in launches(cold[0]) and client.server_info().graphs.gate_failures == 0
        assert cached[-1].usage.computed_tokens < cold[-1].usage.computed_tokens - 300
        with held_engine(client) as send:
            batched = [send(**each, skip_cache=True) for each in requests]
        assert [logits(call.result()) for call in batched] == eager
        for each, expected in zip(requests, eager, strict=True):
            alone = (client.predict(**each | {"questions": [q]}) for q in each["questions"])
            assert [logits(response)[0] for response in alone] == expected
        with subscribed(client, EVERYTHING) as stream:
            for each, expected in zip(requests, eager, strict=True):
                assert logits(client.predict(**each, skip_cache=True)) == expected
                through_decisions(stream)


def test_verify_passes(settings):
    assert main(["verify", f"--model={settings.model}"]) == 0
