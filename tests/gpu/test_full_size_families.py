"""Promises 1 and 2 for each family in bf16, at published shapes and with random weights."""

import gc
import shutil

import pytest
import torch

from s1_engine import Settings
from s1_server import cases
from s1_server.cli import main
from support import chats, checkpoints, deciders, pointers
from support.families import assert_same_however_served
from support.gpu_memory import skip_under_24_gb
from support.samples import png, question, tree

pytestmark = pytest.mark.gpu

ON_CARD = "cuda", torch.bfloat16
SMALLER = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
QWEN35_2B = SMALLER | {"num_layers": 24, "hidden_size": 2048, "intermediate_size": 6144}
QWEN35_08B = SMALLER | {"num_layers": 24, "hidden_size": 1024, "intermediate_size": 3584}
LLAMA_1B = {
    **{"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64},
}
QWEN3_17B = {
    **{"num_hidden_layers": 28, "hidden_size": 2048, "intermediate_size": 6144},
    **{"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128},
}


def decider(shape):
    return lambda folder: deciders.write(folder, checkpoints.config_4b(**shape), *ON_CARD)


def kev(folder):
    base = pointers.write_base(folder / "base", checkpoints.config_4b(), *ON_CARD)
    pointers.write_kev(folder, base, 256, "cuda")


def strands(folder):
    base = pointers.write_base(folder / "base", checkpoints.config_4b(**QWEN35_2B), *ON_CARD)
    pointers.write_strands(folder, base, 768, "bfloat16", max_length=8192)


WRITERS = {
    "decider-4B": decider({}),
    "decider-2B": decider(QWEN35_2B),
    "decider-0.8B": decider(QWEN35_08B),
    "kev-4B": kev,
    "strands-2B": strands,
    "chat-llama-1B": lambda folder: chats.write_llama(folder, *ON_CARD, **LLAMA_1B),
    "chat-qwen3-1.7B": lambda folder: chats.write_qwen3(folder, *ON_CARD, **QWEN3_17B),
}


@pytest.fixture(scope="module", params=WRITERS)
def settings(request, tmp_path_factory):
    skip_under_24_gb()
    WRITERS[request.param](folder := tmp_path_factory.mktemp("full-size"))
    gc.collect()
    yield Settings(model=str(folder), format=request.param.split("-")[0], device="cuda")
    shutil.rmtree(folder)


def test_an_answer_has_the_same_bits_however_it_is_served(settings):
    texts = map(cases.from_body, cases.load_bodies().values())
    requests = [{"questions": case.questions, "text": case.text} for case in texts]
    most = [question("Which?", *map(str, range(255)), id=id) for id in "ab"]
    most[1].goal = tree(1500)  # So a step ends among its options.
    requests.append({"questions": [*requests[1]["questions"], *most], "text": tree(700)})
    if settings.format == "decider":
        requests.append(requests[1] | {"images": [png(640, 480), png(1280, 800)]})
    assert_same_however_served(settings, requests, tolerance=0)


def test_verify_passes(settings):
    assert main(["verify", f"--model={settings.model}", f"--format={settings.format}"]) == 0
