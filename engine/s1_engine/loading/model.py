"""Puts an opened checkpoint's decoders, head and vision tower on the device."""

import dataclasses
import math

import torch
from torch import Tensor
from tqdm import tqdm

from s1_engine.core.errors import LoadError
from s1_engine.core.settings import Modality
from s1_engine.loading.checkpoint import Checkpoint
from s1_engine.loading.stock import EMBEDDING, LM_HEAD
from s1_engine.loading.weights import MergedWeights
from s1_engine.models.decoder import Decoder
from s1_engine.models.vision import VisionTower


def weights_names(checkpoint: Checkpoint) -> dict[Modality, str]:
    """Names the weights that serve each modality. Equal names mean the very same weights."""
    names = {adapter: modality for modality, adapter in reversed(checkpoint.adapters.items())}
    return {
        m: names[each] if len(names) > 1 else "decoder" for m, each in checkpoint.adapters.items()
    }


def weight_bytes(checkpoint: Checkpoint, dtype: torch.dtype) -> int:
    """Returns a lower bound on what the decoders will hold."""
    adapters, num_values, prefix = set(checkpoint.adapters.values()), 0, checkpoint.decoder_prefix
    for name, shape in checkpoint.tensors.shapes.items():
        if name.startswith(prefix):
            module = name.removesuffix(".weight")
            versions = {a if a and a.adapts(module) else None for a in adapters}
            num_values += len(versions) * math.prod(shape)
    return num_values * dtype.itemsize


def load_weights(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
) -> tuple[dict[str, Decoder], VisionTower | None]:
    """Returns the decoders by name, and the tower if images are served."""
    adapters = {name: checkpoint.adapters[m] for m, name in weights_names(checkpoint).items()}
    names, prefix = checkpoint.tensors.shapes, checkpoint.decoder_prefix
    most_reads = len(names) + (len(adapters) - 1) * sum(name.startswith(prefix) for name in names)

    with tqdm(
        desc="Loading weights", total=most_reads, unit=" tensors", mininterval=1, disable=None
    ) as progress:
        base = MergedWeights(checkpoint.tensors, device, dtype, progress.update)

        def lm_head_rows(ids: list[int]) -> Tensor:
            if LM_HEAD in names:  # As in Transformers, a stored head counts even if it is tied.
                return base.fp32(LM_HEAD)[ids]
            if not checkpoint.config.tie_word_embeddings:
                raise LoadError(
                    f"{checkpoint.folder} lacks tensors that the model needs: {LM_HEAD}"
                )
            return base.linear(prefix + EMBEDDING.removesuffix(".weight")).weight[ids].float()

        head = checkpoint.format.head(lm_head_rows, str(device))
        decoders = {
            name: checkpoint.architecture.decoder(
                name, dataclasses.replace(base, adapter=adapter), prefix, head
            )
            for name, adapter in adapters.items()
        }
        tower = None
        if vision := checkpoint.vision:
            tower = vision.tower(dataclasses.replace(base, adapter=checkpoint.adapters["image"]))
        progress.total = progress.n  # Shared and unserved tensors were not read.
    return decoders, tower
