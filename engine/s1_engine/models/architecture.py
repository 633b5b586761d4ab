"""What the engine needs to know of a family of checkpoints, and the part that families share."""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoImageProcessor

from s1_engine.core.errors import LoadError
from s1_engine.core.files import blaming
from s1_engine.inputs.prompts import PromptFormat
from s1_engine.loading.libraries import from_folder
from s1_engine.loading.weights import Weights
from s1_engine.models.decoder import Decoder, Layer
from s1_engine.models.layers import Linear, Norm, Rotary
from s1_engine.models.mixers import Attention, DeltaNet
from s1_engine.models.vision import VisionTower

# As in Transformers, a stored output head counts even where the configuration ties it.
HEAD = "lm_head.weight"


class Family(ABC):
    prompt: PromptFormat
    language_prefix: str  # Of the decoder's tensors in a checkpoint.
    patch: int  # Pixels along a patch's side.
    merge: int  # Patches along a token's side.
    max_image_tokens: int

    def __init__(self, config: Any, image_processor: Any) -> None:
        self.config = config
        self.image_processor = image_processor  # Transformers' own, as the reference uses it too.
        self.text = config.text_config
        self.vision = config.vision_config
        require("hidden_act", self.text.hidden_act, "silu")
        require("attention_bias", self.text.attention_bias, False)
        require("rope_type", self.text.rope_parameters["rope_type"], "default")
        require("the vision tower's hidden_act", self.vision.hidden_act, "gelu_pytorch_tanh")

    @abstractmethod
    def resize(self, picture: np.ndarray) -> np.ndarray:
        """uint8 [height, width, 3], at the size and with the filter that the model expects."""

    @abstractmethod
    def vision_tower(self, weights: Weights) -> VisionTower: ...

    @abstractmethod
    def _mixer(self, weights: Weights, layer: str, index: int) -> Attention | DeltaNet: ...

    @abstractmethod
    def _norm(self, weights: Weights, module: str) -> Norm: ...

    @abstractmethod
    def _rotary(self, device: torch.device) -> Rotary: ...

    def decoder(self, name: str, weights: Weights, letter_ids: list[int]) -> Decoder:
        root = self.language_prefix
        layers = [f"{root}.layers.{index}" for index in range(self.text.num_hidden_layers)]
        norms = [*(f"{layer}.input_layernorm" for layer in layers), f"{root}.norm"]
        embedding = weights.linear(f"{root}.embed_tokens").weight
        head = weights.exact(HEAD) if HEAD in weights.base.shapes else embedding
        return Decoder(
            name,
            embedding,
            self._rotary(embedding.device),
            self._norm(weights, norms[0]),
            [
                Layer(
                    self._mixer(weights, layer, index),
                    self._norm(weights, f"{layer}.post_attention_layernorm"),
                    replace(
                        weights.linear(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
                        is_gated=True,
                    ),
                    weights.linear(f"{layer}.mlp.down_proj"),
                    self._norm(weights, norms[index + 1]),
                )
                for index, layer in enumerate(layers)
            ],
            letter_head=head[letter_ids].float(),
        )

    def _attention(self, project: Linear, qk_norm: Tensor | None, out: Linear) -> Attention:
        text = self.text
        shape = text.num_attention_heads, text.num_key_value_heads, text.head_dim
        return Attention(project, qk_norm, out, *shape, text.rms_norm_eps)

    def _pixel_statistics(self, device: torch.device) -> tuple[Tensor, Tensor]:
        mean, std = _by_colour(self.image_processor).to(device).repeat(1, self.patch**2)
        return mean, std


def read_image_processor(folder: Path, **options: Any) -> Any:
    path = folder / "preprocessor_config.json"
    with blaming(path, folder / "processor_config.json"):
        processor = from_folder(AutoImageProcessor, folder, **options)
        for step in ("do_resize", "do_rescale", "do_normalize"):
            require(f"the image processor's {step}", getattr(processor, step), True)
        mean, std = _by_colour(processor)
        if not (mean / std).isfinite().all():
            raise ValueError("image_mean and image_std must be finite, and image_std not 0")
    return processor


def _by_colour(processor: Any) -> Tensor:
    """The mean and the deviation [2, colours], on the scale of uint8 pixels."""
    both = [
        np.broadcast_to(each, 3).tolist() for each in (processor.image_mean, processor.image_std)
    ]
    return torch.tensor(both, dtype=torch.float32, device="cpu") * (1 / processor.rescale_factor)


def patch_embedding(weights: Weights, module: str) -> Linear:
    """A convolution over whole patches, as a product over pixels in (row, column, colour) order."""
    kernel = weights.exact(f"{module}.weight")
    if kernel.ndim == 5:  # It expects frames of a video, and a still image is the same in each.
        kernel = kernel.sum(2)
    matrix = kernel.permute(0, 2, 3, 1).flatten(1).contiguous()
    return Linear(matrix.to(weights.dtype), weights.exact(f"{module}.bias").to(weights.dtype))


def layer_norm(weights: Weights, module: str, eps: float) -> Norm:
    return Norm(weights.exact(f"{module}.weight"), weights.exact(f"{module}.bias"), eps)


def require(setting: str, value: object, supported: object) -> None:
    if value != supported:
        raise LoadError(f"{setting} is {value!r}; only {supported!r} is supported")
