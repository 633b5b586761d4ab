"""Which format a checkpoint gets, and the shapes that a checkpoint's files may take."""

import dataclasses
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import (
    AutoImageProcessor,
    AutoTokenizer,
    Qwen3_5ForCausalLM,
    Qwen3_5ForConditionalGeneration,
)

from s1_engine import LoadError
from s1_engine.formats.base import Folders
from s1_engine.formats.lettered import LetteredFormat
from s1_engine.inputs.parts import Control, ImageSlot, Prompt
from s1_engine.loading import registry
from s1_engine.loading.checkpoint import Checkpoint
from s1_server import cli
from support.calls import refused
from support.samples import QUESTIONS, TREE, logits, png, serve, serve_with_runner, tree
from support.stock import StockCua, largest_gap

ASKED = QUESTIONS[:2]
DECODER = "model.language_model."


@pytest.fixture
def copied(copied):
    """Settings that name no format, for a copy of the checkpoint."""
    return dataclasses.replace(copied, format=None)


def refusal(settings, **changes):
    with pytest.raises(LoadError) as caught, serve(settings, **changes):
        pass
    return str(caught.value)


def take_weights(folder):
    """Removes a folder's weights, and returns them."""
    tensors = {n: t.clone() for f in folder.glob("*.safetensors") for n, t in load_file(f).items()}
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    return tensors


def save_decoder(tensors, folder, prefix):
    own = {prefix + n.removeprefix(DECODER): t for n, t in tensors.items() if n.startswith(DECODER)}
    save_file(own, folder / "model.safetensors")


@pytest.mark.parametrize("removed", [None, "text", "multimodal"])
def test_an_adapter_folder_with_text_or_multimodal_is_cua(copied, removed):
    if removed:
        shutil.rmtree(copied.adapter / removed)
    modality = {"text": "image", "multimodal": "text"}.get(removed)
    assert Checkpoint(dataclasses.replace(copied, modality=modality)).format_name == "cua"


@pytest.mark.parametrize("adapter", [None, "text"])
def test_any_other_checkpoint_needs_the_flag(copied, adapter):
    settings = dataclasses.replace(copied, adapter=adapter and copied.adapter / adapter)
    assert "does not say what prompt it was trained on; give --format" in refusal(settings)
    assert (
        refusal(settings, format="gpt")
        == "format must be chat, cua, decider, kev, smolvlm or strands, not 'gpt'"
    )
    assert Checkpoint(dataclasses.replace(settings, format="cua")).format_name == "cua"


@pytest.mark.parametrize("beside", ["model", "adapter"])
@pytest.mark.parametrize(
    ("marker", "family"),
    [
        ("joint_head_config.json", "Clef"),
        ("model.json", "Open-Jev"),
        ("package/checkpoint/model.json", "Open-Jev"),
        ("decision_config.json", "pplx-decider"),
    ],
)
def test_a_family_that_is_not_served_is_refused_by_name(copied, marker, family, beside):
    path = getattr(copied, beside) / marker
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{}")
    assert f"{path.parents[marker.count('/')]} has {marker}, the marker of {family}," in refusal(
        copied
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
    ],
)
def test_a_model_that_no_format_could_serve_is_not_asked_for_one(copied, change, words):
    path = copied.model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert words in refusal(copied, adapter=None)


def test_a_presets_prompt_is_not_put_to_another_familys_adapter(tiny, kev):
    with pytest.raises(LoadError, match="is a kev checkpoint; give it as --model"):
        registry.recognise_format(Folders(Path(tiny.model), kev.model), preset_format="cua")


@pytest.mark.parametrize("format", [None, "kev"])
@pytest.mark.parametrize("family", ["decider", "strands"])
def test_two_decision_models_are_not_mixed(request, kev, family, format):
    settings = dataclasses.replace(request.getfixturevalue(family), adapter=kev.model)
    assert "are each a decision model" in refusal(settings, format=format)


def test_a_model_that_is_given_as_the_base_must_be_one(kev, tmp_path):
    assert "config.json" in refusal(kev, model=tmp_path, adapter=kev.model)


def test_a_config_beside_an_adapter_does_not_hide_its_base(strands, pointer_base, tmp_path):
    (shutil.copytree(strands.model, tmp_path / "own") / "config.json").write_text("{}")
    assert Checkpoint(dataclasses.replace(strands, model=tmp_path / "own")).folder == pointer_base


def test_a_format_cannot_be_given_more_options_than_it_has_labels(tiny):
    assert (
        refusal(tiny, max_options=27) == "max_options must be at most 26 in the cua format, not 27"
    )


@pytest.mark.parametrize("is_flat", [True, False], ids=["text config", "whole config"])
@pytest.mark.parametrize("prefix", [DECODER, "model.", ""])
def test_a_checkpoint_without_a_tower_serves_text(copied, client, prefix, is_flat):
    if is_flat:
        Qwen3_5ForCausalLM.from_pretrained(copied.model).config.save_pretrained(copied.model)
    save_decoder(take_weights(copied.model), copied.model, prefix)
    (copied.model / "preprocessor_config.json").unlink()
    with serve(copied) as other:
        assert logits(other.predict(ASKED, text=TREE)) == logits(client.predict(ASKED, text=TREE))
        assert "for text only" in refused(other.predict, ASKED, image=png(64, 64)).details()
    assert "no vision tower" in refusal(copied, modality="image")


def test_a_saved_causal_lm_serves_text_as_transformers_would(copied, tmp_path):
    folder = tmp_path / "causal"
    Qwen3_5ForCausalLM.from_pretrained(copied.model).save_pretrained(folder)
    AutoTokenizer.from_pretrained(copied.model).save_pretrained(folder)
    settings = dataclasses.replace(copied, model=folder)
    shutil.copy(copied.model / "preprocessor_config.json", folder)  # Only the oracle asks for one.
    stock = StockCua(settings)
    (folder / "preprocessor_config.json").unlink()
    with serve(settings) as client:
        assert largest_gap(client, stock, ASKED, text=TREE) < 1e-5


@pytest.mark.slow
def test_s1_verify_checks_a_checkpoint_without_a_tower(copied, capsys):
    save_decoder(take_weights(copied.model), copied.model, "model.")
    flags = [f"--model={copied.model}", f"--adapter={copied.adapter}", "--device=cpu"]
    assert cli.main(["verify", *flags]) == 0
    printed = capsys.readouterr().out
    assert "text: probabilities equal" in printed and "image:" not in printed


def test_serving_text_alone_takes_nothing_for_images(copied, client):
    (copied.model / "preprocessor_config.json").unlink()
    with serve_with_runner(copied, modality="text") as (other, runner):
        assert logits(other.predict(ASKED, text=TREE)) == logits(client.predict(ASKED, text=TREE))
        assert runner.vision is runner.passes.buffers(64).image_features is None
        assert runner.model.vision_tower is None


class ImagesAmidText(LetteredFormat):
    """Shows the image twice, with the request's text between, from a tower in its own folder."""

    max_pixels = 90_000
    max_images = 2

    def __init__(self, folders):
        super().__init__(folders)
        self.vision_folder = folders.model / "vision"

    def prompts(self, request):
        image = Control("<|vision_start|>"), ImageSlot("<|image_pad|>"), Control("<|vision_end|>")
        state = (*image, request.text or " ", *image) if request.images else (request.text,)
        return [Prompt(state, ((q.goal,),)) for q in request.questions]


@pytest.mark.parametrize("text", [TREE, tree(3960)], ids=["one step", "an image spans steps"])
@torch.no_grad()
def test_a_state_may_hold_images_amid_text(tiny, copied, monkeypatch, text):
    base, vision = copied.model, copied.model / "vision"
    flat, tensors = Qwen3_5ForCausalLM.from_pretrained(base).config, take_weights(base)
    vision.mkdir()
    for name in ("config.json", "preprocessor_config.json"):
        (base / name).rename(vision / name)
    flat.save_pretrained(base)
    save_decoder(tensors, base, "model.")
    save_file({n: t for n, t in tensors.items() if "visual" in n}, vision / "visual.safetensors")
    monkeypatch.setitem(registry.FORMATS, "amid", ImagesAmidText)
    with serve(copied, format="amid", adapter=None) as client:
        response = client.predict(ASKED[:1], images=[png(500, 300)] * 2, text=text)

    size = {"shortest_edge": 65_536, "longest_edge": 90_000}
    processor = AutoImageProcessor.from_pretrained(tiny.model, size=size)
    inputs = processor([Image.open(io.BytesIO(png(500, 300)))] * 2, return_tensors="pt")
    tokenizer = AutoTokenizer.from_pretrained(tiny.model)
    image = f"<|vision_start|>{'<|image_pad|>' * (len(inputs.pixel_values) // 8)}<|vision_end|>"
    ids = torch.tensor([tokenizer.encode(image + text + image + ASKED[0].goal)])
    model = Qwen3_5ForConditionalGeneration.from_pretrained(tiny.model)
    is_image = (ids == model.config.image_token_id).int()
    last = model(input_ids=ids, mm_token_type_ids=is_image, **inputs).logits[0, -1]
    expected = last[tokenizer.convert_tokens_to_ids(list("ABC"))].tolist()
    assert [logits(response)[0][f"o{n}"] for n in range(3)] == pytest.approx(expected, abs=1e-4)
    assert [run.layout.startswith("vision") for run in response.executions].count(True) == 2
    assert len(response.executions) == (3 if text == TREE else 4)
