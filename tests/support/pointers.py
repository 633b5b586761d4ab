"""Random Kev and Strands Decider checkpoints, laid out as the published ones are."""

import torch
from safetensors.torch import save_file
from transformers import Qwen3_5ForCausalLM, Qwen3_5ForConditionalGeneration

from support import checkpoints

KEV_CONTROLS = [
    f"<|{name}|>" for name in ("fim_prefix", "fim_middle", "box_start", "box_end", "fim_suffix")
]
DELTANET_TARGETS = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
TARGETS = checkpoints.LANGUAGE_TARGETS + DELTANET_TARGETS


def write_base(folder, config=None, device="cpu", dtype=torch.float32):
    """Like Qwen's own, it has a vision tower that neither family uses."""
    torch.manual_seed(2)
    # With these merges a token can straddle the end of an option's line.
    checkpoints.train_tokenizer([".Ċ", "}Ċ"], KEV_CONTROLS).save_pretrained(folder)
    with torch.device(device):
        config = config or checkpoints.tiny_config()
        model = Qwen3_5ForConditionalGeneration._from_config(config, dtype=dtype)
    checkpoints.randomise(model)
    model.save_pretrained(folder)
    return folder


def write_kev(folder, base, dim=24, device="cpu", is_full=False):
    decoder = Qwen3_5ForCausalLM.from_pretrained(base, device_map=device).model
    if is_full:
        checkpoints.randomise(decoder)
        decoder.config.tie_word_embeddings = False
        decoder.save_pretrained(folder, max_shard_size="1MB")
    else:
        options = {"target_modules": TARGETS, "task_type": "FEATURE_EXTRACTION"}
        checkpoints.write_adapter(folder, decoder, **options)
    (folder / "tokenizer.json").write_bytes((base / "tokenizer.json").read_bytes())
    width = decoder.config.hidden_size
    head = torch.nn.ModuleDict({name: torch.nn.Linear(width, dim) for name in "qk"})
    checkpoints.randomise(head)
    values = {"base": str(base), "head": head.state_dict(), "head_dim": dim, "temperature": 1.4}
    if is_full:
        values |= {"weights": "full", "weights_dtype": "bf16", "base": "never/fetched"}
    torch.save(values | {"args": {"seed": 1}, "holdout": []}, folder / "head.pt")
    return folder


def write_strands(folder, base, dim=24, dtype="float32", **settings):
    """Its maker's code builds and saves it. The head is then exported, as for a release."""
    from strands_decider.modeling import StrandsDeciderConfig, StrandsDeciderModel

    settings = {
        "max_length": 4096,
        "temperature": 1.3,
        "temperature_by_kind": {"noul": 0.7, "score": 1.9},
        "lora_targets": TARGETS,
    } | settings
    config = StrandsDeciderConfig(
        str(base), head_type="pointer", pointer_dim=dim, torch_dtype=dtype, **settings
    )
    model = StrandsDeciderModel.from_pretrained_base(config)
    checkpoints.randomise(model.torso, only="lora_")
    checkpoints.randomise(model.head)
    model.head.norm.weight.data += 1
    model.save_pretrained(folder)
    (folder / "slot_head.pt").unlink()
    save_file(model.head.state_dict(), folder / "head.safetensors")
    return folder
