"""Strands Decider: the state and the question in tags, and each option on a numbered line."""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from s1_engine.core.content import content_of
from s1_engine.core.errors import LoadError
from s1_engine.core.files import read_json, reading_tensors
from s1_engine.core.messages import Question, Request
from s1_engine.core.settings import Modality
from s1_engine.formats.base import Folders
from s1_engine.formats.config import Config
from s1_engine.formats.pointer import INDENT, PointerFormat
from s1_engine.inputs.parts import MarkedText, Parts, Prompt
from s1_engine.inputs.tokenizer import PlainTokenizer

_STATE = "<state>\n"
_HEADERS = {
    "noul": "Decide whether the statement is true of the state.",
    "choice": "Select exactly one option.",
    "score": "Rate the state against the ordered levels below (lowest first).",
}
_DEFAULT_SIDES = {
    "false": "the statement does not hold for this state",
    "true": "the statement holds for this state",
}
_HEAD_FILE = "head.safetensors"
_UNIMPLEMENTED = ("force_bos", "full_weight_targets")  # Each must be off.
_KNOWN_KEYS = {
    *_UNIMPLEMENTED,
    *("base_model", "base_revision", "head_type", "pointer_dim", "max_length", "use_lora"),
    *("temperature", "temperature_by_kind"),
    # These are for training, or for its maker's own server.
    *("num_slots", "head_hidden", "head_dropout", "head_init", "kl_frozen_weight", "torch_dtype"),
    *("lora_r", "lora_alpha", "lora_dropout", "lora_targets", "ordinal_smoothing"),
    "host_embeddings",
}


class Strands(PointerFormat):
    markers = ("strands_decider_config.json", "hobson_config.json")
    subfolders = ("lora",)
    own_files = (_HEAD_FILE,)
    alias = "strands-decider-latest"
    has_layer_norm = True

    def __init__(self, folders: Folders) -> None:
        super().__init__(folders)
        path = self.marker()
        self._folder = self.tokenizer_folder = path.parent
        if folders.adapter not in (None, self._folder):
            raise LoadError(f"{self._folder} names its own adapter; leave out --adapter")
        config = Config(path, read_json(path))
        # As in its maker's code, a key from a later release is an error: its prompt may differ.
        for name in sorted(config.values.keys() - _KNOWN_KEYS):
            raise config.refusal(name, "is not a known setting")
        config.require_off(*_UNIMPLEMENTED)
        config.one_of("head_type", "slot", "pointer")
        self.pointer_dim = config.count("pointer_dim", 256)
        self.max_state_tokens = self.max_prompt_tokens = config.count("max_length", 3072)
        self.temperatures = config.temperatures("temperature_by_kind")
        self._has_adapter = bool(config.values.get("use_lora", True))
        self.base_model = _base(config)

    def bind(self, tokenizer: PlainTokenizer) -> None:
        super().bind(tokenizer)
        if added := tokenizer.whole.encode("").tokens:  # Its maker's code would add these.
            raise LoadError(f"{self._folder}: a tokenizer that adds {added[0]} is not supported")

    def adapter(self, modality: Modality) -> Path | None:
        return self._folder / "lora" if self._has_adapter else None

    def stored_head(self) -> tuple[Path, Mapping[str, Tensor]]:
        if (pickled := self._folder / "slot_head.pt").exists():
            raise LoadError(f"{pickled} is a pickle; put its tensors in {_HEAD_FILE} in its place")
        with reading_tensors(path := self._folder / _HEAD_FILE):
            return path, load_file(path)

    def prompts(self, request: Request) -> list[Prompt]:
        state = (f"{_STATE}{_render(request.text)}\n</state>\n",)
        return [Prompt(state, (_segment(q),), len(_STATE)) for q in request.questions]


def _segment(question: Question) -> Parts:
    type = question.type
    pieces = [f'<question type="{type}">\n{_HEADERS[type]}\n{_render(question.goal)}\n<options>']
    for index, option in enumerate(question.options):
        label = _DEFAULT_SIDES[option.id] if option.id in question.absent_sides else option.label
        line = f"\n{index + 1}. {index if type == 'score' else option.id}"
        description = " ".join(_render(label).split())
        pieces.append(f"{line} \N{EM DASH} {description}" if description else line)
    _, *line_ends = itertools.accumulate(map(len, pieces))
    return (MarkedText("".join(pieces) + "\n</options>\n</question>\n<answer>", tuple(line_ends)),)


def _render(text: str) -> str:
    if isinstance(content := content_of(text), str):
        return content.strip()
    return json.dumps(content, ensure_ascii=False, indent=INDENT)


def _base(config: Config) -> tuple[str, str | None]:
    name, revision = config.base("base_model")
    path = config.path.with_name("provenance.json")
    if not revision and path.exists():
        provenance = Config(path, read_json(path))
        if provenance.text("base_model") == name:
            revision = provenance.text("base_model_revision")
    return name, revision
