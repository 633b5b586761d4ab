"""The architectures and decision formats that are served, and the rule that picks a format."""

import itertools
from pathlib import Path

import transformers

from s1_engine.core.errors import LoadError
from s1_engine.core.files import read_json
from s1_engine.formats.base import DecisionFormat, Folders
from s1_engine.formats.chat import Chat
from s1_engine.formats.cua import Cua
from s1_engine.formats.decider import Decider
from s1_engine.formats.kev import Kev
from s1_engine.formats.smolvlm import SmolVlm
from s1_engine.formats.strands import Strands
from s1_engine.loading import lora
from s1_engine.models.architecture import Architecture
from s1_engine.models.idefics3 import Idefics3
from s1_engine.models.llama import Llama
from s1_engine.models.qwen3 import Qwen3
from s1_engine.models.qwen3_5 import Qwen35

# The key is the `model_type` in config.json.
ARCHITECTURES: dict[str, type[Architecture]] = {
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3": Qwen3,
    "llama": Llama,
    "idefics3": Idefics3,
}
# The key is the name for `--format`. The first format that recognises a checkpoint takes it, and
# those with markers are asked before the others.
FORMATS: dict[str, type[DecisionFormat]] = {
    "smolvlm": SmolVlm,
    "cua": Cua,
    "decider": Decider,
    "kev": Kev,
    "strands": Strands,
    "chat": Chat,
}
# These files mark other families, which are refused by name.
_OTHER_MARKERS = {
    "joint_head_config.json": "Clef",
    "model.json": "Open-Jev",
    "package/checkpoint/model.json": "Open-Jev",
    "decision_config.json": "pplx-decider",
}
_CAUSAL = {"is_causal": True, "use_bidirectional_attention": False, "attention_mode": "causal"}


def markers() -> list[str]:
    return [*_OTHER_MARKERS, *(marker for format in FORMATS.values() for marker in format.markers)]


def subfolders() -> list[str]:
    return [name for format in FORMATS.values() for name in format.subfolders]


def format_named(name: str) -> type[DecisionFormat]:
    if name not in FORMATS:
        raise LoadError(f"format must be {_choices()}, not {name!r}")
    return FORMATS[name]


def architecture_of(folder: Path) -> type[Architecture]:
    if not (folder / "config.json").exists():
        lora.refuse_as_model(folder)
    config = read_json(folder / "config.json")
    if (model_type := config.get("model_type")) not in list(ARCHITECTURES):
        supported = ", ".join(ARCHITECTURES)
        raise LoadError(f"{folder}: model_type is {model_type!r}; {supported} are supported")
    if config.get("quantization_config"):
        raise LoadError(f"{folder}: quantized checkpoints are not supported")
    if config.get("transformers_weights"):  # Transformers would load that file, even a pickle.
        raise LoadError(f"{folder}: transformers_weights in config.json is not supported")
    # A class of the checkpoint's own may keep Llama's tensors, and change its attention.
    classes = config.get("architectures")
    for name in map(str, classes) if isinstance(classes, list) else ():
        if name.removeprefix("FSDP") not in dir(transformers):  # A trainer may add this prefix.
            raise LoadError(f"{folder}: its architecture {name} is its own code, which is not run")
    return ARCHITECTURES[model_type]


def recognise_format(folders: Folders, preset_format: str | None) -> str:
    """Names the format that a checkpoint says it has. It never guesses."""
    for folder, (marker, family) in itertools.product(folders, _OTHER_MARKERS.items()):
        if folder and (folder / marker).exists():
            raise LoadError(f"{folder} has {marker}, the marker of {family}, which is not served")
    marked_first = sorted(FORMATS, key=lambda name: not FORMATS[name].markers)
    name = next((name for name in marked_first if FORMATS[name].recognises(folders)), None)
    if preset_format and name and FORMATS[name].markers:  # The preset has another base and prompt.
        raise LoadError(f"{folders.adapter} is a {name} checkpoint; give it as --model")
    if name := preset_format or name:
        return name
    architecture_of(folders.model)  # No format would help a model that cannot be loaded.
    advice = f"give --format, as {_choices()}"
    raise LoadError(f"{folders.model} does not say what prompt it was trained on; {advice}")


def refuse_non_causal(folder: Path) -> None:
    """Such weights would load, and answer wrongly. Makers say so in several ways."""
    for path in filter(Path.exists, (folder / "config.json", folder / "decision_config.json")):
        config = read_json(path)
        text = config.get("text_config")
        for part in (config, text) if isinstance(text, dict) else (config,):
            for key, causal in _CAUSAL.items():
                if part.get(key) not in (None, causal):
                    cause = f"{key} = {part[key]!r}; only causal attention is supported"
                    raise LoadError(f"{path}: {cause}")


def refuse_two_checkpoints(folders: Folders) -> None:
    """The head and prompt of one would be put to the other's weights."""
    marked = {each for each in folders if each and Folders(each, None).find(*markers())}
    if len(marked) > 1:
        cause = "are each a decision model; give just one, as --model"
        raise LoadError(f"{folders.model} and {folders.adapter} {cause}")


def _choices() -> str:
    *others, last = sorted(FORMATS)
    return f"{', '.join(others)} or {last}"
