"""Opens and checks all the files that the settings name, without loading a weight."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from s1_engine.core.errors import LoadError
from s1_engine.core.files import blaming, check_file
from s1_engine.core.messages import Image, Option, Question, Request
from s1_engine.core.settings import Modality, Settings
from s1_engine.formats.base import DecisionFormat, Folders
from s1_engine.inputs.tokenizer import PlainTokenizer
from s1_engine.loading import registry
from s1_engine.loading.lora import CONFIG_FILE, Adapter
from s1_engine.loading.sources import Source, sources
from s1_engine.loading.stock import LM_HEAD, quietly, stock_model
from s1_engine.loading.tensors import (
    RandomTensors,
    StoredTensors,
    Tensors,
    check_shapes,
    decoder_prefix,
    weight_files,
)
from s1_engine.models.architecture import Architecture

_MTP_PREFIX = "mtp."  # Only generation uses Qwen's multi-token prediction.
_TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


class Checkpoint:
    @quietly()
    def __init__(self, settings: Settings) -> None:
        self.format_name, self.format, label = _open_format(settings)
        format, is_random = self.format, settings.random_weights
        self.folder, vision_folder = format.folders.model, format.vision_folder
        if format.base_model and not (self.folder / "config.json").exists():
            self.folder = Source(*format.base_model).fetch(with_weights=not is_random)
        kind = registry.architecture_of(self.folder)
        stored = None if is_random else _open_weights(self.folder, vision_folder)
        with blaming(self.folder / "config.json"):
            config = _read_config(self.folder, vision_folder)
            self.config = config = _without_absent_tower(config, kind, stored)
            self.architecture = kind(config.get_text_config())
            modalities = _modalities(settings, format, has_tower=hasattr(config, "vision_config"))
            self.max_pixels, self.vision = min(settings.max_pixels, format.max_pixels), None
            if "image" in modalities and kind.vision:
                self.vision = kind.vision(config, vision_folder or self.folder, self.max_pixels)
            with torch.device("meta"):
                skeleton = stock_model(config)
        # The tensors are named as in Transformers' model for `config`.
        self.tensors = _checked_tensors(self.folder, skeleton, stored)
        self.decoder_prefix = decoder_prefix(self.tensors.shapes)
        self.tokenizer = _read_tokenizer(self.folder)  # This is Transformers' own.
        format.tokenizer = PlainTokenizer(self.tokenizer.backend_tokenizer)
        self._check_token_ids(modalities)

        paths, opened = {modality: format.adapter(modality) for modality in modalities}, {}
        for path in filter(None, dict.fromkeys(paths.values())):
            with blaming(path / CONFIG_FILE):
                opened[path] = Adapter(path, skeleton, self.decoder_prefix, is_random)
        # Each modality that is served has an entry in both of these.
        self.adapters = {m: opened[path] if path else None for m, path in paths.items()}
        note = " (random weights)" if is_random else ""
        self.names = {m: format.model_name(label, m) + note for m in modalities}
        # A request may call the model by any of these.
        self.aliases = list(
            filter(None, dict.fromkeys([format.alias, label, *self.names.values()]))
        )

    def _check_token_ids(self, modalities: list[Modality]) -> None:
        """Added tokens that no prompt holds are never looked up, so they need no embedding."""
        questions = (Question("q", "?", (Option("a", "a"), Option("b", "b"))),)
        ids = list(self.tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False).values())
        for modality in modalities:
            state = ((Image(b"?"),), "") if modality == "image" else ((), "?")
            [prompt] = self.format.prompts(Request(questions, *state))
            segments = self.format.preamble(modality), prompt.state, *prompt.question_segments
            ids += (id for encoded in self.format.tokenizer.encode(segments) for id in encoded.ids)
        if max(ids) >= (rows := self.architecture.config.vocab_size):
            cause = f"the tokenizer has ids up to {max(ids)}, but the embedding has {rows} rows"
            raise LoadError(f"{self.folder}: {cause}; it is another model's")


def _open_format(settings: Settings) -> tuple[str, DecisionFormat, str]:
    """Settles the format before any weight is downloaded. Also returns the checkpoint's label."""
    model, adapter, preset_format = sources(settings)

    def fetch(with_weights: bool) -> Folders:
        return Folders(model.fetch(with_weights), adapter and adapter.fetch(with_weights))

    label = (adapter or model).label()
    name = settings.format or registry.recognise_format(fetch(False), preset_format)
    return name, registry.format_named(name)(fetch(not settings.random_weights)), label


def _read_config(folder: Path, vision_folder: Path | None) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if vision_folder:
        whole = {"text_config": config, "tie_word_embeddings": config.tie_word_embeddings}
        check_file(vision_folder / "config.json")
        config = AutoConfig.from_pretrained(vision_folder, trust_remote_code=False)
        config.update(whole)
    return config


def _open_weights(folder: Path, vision_folder: Path | None) -> StoredTensors:
    tower = sorted(vision_folder.glob("*.safetensors")) if vision_folder else []
    if vision_folder and not tower:
        raise LoadError(f"{vision_folder} lacks the vision tower's .safetensors file")
    return StoredTensors([*weight_files(folder, "model"), *tower])


def _without_absent_tower(
    config: Any, kind: type[Architecture], stored: StoredTensors | None
) -> Any:
    """Returns the text config alone if the weights hold no tensor of the tower."""
    if not stored or (kind.vision and any(n.startswith(kind.vision.prefix) for n in stored.shapes)):
        return config
    text = config.get_text_config()
    text.tie_word_embeddings = config.tie_word_embeddings
    return text


def _modalities(settings: Settings, format: DecisionFormat, has_tower: bool) -> list[Modality]:
    possible = [modality for modality in format.modalities if has_tower or modality != "image"]
    if settings.modality and settings.modality not in possible:
        is_taken = settings.modality in format.modalities
        cause = "the checkpoint has no vision tower" if is_taken else "the format does not take it"
        raise LoadError(f"modality is {settings.modality}, but {cause}")
    return [settings.modality] if settings.modality else possible


def _checked_tensors(folder: Path, skeleton: Any, stored: StoredTensors | None) -> Tensors:
    shapes = {name: tuple(tensor.shape) for name, tensor in skeleton.named_parameters()}
    if not stored:
        return RandomTensors(shapes, seed="")
    stored.move_decoder(decoder_prefix(shapes))
    found = {
        name: shape for name, shape in stored.shapes.items() if not name.startswith(_MTP_PREFIX)
    }
    # A tied LM head may be stored, and an untied one is missed only by a format that reads it.
    shapes.pop(LM_HEAD, None)
    if LM_HEAD in found:
        shapes[LM_HEAD] = tuple(skeleton.get_parameter(LM_HEAD).shape)
    check_shapes(folder, found, shapes)
    return stored


def _read_tokenizer(folder: Path) -> Any:
    with blaming(folder / "tokenizer.json", *(folder / name for name in _TOKENIZER_EXTRAS)):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # Without files, Transformers makes a tokenizer of its special tokens alone.
        if len(tokenizer) == len(tokenizer.get_added_vocab()):
            raise ValueError("it has no vocabulary")
    return tokenizer
