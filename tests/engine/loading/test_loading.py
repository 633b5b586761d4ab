"""Checkpoints and adapters are either served as PEFT would serve them, or refused by name."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer, Qwen3_5ForCausalLM, Qwen3_5ForConditionalGeneration

from s1_engine import LoadError, Settings
from s1_engine.inputs.words import WordTokenizer
from s1_engine.loading.checkpoint import Checkpoint
from s1_engine.loading.model import load_weights, weight_bytes
from support.checkpoints import (
    LANGUAGE_TARGETS,
    VISION_TARGETS,
    edit_json,
    edit_tensors,
    with_own_adapter,
    write_adapter,
)
from support.samples import QUESTIONS, SHARED, TREE, logits, needs_shared, png, question, serve
from support.stock import StockCua, cua_prompt, largest_gap

DELTANET_TARGETS = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]
ASKED = QUESTIONS[2:]
SCREENS = {"decoder": {"text": TREE}, "whole": {"image": png(64, 64)}}


@pytest.fixture(scope="module")
def bases(tiny):
    return {
        "decoder": Qwen3_5ForCausalLM.from_pretrained(tiny.model),
        "whole": Qwen3_5ForConditionalGeneration.from_pretrained(tiny.model),
    }


@pytest.fixture(scope="module")
def unadapted(tiny):
    return StockCua(dataclasses.replace(tiny, adapter=None))


def assert_refused(settings, *words):
    with pytest.raises(LoadError) as refusal, serve(settings):
        pass
    assert all(word in str(refusal.value) for word in words), refusal.value


def assert_served_as_peft_would(tiny, unadapted, adapter, screen):
    settings = dataclasses.replace(tiny, adapter=str(adapter), modality=next(iter(screen)))
    with serve(settings) as client:
        assert largest_gap(client, StockCua(settings), ASKED, **screen) < 1e-5
        assert largest_gap(client, unadapted, ASKED, **screen) > 1e-4  # So the adapter matters.


@pytest.mark.parametrize(
    ("prefix", "target"),
    [(prefix, name) for prefix in SCREENS for name in LANGUAGE_TARGETS + DELTANET_TARGETS]
    + [("whole", name) for name in (*VISION_TARGETS, "attn.qkv", "attn.proj", "merger.linear_fc2")],
)
def test_an_adapter_on_each_module_in_turn(tiny, bases, unadapted, tmp_path, prefix, target):
    torch.manual_seed(0)
    adapter = write_adapter(tmp_path, bases[prefix], target_modules=[target], lora_alpha=128)
    assert_served_as_peft_would(tiny, unadapted, adapter, SCREENS[prefix])


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"rank_pattern": {"up_proj": 3, r"^model\.layers\.2\.self_attn\.q_proj": 5}},
        {"alpha_pattern": {"down_proj": 100}},
        {"layers_to_transform": [1, 2], "exclude_modules": ["gate_proj"]},
        {"target_modules": r"model\.layers\.[02]\.mlp\..*_proj"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_are_honoured(tiny, bases, unadapted, tmp_path, options):
    options = {"target_modules": LANGUAGE_TARGETS} | options
    adapter = write_adapter(tmp_path, bases["decoder"], **options)
    assert_served_as_peft_would(tiny, unadapted, adapter, SCREENS["decoder"])


@pytest.mark.parametrize("prefix", SCREENS)
def test_all_linear(tiny, bases, unadapted, tmp_path, prefix):
    adapter = write_adapter(tmp_path, bases[prefix], target_modules="all-linear")
    edit_json(adapter / "adapter_config.json", target_modules="all-linear")  # PEFT spelled it out.
    assert_served_as_peft_would(tiny, unadapted, adapter, SCREENS[prefix])


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize(
    "options",
    [
        {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True},
        {"init_lora_weights": "nora"},
        {"init_lora_weights": "mica"},
        {"ensure_weight_tying": True},
    ],
    ids=lambda options: "=".join(map(str, next(iter(options.items())))),
)
def test_options_that_leave_it_plain_lora(copied, unadapted, options):
    if options.get("init_lora_weights") == "nora" and not hasattr(LoraLayer, "nora_init"):
        pytest.skip("this PEFT has no NoRA")
    edit_json(copied.adapter / "text/adapter_config.json", **options)
    assert_served_as_peft_would(copied, unadapted, copied.adapter, SCREENS["decoder"])


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize("name", ["embed_tokens.weight", "lm_head.weight"])
@pytest.mark.parametrize(("prefix", "folder"), [("decoder", "text"), ("whole", "multimodal")])
def test_saved_embeddings_must_be_the_bases(tiny, bases, unadapted, tmp_path, prefix, folder, name):
    base = type(bases[prefix]).from_pretrained(tiny.model)
    adapted = PeftModel.from_pretrained(base, Path(tiny.adapter, folder))
    adapted.save_pretrained(tmp_path, save_embedding_layers=True)
    assert_served_as_peft_would(tiny, unadapted, tmp_path, SCREENS[prefix])

    def change(tensors):
        [key] = (key for key in tensors if key.endswith(name))
        tensors[key][-1, -1] += 1e-6

    edit_tensors(tmp_path / "adapter_model.safetensors", change)
    assert_refused(dataclasses.replace(tiny, adapter=tmp_path), f"{name} differs from the base's")


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "all"),
        ("lora_bias", True),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [[0, 2]]),
        ("peft_type", "IA3"),
        ("an_option_of_a_later_peft", 3),
    ],
)
def test_other_options_stop_start_up_by_name(copied, option, value):
    edit_json(Path(copied.adapter, "text/adapter_config.json"), **{option: value})
    assert_refused(copied, option, "not supported")


def test_an_adapter_on_the_output_head_is_refused(copied):
    edit_json(Path(copied.adapter, "text/adapter_config.json"), target_modules=["lm_head"])
    assert_refused(copied, "lm_head", "not supported")


UP = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda t: t.update({UP.replace(".1.", ".9."): t[UP].clone()}), ("not use", "layers.9")),
        (lambda t: t.pop(UP), ("lacks", UP)),
        (lambda t: t.update({UP: t[UP][:7]}), (UP, "(7, 16)")),
        (lambda t: t.update({f"x.{name}": t.pop(name) for name in list(t)}), ("not use", "x.base")),
    ],
    ids=["unused", "missing", "misshapen", "unknown prefix"],
)
def test_an_adapter_tensor_that_does_not_fit_is_named(copied, edit, words):
    edit_tensors(Path(copied.adapter, "text/adapter_model.safetensors"), edit)
    assert_refused(copied, *words)


def shards(settings):
    found = sorted(Path(settings.model).glob("model-*.safetensors"))
    assert len(found) > 1
    return found


def test_draft_tensors_are_ignored_and_other_strays_are_not(copied, client):
    edit_tensors(shards(copied)[0], lambda t: t.update({"mtp.fc.weight": torch.ones(2)}))
    with serve(copied) as other:
        assert logits(other.predict(ASKED, text=TREE)) == logits(client.predict(ASKED, text=TREE))
    edit_tensors(shards(copied)[0], lambda t: t.update({"model.stray": torch.ones(2)}))
    assert_refused(copied, "model.stray")


def test_a_stored_head_is_used_though_the_configuration_ties_it(copied, stock):
    shard, index = shards(copied)[0], Path(copied.model, "model.safetensors.index.json")
    edit_tensors(shard, lambda t: t.update({"lm_head.weight": torch.randn(1100, 88) / 9}))
    weight_map = json.loads(index.read_text())["weight_map"]
    edit_json(index, weight_map=weight_map | {"lm_head.weight": shard.name})
    with serve(copied) as client:
        assert largest_gap(client, StockCua(copied), ASKED, image=png(64, 64)) < 1e-4
        assert largest_gap(client, stock, ASKED, image=png(64, 64)) > 1e-2


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("base/preprocessor_config.json", "do_normalize", False),
        ("base/preprocessor_config.json", "resample", 2),
        ("base/config.json", "image_token_id", "seven"),
        ("adapters/text/adapter_config.json", "r", "16"),
        ("adapters/text/adapter_config.json", "lora_alpha", None),
    ],
)
def test_a_setting_that_cannot_be_served_is_named(copied, tmp_path, file, name, value):
    edit_json(tmp_path / file, **{name: value})
    assert_refused(copied, name, repr(value))


@pytest.mark.parametrize(
    ("processor", "budget"),
    [
        ({"max_pixels": 200_704}, 200_704),
        ({"size": {"shortest_edge": 65_536, "longest_edge": 200_704}}, 200_704),
        ({"max_pixels": 50_176}, 50_176),
        ({"min_pixels": 2_200_000}, 2_200_000),
    ],
    ids=["max_pixels", "longest_edge", "below its own minimum", "a minimum above our budget"],
)
def test_the_default_pixel_budget_keeps_to_the_checkpoints(copied, processor, budget):
    edit_json(copied.model / "preprocessor_config.json", **processor)
    stock = StockCua(copied, own_pixels=True)
    with serve(copied, modality="image") as client:
        assert client.server_info().limits.max_pixels == budget
        assert largest_gap(client, stock, QUESTIONS[:1], image=png(800, 600)) < 1e-4


def test_max_pixels_outranks_the_checkpoints_budget(copied, stock):
    edit_json(copied.model / "preprocessor_config.json", max_pixels=200_704)
    with serve(copied, max_pixels=500_000) as client:
        assert largest_gap(client, stock, ASKED, image=png(800, 600)) < 1e-4


@pytest.mark.parametrize("screen", SCREENS.values(), ids=["text", "image"])
@pytest.mark.parametrize("is_named", [False, True], ids=["alone", "also as --adapter"])
def test_an_adapter_beside_the_weights_is_applied(copied, unadapted, screen, is_named):
    settings = with_own_adapter(copied)
    with serve(settings, adapter=settings.model if is_named else None) as client:
        assert largest_gap(client, StockCua(settings), ASKED, **screen) < 1e-5
        assert largest_gap(client, unadapted, ASKED, **screen) > 1e-3


def test_so_are_text_and_multimodal_beside_the_weights(copied, stock):
    shutil.copytree(copied.adapter, copied.model, dirs_exist_ok=True)
    with serve(copied, adapter=None, format=None) as client:
        for screen in SCREENS.values():
            assert largest_gap(client, stock, ASKED, **screen) < 1e-5


def test_a_second_adapter_is_refused(copied):
    with_own_adapter(copied)
    assert_refused(copied, f"{copied.model} has an adapter of its own, and {copied.adapter}")


@pytest.mark.parametrize("format", [None, "cua"])
@pytest.mark.parametrize("folder", ["adapters", "adapters/text"])
def test_an_adapter_as_the_model_is_refused_with_the_flags_to_use(tiny, folder, format):
    model = Path(tiny.model).parent / folder
    settings = dataclasses.replace(tiny, model=model, adapter=None, format=format)
    assert_refused(settings, f"{model} holds an adapter", "give it as --adapter, with --model ")


def test_so_is_one_that_was_saved_with_its_bases_configuration(copied):
    folder = copied.adapter / "text"
    shutil.copy(copied.model / "config.json", folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path="maker/base")
    assert_refused(dataclasses.replace(copied, model=folder, adapter=None), "--model maker/base")


def as_qwen2(folder):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")


def with_qwen2s_pattern(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.pre_tokenizer = Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("change", [as_qwen2, with_qwen2s_pattern])
def test_token_ids_are_those_of_tokenizer_json_alone(copied, stock, monkeypatch, change):
    """Qwen2's pattern cuts a word before each vowel sign, and Qwen3.5's does not."""
    labels = "किताब", "ที่นี่", "தமிழ்"
    path = copied.model / "tokenizer.json"
    model = json.loads(path.read_text())["model"]
    [(word, _)] = ByteLevel(False, use_regex=False).pre_tokenize_str(labels[0])
    # This merge joins a consonant's last byte to its vowel sign's first.
    last = model["merges"].pop()
    model["vocab"][word[2:4]] = model["vocab"].pop("".join(last))
    model["merges"].append(list(word[2:4]))
    edit_json(path, model=model)
    before = Tokenizer.from_file(str(path)).encode(labels[0]).ids
    change(copied.model)
    tokenizer, asked = Tokenizer.from_file(str(path)), question("Choose", *labels)
    assert (tokenizer.encode(labels[0]).ids == before) == (change is as_qwen2)

    cut, encode = [], WordTokenizer.encode
    with serve(copied) as client:
        monkeypatch.setattr(WordTokenizer, "encode", lambda *a: cut.append(a[1]) or encode(*a))
        [ours] = logits(client.predict([asked], text=TREE))
    expected = stock.letter_logits(tokenizer.encode(cua_prompt(asked, text=TREE)).ids)[:3]
    assert [ours[o.id] for o in asked.options] == pytest.approx(expected.tolist(), abs=1e-4)
    assert any(TREE in text for text in cut)


def test_settings_that_cannot_work(copied):
    assert_refused(dataclasses.replace(copied, model="./nowhere"), "./nowhere is not a folder")
    assert_refused(dataclasses.replace(copied, model=Path("/nowhere")), "/nowhere is not a folder")
    assert_refused(dataclasses.replace(copied, adapter=copied.model), "adapter_config.json")
    assert_refused(dataclasses.replace(copied, device="cuda:99"), "cuda:99")
    assert_refused(dataclasses.replace(copied, device="tpu"), "tpu")
    assert_refused(dataclasses.replace(copied, max_pixels=1000), "at least 65536")
    edit_json(Path(copied.model, "config.json"), model_type="gpt2")
    assert_refused(copied, "gpt2")
    with pytest.raises(LoadError, match="graph_mode must be whole or segmented"):
        Settings(graph_mode="half")
    with pytest.raises(LoadError, match="adapter is empty"):
        Settings(adapter="")


def decoders_of(checkpoint, dtype=torch.float32):
    return load_weights(checkpoint, torch.device("cpu"), dtype)[0]


def test_adapters_share_what_neither_adapts(tiny):
    decoders = decoders_of(Checkpoint(tiny))
    image, text = decoders["image"], decoders["text"]
    assert image.embedding is text.embedding
    assert image.layers[0].mixer.project is text.layers[0].mixer.project
    assert not torch.equal(image.layers[0].down.weight, text.layers[0].down.weight)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(tiny, capsys, monkeypatch, is_terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    decoders_of(Checkpoint(tiny))
    shown = capsys.readouterr().err
    assert "Loading weights: 100%" in shown if is_terminal else shown == ""


@pytest.mark.parametrize("change", [{}, {"modality": "text"}, {"adapter": None}], ids=str)
def test_the_estimate_of_the_weights_counts_what_adapters_share_once(tiny, change):
    checkpoint = Checkpoint(dataclasses.replace(tiny, **change))
    decoders = decoders_of(checkpoint, torch.bfloat16).values()
    held = {d.embedding for d in decoders} | {x.weight for d in decoders for x in d.linears()}
    estimate = weight_bytes(checkpoint, torch.bfloat16)
    assert estimate == pytest.approx(sum(tensor.nbytes for tensor in held), rel=0.02)


def test_random_weights_need_only_configuration_and_say_so(copied):
    for path in Path(copied.model).parent.rglob("*.safetensors*"):
        path.unlink()
    responses = []
    for _ in range(2):
        with serve(copied, random_weights=True) as client:
            responses.append(client.predict(ASKED, text=TREE))
            assert client.server_info().random_weights
    assert responses[0].model == "adapters:text (random weights)"
    assert logits(responses[0]) == logits(responses[1])


@needs_shared
def test_the_published_configurations_open():
    models = SHARED / "models"
    checkpoint = Checkpoint(
        Settings(
            model=str(models / "qwen3.5-4b"),
            adapter=str(models / "cua-s1-4b-0.2"),
            random_weights=True,
        )
    )
    adapted = {
        name: len(adapter.tensors.shapes) // 2 for name, adapter in checkpoint.adapters.items()
    }
    assert adapted == {"text": 8 * 4 + 32 * 3, "image": 8 * 4 + 32 * 3 + 25 * 2}
