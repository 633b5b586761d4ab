"""The baseline of `s1 verify` and `s1 bench` is what the tests' own oracle gives."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch
from tokenizers import normalizers

from s1.v1.decision_pb2 import PredictRequest
from s1_engine import Settings
from s1_engine.core.messages import Request
from s1_engine.formats.base import Folders
from s1_engine.loading import checkpoint, fetching
from s1_engine.loading.checkpoint import Checkpoint
from s1_engine.models import qwen3_5
from s1_engine.reference import Reference
from s1_server import cli
from s1_server.cli import verify
from support import checkpoints, deciders
from support.samples import QUESTIONS, TREE, logits, png, serve
from support.stock import StockSmol

CPU = torch.device("cpu")
SCREENS = [{"text": TREE}, {"image": png(300, 200)}]


@pytest.mark.parametrize("screen", SCREENS, ids=["text", "image"])
def test_the_reference_in_both_of_its_ways(tiny, stock, screen):
    request = Request.of(PredictRequest(questions=QUESTIONS, **screen))
    reference = Reference(Checkpoint(tiny), request.modality, CPU, torch.float32)
    expected = [pytest.approx(stock.logits(q, **screen).tolist(), abs=1e-4) for q in QUESTIONS]
    assert reference.one_at_a_time(request) == expected
    assert reference.batched(request) == expected


def drop_the_adapter(monkeypatch):
    monkeypatch.setattr(fetching, "Folders", lambda model, _: Folders(model, None))


def ignore_the_processors_budget(monkeypatch):
    read = qwen3_5.read_image_processor
    monkeypatch.setattr(qwen3_5, "read_image_processor", lambda f: read(f, max_pixels=100_000))


def change_the_tokenizer(monkeypatch):
    def read(folder, read=checkpoint._read_tokenizer):
        tokenizer = read(folder)
        tokenizer.normalizer = normalizers.Replace("Answer", "answer")
        return tokenizer

    monkeypatch.setattr(checkpoint, "_read_tokenizer", read)


@pytest.mark.slow
@pytest.mark.parametrize(
    "plant", [None, drop_the_adapter, ignore_the_processors_budget, change_the_tokenizer]
)
def test_verify_fails_just_when_our_loading_is_wrong(tiny, tmp_path, monkeypatch, capsys, plant):
    model = checkpoints.with_own_adapter(checkpoints.copy(tiny, tmp_path)).model
    checkpoints.edit_json(model / "preprocessor_config.json", max_pixels=70_000)
    monkeypatch.setitem(verify._SCREENS, "image", ("1280x800-1",))  # One screen is enough.
    if plant:
        plant(monkeypatch)
    status = cli.main(
        ["verify", f"--model={model}", "--format=cua", "--modality=image", "--device=cpu"]
    )
    [line] = (line for line in capsys.readouterr().out.splitlines() if "equal the" in line)
    assert (status, "FAILS" in line) == ((1, True) if plant else (0, False))


def assert_the_reference_agrees(settings):
    with serve(settings) as client:
        for screen in SCREENS:
            request = Request.of(PredictRequest(questions=QUESTIONS[:1], **screen))
            reference = Reference(Checkpoint(settings), request.modality, CPU, torch.float32)
            [ours] = logits(client.predict(QUESTIONS[:1], **screen))
            [theirs] = reference.one_at_a_time(request)
            assert [ours[id] for id in sorted(ours)] == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("adapter", ["text", "multimodal"])
def test_the_reference_applies_an_adapter_beside_the_weights(tiny, tmp_path, adapter):
    settings = checkpoints.with_own_adapter(checkpoints.copy(tiny, tmp_path), adapter)
    assert_the_reference_agrees(settings)


@pytest.mark.parametrize("adapter", ["text", "multimodal"])
def test_a_decider_with_an_adapter_beside_it_stays_a_decider(tiny, decider, tmp_path, adapter):
    folder = deciders.configured(Path(decider.model), tmp_path / "tuned", deciders.PUBLISHED)
    shutil.copytree(Path(tiny.adapter, adapter), folder, dirs_exist_ok=True)
    settings = dataclasses.replace(decider, model=folder)
    assert Checkpoint(settings).names["text"] == "decider-test+tuned"
    assert_the_reference_agrees(settings)


@pytest.mark.slow
def test_the_reference_opens_smolvlm():
    image, asked = png(300, 200), QUESTIONS[0]
    request = Request.of(PredictRequest(questions=[asked], image=image))
    reference = Reference(Checkpoint(Settings(model="smolvlm")), "image", CPU, torch.float32)
    expected = StockSmol().logits(asked, image).tolist()
    assert reference.one_at_a_time(request) == [pytest.approx(expected, abs=1e-4)]


@pytest.mark.gpu
def test_verify_passes_on_layers_so_narrow_that_cublas_changes_their_order_of_summing(tiny):
    flags = [f"--model={tiny.model}", f"--adapter={tiny.adapter}", "--graph-max-tokens=256"]
    assert cli.main(["verify", *flags, "--device=cuda", "--dtype=bfloat16"]) == 0


@pytest.mark.slow
def test_verify_covers_smolvlm_on_its_trained_weights():
    assert cli.main(["verify", "--model=smolvlm", "--modality=text", "--device=cpu"]) == 0
