"""Stock Transformers and unmerged PEFT: what the engine is verified and timed against.

It shares the prompt's wording with the engine, and nothing else. Each prompt is tokenized and run
whole, without a cache, and the image goes through Transformers' own processor.
"""

import io
import math
from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from PIL import Image
from torch import Tensor
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForImageTextToText,
    Qwen3_5ForCausalLM,
)

from s1_engine.core.errors import LoadError
from s1_engine.core.messages import Question, Request
from s1_engine.core.settings import Modality
from s1_engine.inputs.tokenizer import Parts, spell
from s1_engine.loading.checkpoint import Checkpoint
from s1_engine.loading.libraries import STOCK_ATTENTION, quietly
from s1_engine.loading.memory import refusing_shortage, require_host_room
from s1_engine.loading.tensors import RandomTensors, StoredTensors


class Reference:
    @refusing_shortage()
    @quietly()
    def __init__(
        self, checkpoint: Checkpoint, modality: Modality, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._family, self._tokenizer = checkpoint.family, checkpoint.tokenizer
        self._device = device
        if device.type == "cpu":
            shapes = checkpoint.tensors.shapes.items()
            prefix = self._family.language_prefix
            num_values = sum(math.prod(shape) for name, shape in shapes if name.startswith(prefix))
            require_host_room(num_values * dtype.itemsize)
        is_random = isinstance(checkpoint.tensors, RandomTensors)
        self._model = (_drawn if is_random else _loaded)(checkpoint, modality, device, dtype).eval()

        # In bf16 the stock head rounds logits to steps of 0.125, which would flatter the engine.
        head = self._model.get_output_embeddings()
        letters = self._tokenizer(self._family.prompt.letters, add_special_tokens=False).input_ids
        self._letter_head = head.weight.detach()[[ids[0] for ids in letters]].float()
        head_inputs: list[Tensor] = []
        head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0]))
        self._head_inputs = head_inputs

    def one_at_a_time(self, request: Request) -> list[list[float]]:
        """Each question's logits, in the order of its options."""
        image = _open(request)
        return [self._logits(request, [question], image)[0] for question in request.questions]

    def batched(self, request: Request) -> list[list[float]]:
        """The same in one forward pass, with the prompts padded on the left."""
        return self._logits(request, request.questions, _open(request))

    def _logits(
        self, request: Request, questions: Sequence[Question], image: Image.Image | None
    ) -> list[list[float]]:
        inputs = self.inputs(request, questions, image)
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            self._model(**inputs, use_cache=False, logits_to_keep=1)
        rows = (self._head_inputs.pop()[:, -1].float() @ self._letter_head.T).tolist()
        return [row[: len(q.options)] for row, q in zip(rows, questions, strict=True)]

    def inputs(
        self, request: Request, questions: Sequence[Question], image: Image.Image | None
    ) -> dict[str, Tensor]:
        family, prompt = self._family, self._family.prompt
        inputs: dict[str, Tensor] = {}
        image_state: Parts = ()
        if image:
            inputs |= family.image_processor([[image]] * len(questions), return_tensors="pt")
            grids = inputs.get("image_grid_thw")
            num_tokens = family.max_image_tokens
            if grids is not None:
                num_tokens = int(grids[0].prod()) // family.merge**2
            image_state = (prompt.image_token,) * num_tokens + (prompt.image_end,)
        texts = [
            spell(
                prompt.preamble(request.modality)
                + (image_state or (prompt.text_state(request, question),))
                + prompt.question(request, question)
            )
            for question in questions
        ]
        tokens = self._tokenizer(
            texts, add_special_tokens=False, padding=True, padding_side="left", return_tensors="pt"
        )
        inputs |= {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask}
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (tokens.input_ids == family.config.image_token_id).int()
        return {name: tensor.to(self._device) for name, tensor in inputs.items()}


def _open(request: Request) -> Image.Image | None:
    return Image.open(io.BytesIO(request.image)).convert("RGB") if request.image else None


def _loaded(
    checkpoint: Checkpoint, modality: Modality, device: torch.device, dtype: torch.dtype
) -> Any:
    """Transformers is handed the tensors: given their folder, it can be led to open a pickle."""
    adapter, config, stored = (
        checkpoint.adapters[modality],
        checkpoint.family.config,
        checkpoint.tensors,
    )
    assert isinstance(stored, StoredTensors)
    kind, key_mapping = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)], None
    if adapter and adapter.is_decoder_only:
        if modality == "text" and config.model_type == "qwen3_5":
            kind, config = Qwen3_5ForCausalLM, config.text_config  # What it was trained on.
        else:
            key_mapping = {r"^model\.layers": f"{checkpoint.family.language_prefix}.layers"}
    model = kind.from_pretrained(
        None,
        config=config,
        state_dict={name: stored.as_stored(name) for name in stored.shapes},
        dtype=dtype,
        device_map=device,
        attn_implementation=STOCK_ATTENTION,
    )
    if not adapter:
        return model
    if not (adapter.folder / "adapter_model.safetensors").exists():  # PEFT would try a pickle next.
        raise LoadError(f"{adapter.folder}: PEFT, the reference, cannot read an adapter in shards")
    return PeftModel.from_pretrained(
        model,
        adapter.folder,
        config=LoraConfig.from_peft_type(**{"peft_type": "LORA"} | adapter.options),
        key_mapping=key_mapping,
        torch_device=str(device),
    )


def _drawn(
    checkpoint: Checkpoint, modality: Modality, device: torch.device, dtype: torch.dtype
) -> Any:
    """The stock model, holding the same random tensors as the engine."""
    with device:
        model = AutoModelForImageTextToText.from_config(
            checkpoint.family.config,
            dtype=dtype,
            attn_implementation=STOCK_ATTENTION,
            trust_remote_code=False,
        )
    for name, parameter in model.named_parameters():
        parameter.data.copy_(checkpoint.tensors.read(name, device))
    if adapter := checkpoint.adapters[modality]:
        model = get_peft_model(model, adapter.config)
        tensors = {name: adapter.tensors.read(name, device) for name in adapter.tensors.shapes}
        set_peft_model_state_dict(model, tensors)
    return model
