"""Random Qwen3.5 checkpoints and adapters, written by Transformers and PEFT themselves."""

import dataclasses
import json
import shutil
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, trainers
from transformers import (
    Qwen2VLImageProcessor,
    Qwen3_5Config,
    Qwen3_5ForCausalLM,
    Qwen3_5ForConditionalGeneration,
    Qwen3_5Tokenizer,
)

from s1_server import cases
from support.stock import cua_prompt

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
NOT_SPECIAL = ["<think>", "</think>", "<tool_call>"]
LANGUAGE_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
VISION_TARGETS = ["linear_fc1", "linear_fc2"]
LINEAR, FULL = "linear_attention", "full_attention"


def tiny_config(tie_word_embeddings=True, **text):
    """No extent is a power of two, and both kinds of head come in groups of three."""
    layers = text.pop("layer_types", [LINEAR, LINEAR, FULL, LINEAR, FULL])
    text = {
        "vocab_size": 1100,
        "hidden_size": 88,
        "intermediate_size": 136,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 40,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 24,
        "linear_value_head_dim": 20,
        "rope_parameters": _rope(100.0, 0.5, [4, 3, 3]),
    } | text
    vision = {"depth": 2, "hidden_size": 72, "num_heads": 3, "intermediate_size": 104}
    return _config(layers, text, vision | {"num_position_embeddings": 49}, tie_word_embeddings)


def config_4b(num_layers=32, **changes):
    text = {
        "vocab_size": 248_320,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": _rope(1e7, 0.25, [11, 11, 10]),
    } | changes
    vision = {"depth": 24, "hidden_size": 1024, "num_heads": 16, "intermediate_size": 4096}
    layers = [LINEAR, LINEAR, LINEAR, FULL] * (num_layers // 4)
    return _config(layers, text, vision | {"num_position_embeddings": 2304}, True)


def _rope(theta, fraction, sections):
    return {
        "rope_type": "default",
        "rope_theta": theta,
        "partial_rotary_factor": fraction,
        "mrope_section": sections,
        "mrope_interleaved": True,
    }


def _config(layers, text, vision, tied):
    tie = {"tie_word_embeddings": tied}
    depth = {"layer_types": layers, "num_hidden_layers": len(layers)}
    return Qwen3_5Config(
        text_config=text | tie | depth | {"max_position_embeddings": 262_144},
        vision_config=vision | {"out_hidden_size": text["hidden_size"], "patch_size": 16},
        **tie,
    )


def train_tokenizer(words=(), controls=()):
    """Qwen's splitting rules, with merges learned from the bundled cases, and one for each word."""
    prompts = [
        cua_prompt(question, text=case.text[:2000]).replace("<|", "\n").replace("|>", "\n")
        for case in cases.load().values()
        for question in case.questions
    ]
    blank = Qwen3_5Tokenizer()
    backend = blank.backend_tokenizer
    alphabet = type(backend.pre_tokenizer[1]).alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1000, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(prompts, trainer)
    model = json.loads(backend.to_str())["model"]
    for word in (word for word in words if word not in model["vocab"]):
        model["vocab"][word] = len(model["vocab"])
        model["merges"].append(word)
    tokenizer = Qwen3_5Tokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.add_tokens(
        [AddedToken(token, normalized=False) for token in [*NOT_SPECIAL, *controls]]
    )
    return tokenizer


@torch.no_grad()
def randomise(model, only=""):
    """Default initialisation hides faults: much of it is zero, and DeltaNet forgets at once."""
    for name, parameter in model.named_parameters():
        if only not in name:
            continue
        if name.endswith("A_log"):
            parameter.uniform_(-7, -1)
        elif "lora_B" in name:
            parameter.normal_(0, 0.02)
        elif parameter.ndim > 1:
            parameter.normal_(0, parameter[0].numel() ** -0.5)
        else:
            is_scale = name.endswith("weight") and ("visual" in name or "linear_attn" in name)
            parameter.normal_(float(is_scale), 0.2)


def write_adapter(folder, model, **options):
    """Saves a random LoRA adapter for `model`, which is left as it was."""
    adapted = get_peft_model(model, LoraConfig(**{"r": 16, "lora_alpha": 32} | options))
    randomise(adapted, only="lora_")
    adapted.save_pretrained(folder)
    adapted.unload()
    if hasattr(model, "peft_config"):
        del model.peft_config
    return folder


def write(root, config, device="cpu", dtype=torch.float32, shard_size="1MB"):
    """Gives the folders of a sharded base and of its `text/` and `multimodal/` adapters."""
    base, adapters = root / "base", root / "adapters"
    torch.manual_seed(0)
    tokenizer = train_tokenizer()
    tokenizer.save_pretrained(base)
    config.image_token_id = tokenizer.convert_tokens_to_ids("<|image_pad|>")
    Qwen2VLImageProcessor(
        size={"shortest_edge": 65_536, "longest_edge": 16_777_216},
        patch_size=16,
        image_mean=[0.5, 0.4, 0.6],
        image_std=[0.5, 0.3, 0.4],
    ).save_pretrained(base)

    with torch.device(device):
        model = Qwen3_5ForConditionalGeneration._from_config(config, dtype=dtype)
    randomise(model)
    model.save_pretrained(base, max_shard_size=shard_size)
    write_adapter(adapters / "multimodal", model, target_modules=LANGUAGE_TARGETS + VISION_TARGETS)
    del model
    decoder = Qwen3_5ForCausalLM.from_pretrained(base, dtype=dtype, device_map=device)
    write_adapter(adapters / "text", decoder, target_modules=LANGUAGE_TARGETS)
    return base, adapters


def copy(settings, root):
    """Gives settings for a copy, which a test may change, of the folders that `write` made."""
    shutil.copytree(Path(settings.model).parent, root, dirs_exist_ok=True)
    return dataclasses.replace(settings, model=root / "base", adapter=root / "adapters")


def copy_model(settings, root):
    """The same for a checkpoint that is one folder."""
    return dataclasses.replace(settings, model=shutil.copytree(settings.model, root / "copy"))


def with_own_adapter(settings, name="multimodal"):
    """Puts one of a copy's adapters beside its weights, and gives settings that name none."""
    shutil.copytree(settings.adapter / name, settings.model, dirs_exist_ok=True)
    return dataclasses.replace(settings, adapter=None)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, metadata={"format": "pt"})
