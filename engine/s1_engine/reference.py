"""Stock Transformers and unmerged PEFT: what the engine is verified and timed against.

It shares the decision format with the engine, and nothing below that. Each prompt goes through
Transformers' own tokenizer and image processor, and runs whole, without a cache.
"""

import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from PIL import Image
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from s1_engine.core.errors import LoadError
from s1_engine.core.messages import Request
from s1_engine.core.settings import Modality
from s1_engine.inputs.parts import Control, ImageSlot, MarkedText, Parts, spell
from s1_engine.loading.checkpoint import Checkpoint
from s1_engine.loading.memory import refusing_failures, require_host_room
from s1_engine.loading.stock import LM_HEAD, STOCK_ATTENTION, quietly, stock_model
from s1_engine.loading.tensors import StoredTensors

_CAUSAL_LM_PREFIX = "model."


class Reference:
    @refusing_failures()
    @quietly()
    def __init__(
        self, checkpoint: Checkpoint, modality: Modality, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._format, self._vision = checkpoint.format, checkpoint.vision
        self._tokenizer, self._device = checkpoint.tokenizer, device
        if device.type == "cpu":
            shapes, prefix = checkpoint.tensors.shapes.items(), checkpoint.decoder_prefix
            num_values = sum(math.prod(shape) for name, shape in shapes if name.startswith(prefix))
            require_host_room(num_values * dtype.itemsize)
        build = _loaded if isinstance(checkpoint.tensors, StoredTensors) else _drawn
        self._model = build(checkpoint, modality, device, dtype).eval()

        # The head runs in fp32, since bf16's steps of 0.125 in a logit would flatter the engine.
        # On the CPU it uses none of our kernels.
        lm_head = self._model.get_output_embeddings().weight.detach()
        self._head = self._format.head(lambda ids: lm_head[ids].float().cpu(), "cpu")
        [decoder] = (each for each in self._model.modules() if "embed_tokens" in each._modules)
        self._hidden = hidden = list[Tensor]()
        decoder.norm.register_forward_hook(lambda _, __, output: hidden.append(output))

    def one_at_a_time(self, request: Request) -> list[list[float]]:
        """Returns each question's logits, in the order of its options."""
        return self._logits(request, is_batched=False)

    def batched(self, request: Request) -> list[list[float]]:
        """Returns the same from one forward pass, with the prompts padded on the left."""
        return self._logits(request, is_batched=True)

    def _logits(self, request: Request, is_batched: bool) -> list[list[float]]:
        images = [Image.open(io.BytesIO(image.data)).convert("RGB") for image in request.images]
        preamble, prompts = self._format.preamble(request.modality), self._format.prompts(request)
        rows = [preamble + p.state + segment for p in prompts for segment in p.question_segments]
        batches = [rows] if is_batched else [[row] for row in rows]
        outputs = iter([each for batch in batches for each in self._forward(batch, images)])
        return [
            self._format.logits(
                question, [next(outputs) for _ in prompt.question_segments]
            ).tolist()
            for question, prompt in zip(request.questions, prompts, strict=True)
        ]

    @torch.no_grad()
    def _forward(self, rows: Sequence[Parts], images: list[Image.Image]) -> list[np.ndarray]:
        """Returns the head's outputs at the tokens that each row reads."""
        inputs: dict[str, Tensor] = {}
        if images and self._vision:
            inputs |= self._vision.image_processor([images] * len(rows), return_tensors="pt")
            counts: Iterator[int] = itertools.repeat(self._vision.max_image_tokens)
            if "image_grid_thw" in inputs:
                counts = iter((inputs["image_grid_thw"].prod(1) // self._vision.merge**2).tolist())
            rows = [
                tuple(p.text * next(counts) if type(p) is ImageSlot else p for p in row)
                for row in rows
            ]
        ids, reads = zip(*map(self._tokenize, rows), strict=True)
        inputs |= self._tokenizer.pad(
            {"input_ids": list(ids)}, padding_side="left", return_tensors="pt"
        )
        if "image_grid_thw" in inputs:
            is_image = inputs["input_ids"] == self._model.config.image_token_id
            inputs["mm_token_type_ids"] = is_image.int()
        on_device = {name: tensor.to(self._device) for name, tensor in inputs.items()}
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            self._model(**on_device, use_cache=False, logits_to_keep=1)

        outputs = []
        for own, hidden in zip(reads, self._hidden.pop(), strict=True):
            outputs.append(out := torch.empty(len(own), self._head.num_outputs))
            self._head(hidden[own].float().cpu(), out)
        return [out.double().numpy() for out in outputs]

    def _tokenize(self, row: Parts) -> tuple[list[int], list[int]]:
        """Returns a prompt's ids, and the indices from its end of the tokens that are read."""
        texts = [spell(row)] if self._format.is_tokenized_whole else [spell((p,)) for p in row]
        ids, ends, start = [], [], 0
        for text in texts:
            encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            ids += encoded.input_ids
            ends += [start + end for _, end in encoded.offset_mapping]
            start += len(text)
        return ids, (np.searchsorted(ends, _read_characters(row), "right") - 1 - len(ids)).tolist()


def _read_characters(parts: Parts) -> list[int]:
    """Lists the offsets in `spell(parts)` by which the tokens that are read have ended."""
    offsets, start = [], 0
    for part in parts:
        if isinstance(part, MarkedText):
            offsets += [start + mark for mark in part.marks]
        start += len(spell((part,)))
        if isinstance(part, Control) and part.is_read:
            offsets.append(start)
    return sorted({*offsets, start})


def _loaded(
    checkpoint: Checkpoint, modality: Modality, device: torch.device, dtype: torch.dtype
) -> Any:
    """Hands Transformers the tensors, since given their folder it can be led to open a pickle."""
    adapter, stored = checkpoint.adapters[modality], checkpoint.tensors
    config, prefix = checkpoint.config, checkpoint.decoder_prefix
    assert isinstance(stored, StoredTensors)
    tensors = {name: stored.as_stored(name) for name in stored.shapes}
    if adapter and adapter.decoder_prefix == _CAUSAL_LM_PREFIX != prefix and modality == "text":
        # The adapter was trained on the causal LM alone, and its patterns name modules from there.
        own = {n: tensor for n, tensor in tensors.items() if n.startswith((prefix, LM_HEAD))}
        tensors = {name.replace(prefix, _CAUSAL_LM_PREFIX): tensor for name, tensor in own.items()}
        config, prefix = config.get_text_config(), _CAUSAL_LM_PREFIX
    has_tower = hasattr(config, "vision_config")
    kinds = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if has_tower else MODEL_FOR_CAUSAL_LM_MAPPING
    model = kinds[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=dtype,
        device_map=device,
        attn_implementation=STOCK_ATTENTION,
    )
    if not adapter:
        return model
    if not (adapter.folder / "adapter_model.safetensors").exists():  # PEFT would try a pickle next.
        raise LoadError(f"{adapter.folder}: PEFT, the reference, cannot read an adapter in shards")
    renaming = {f"^{re.escape(adapter.decoder_prefix)}layers": f"{prefix}layers"}
    return PeftModel.from_pretrained(
        model,
        adapter.folder,
        config=LoraConfig.from_peft_type(**{"peft_type": "LORA"} | adapter.options),
        key_mapping=None if adapter.decoder_prefix == prefix else renaming,
        torch_device=str(device),
    )


def _drawn(
    checkpoint: Checkpoint, modality: Modality, device: torch.device, dtype: torch.dtype
) -> Any:
    """Builds the stock model with the same random tensors as the engine's."""
    with device:
        model = stock_model(checkpoint.config, dtype=dtype)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(checkpoint.tensors.read(name, device))
    if adapter := checkpoint.adapters[modality]:
        model = get_peft_model(model, adapter.config)
        tensors = {name: adapter.tensors.read(name, device) for name in adapter.tensors.shapes}
        set_peft_model_state_dict(model, tensors)
    return model
