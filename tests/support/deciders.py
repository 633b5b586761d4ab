"""Random decider checkpoints, laid out as the published ones are."""

import itertools
import json
import string

import torch
from safetensors.torch import save_file
from transformers import Qwen2VLImageProcessor, Qwen3_5ForConditionalGeneration

from support import checkpoints

# As in Qwen's own vocabulary, some pairs are missing, so the labels skip them.
PAIRS = list(map("".join, itertools.product("ABCDEFGHIJ", string.ascii_uppercase)))
del PAIRS[::17]
PUBLISHED = {
    "version": "test",
    "temperature": 1.3,
    "temperature_by_type": {"choice": 0.8, "score": 1.7},
    "isolated_levels": True,
    "neutralize_none": False,
    "images": True,
}


def write(folder, config=None, device="cpu", dtype=torch.float32):
    """Gives the whole model, of which `folder` then holds the decoder, and `vision/` the tower."""
    config = config or checkpoints.tiny_config(vocab_size=1300)
    torch.manual_seed(1)
    tokenizer = checkpoints.train_tokenizer(PAIRS)
    tokenizer.save_pretrained(folder)
    config.image_token_id = tokenizer.convert_tokens_to_ids("<|image_pad|>")
    config.text_config.save_pretrained(folder)
    config.save_pretrained(folder / "vision")
    size = {"shortest_edge": 65_536, "longest_edge": 16_777_216}
    Qwen2VLImageProcessor(size=size, patch_size=16).save_pretrained(folder / "vision")
    with torch.device(device):
        model = Qwen3_5ForConditionalGeneration._from_config(config, dtype=dtype).eval()
    checkpoints.randomise(model)
    for prefix, path in (("language_model", "model"), ("visual", "vision/visual")):
        tensors = getattr(model.model, prefix).state_dict(prefix=f"model.{prefix}.")
        save_file(tensors, folder / f"{path}.safetensors", {"format": "pt"})
    (folder / "decider_config.json").write_text(json.dumps(PUBLISHED))
    return model


def configured(source, folder, config):
    """Gives a folder with the weights of `source`, and another decider_config.json."""
    folder.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path.name != "decider_config.json":
            (folder / path.name).symlink_to(path)
    (folder / "decider_config.json").write_text(json.dumps(config))
    return folder
