"""Builds the decoders and the vision tower from an opened checkpoint."""

import dataclasses
import math
from dataclasses import dataclass

import torch
from tqdm import tqdm

from s1_engine.core.settings import Modality
from s1_engine.loading.checkpoint import Checkpoint
from s1_engine.loading.lora import Adapter
from s1_engine.loading.sources import ADAPTER_FOLDERS
from s1_engine.loading.weights import Weights
from s1_engine.models.decoder import Decoder
from s1_engine.models.vision import VisionTower


@dataclass(frozen=True)
class Model:
    decoders: dict[Modality, Decoder]  # Modalities with the same adapter, or none, share one.
    vision_tower: VisionTower | None
    max_image_tokens: int


def weight_bytes(checkpoint: Checkpoint, dtype: torch.dtype) -> int:
    """What the decoders will hold, at least."""
    adapters, num_values = set(checkpoint.adapters.values()), 0
    for name, shape in checkpoint.tensors.shapes.items():
        if name.startswith(checkpoint.family.language_prefix):
            module = name.removesuffix(".weight")
            versions = {a if a and a.adapts(module) else None for a in adapters}
            num_values += len(versions) * math.prod(shape)
    return num_values * dtype.itemsize


def load_model(
    checkpoint: Checkpoint, letter_ids: list[int], device: torch.device, dtype: torch.dtype
) -> Model:
    family, adapters = checkpoint.family, checkpoint.adapters
    num_decoders = len(set(adapters.values()))
    names = checkpoint.tensors.shapes
    num_language = sum(name.startswith(family.language_prefix) for name in names)
    most_reads = len(names) + (num_decoders - 1) * num_language

    with tqdm(
        desc="Loading weights", total=most_reads, unit=" tensors", mininterval=1, disable=None
    ) as progress:
        shared = Weights(checkpoint.tensors, device, dtype, progress.update)
        decoders: dict[Adapter | None, Decoder] = {}
        vision_tower = None
        for modality, adapter in adapters.items():
            weights = dataclasses.replace(shared, adapter=adapter)
            if adapter not in decoders:
                name = ADAPTER_FOLDERS[modality] if num_decoders > 1 else "decoder"
                decoders[adapter] = family.decoder(name, weights, letter_ids)
            if modality == "image":
                vision_tower = family.vision_tower(weights)
        progress.total = progress.n  # Shared and unserved tensors were not read.

    by_modality = {modality: decoders[adapter] for modality, adapter in adapters.items()}
    return Model(by_modality, vision_tower, family.max_image_tokens if vision_tower else 1)
