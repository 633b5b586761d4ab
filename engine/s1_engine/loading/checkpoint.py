"""Opens and checks all the files that the settings name, without loading a weight."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from s1_engine.core.errors import LoadError
from s1_engine.core.files import blaming
from s1_engine.core.messages import Image, Option, Question, Request
from s1_engine.core.settings import Modality, Settings
from s1_engine.formats.base import DecisionFormat
from s1_engine.inputs.tokenizer import PlainTokenizer
from s1_engine.loading.fetching import fetch
from s1_engine.loading.lora import CONFIG_FILE, Adapter, refuse_as_model
from s1_engine.loading.stock import LM_HEAD, quietly, stock_config, stock_model
from s1_engine.loading.tensors import (
    RandomTensors,
    StoredTensors,
    Tensors,
    as_fp32,
    check_shapes,
    decoder_prefix,
    weight_files,
)
from s1_engine.models.architecture import DEFAULT_MAX_PIXELS, Architecture

_MTP_PREFIX = "mtp."  # Only generation uses Qwen's multi-token prediction.


class Checkpoint:
    @quietly()
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.format_name, self.format, kind, self.folder, label = fetch(settings)
        format, is_random = self.format, settings.random_weights
        vision_folder = format.vision_folder
        stored = None if is_random else _open_weights(self.folder, vision_folder)
        with blaming(self.folder / "config.json"):
            config = stock_config(self.folder, vision_folder)
            self.config = config = _without_absent_tower(config, kind, stored)
            self.architecture = kind(config.get_text_config())
            modalities = _modalities(settings, format, has_tower=hasattr(config, "vision_config"))
            budget, self.vision = format.pixel_budget(settings.max_pixels), None
            if "image" in modalities and kind.vision:
                self.vision = kind.vision(config, vision_folder or self.folder, budget)
                budget = self.vision.max_pixels or budget
            self.max_pixels = budget or DEFAULT_MAX_PIXELS
            with torch.device("meta"):
                skeleton = stock_model(config)
        # The tensors are named as in Transformers' model for `config`.
        self.tensors = _checked_tensors(self.folder, skeleton, stored)
        self.decoder_prefix = decoder_prefix(self.tensors.shapes)
        self.head_tensors = _head_tensors(format, self.architecture.config.hidden_size, is_random)
        self.tokenizer_file = (format.tokenizer_folder or self.folder) / "tokenizer.json"
        format.bind(PlainTokenizer(_read_tokenizer(self.tokenizer_file)))
        # The fingerprint covers these, and so whatever files the format made its prompt from.
        self.sample_ids = [id for modality in modalities for id in _sample_ids(format, modality)]
        self._check_token_ids()

        # Each modality that is served has an entry in both of these.
        self.adapters = _open_adapters(format, modalities, self.folder, skeleton, self.tensors)
        note = " (random weights)" if is_random else ""
        self.names = {m: format.model_name(label, m) + note for m in modalities}
        # A request may call the model by any of these.
        self.aliases = list(
            filter(None, dict.fromkeys([format.alias, label, *self.names.values()]))
        )

    def _check_token_ids(self) -> None:
        """Control tokens that no prompt holds are never looked up, so they need no embedding."""
        tokenizer = self.format.tokenizer
        words = set(tokenizer.whole.get_vocab().values()).difference(tokenizer.control_ids.values())
        ids = [*words, *self.sample_ids]
        if max(ids) >= (rows := self.architecture.config.vocab_size):
            cause = f"the tokenizer has ids up to {max(ids)}, but the embedding has {rows} rows"
            raise LoadError(f"{self.folder}: {cause}; it is another model's")


def _sample_ids(format: DecisionFormat, modality: Modality) -> list[int]:
    questions = (Question("q", "?", (Option("a", "a"), Option("b", "b"))),)
    state = ((Image(b"?"),), "") if modality == "image" else ((), "?")
    [prompt] = format.prompts(Request(questions, *state))
    segments = format.preamble(modality), prompt.state, *prompt.question_segments
    return [id for encoded in format.tokenizer.encode(segments) for id in encoded.ids]


def _open_weights(folder: Path, vision_folder: Path | None) -> StoredTensors:
    if not any(folder.glob("model*.safetensors*")):
        refuse_as_model(folder)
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


def _open_adapters(
    format: DecisionFormat, modalities: list[Modality], model: Path, skeleton: Any, base: Tensors
) -> dict[Modality, Adapter | None]:
    paths, opened = {modality: format.adapter(modality) for modality in modalities}, {}
    for path in filter(None, dict.fromkeys(paths.values())):
        # Whether the other adapter was trained on top of the model's own, or without, is unknown.
        if (model / CONFIG_FILE).exists() and not path.samefile(model):
            advice = f"leave that out, or give a --model without {CONFIG_FILE}"
            raise LoadError(f"{model} has an adapter of its own, and {path} is another; {advice}")
        with blaming(path / CONFIG_FILE):
            seed = "" if path in format.folders else path.name  # A user's folder has any name.
            opened[path] = Adapter(path, skeleton, base, seed)
    return {modality: opened[path] if path else None for modality, path in paths.items()}


def _head_tensors(format: DecisionFormat, width: int, is_random: bool) -> dict[str, torch.Tensor]:
    shapes, host = format.head_shapes(width), torch.device("cpu")
    if is_random or not shapes:
        return {name: RandomTensors(shapes, seed="head ").read(name, host) for name in shapes}
    path, stored = format.stored_head()
    check_shapes(path, {name: tuple(tensor.shape) for name, tensor in stored.items()}, shapes)
    return {name: as_fp32(path, name, tensor, host) for name, tensor in stored.items()}


def _read_tokenizer(path: Path) -> Tokenizer:
    """Transformers' classes put rules of their own, which vary by release, in the file's place."""
    with blaming(path):
        tokenizer = Tokenizer.from_file(str(path))
        if not tokenizer.get_vocab_size(with_added_tokens=False):
            raise ValueError("it has no vocabulary")
    return tokenizer
