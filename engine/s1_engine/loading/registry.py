"""The architectures and decision formats that are served, and the rule that picks a format."""

from s1_engine.core.errors import LoadError
from s1_engine.formats.base import DecisionFormat, Folders
from s1_engine.formats.cua import Cua
from s1_engine.formats.smolvlm import SmolVlm
from s1_engine.models.architecture import Architecture
from s1_engine.models.idefics3 import Idefics3
from s1_engine.models.qwen3_5 import Qwen35

# The key is the `model_type` in config.json.
ARCHITECTURES: dict[str, type[Architecture]] = {
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35,
    "idefics3": Idefics3,
}
# The key is the name for `--format`. The first format that recognises a checkpoint takes it.
FORMATS: dict[str, type[DecisionFormat]] = {
    "smolvlm": SmolVlm,
    "cua": Cua,
}
# These files mark other families. A family is refused by name unless a format claims its marker.
_OTHER_MARKERS = {
    "joint_head_config.json": "Clef",
    "model.json": "Open-Jev",
    "package/checkpoint/model.json": "Open-Jev",
    "decision_config.json": "pplx-decider",
    "decider_config.json": "decider",
    "strands_decider_config.json": "Strands Decider",
    "hobson_config.json": "Strands Decider",
    "head.pt": "Kev",
}


def markers() -> list[str]:
    return [*_OTHER_MARKERS, *_claimed_markers()]


def format_named(name: str) -> type[DecisionFormat]:
    if name not in FORMATS:
        raise LoadError(f"format must be {_choices()}, not {name!r}")
    return FORMATS[name]


def recognise_format(folders: Folders, preset_format: str | None, label: str) -> str:
    """Names the format that a checkpoint says it has. It never guesses."""
    for marker, family in _OTHER_MARKERS.items():
        if folders.hold(marker) and marker not in _claimed_markers():
            raise LoadError(f"{label} has {marker}, so it is a {family} model, which is not served")
    if preset_format:
        return preset_format
    marked_first = sorted(FORMATS, key=lambda name: not FORMATS[name].markers)
    if name := next((name for name in marked_first if FORMATS[name].recognises(folders)), None):
        return name
    raise LoadError(
        f"{label} does not say what prompt it was trained on; give --format, as {_choices()}"
    )


def _claimed_markers() -> list[str]:
    return [marker for format in FORMATS.values() for marker in format.markers]


def _choices() -> str:
    return " or ".join(sorted(FORMATS))
