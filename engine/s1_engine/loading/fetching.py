"""Settles a checkpoint's format, base and architecture, and only then downloads its weights."""

from pathlib import Path
from typing import NamedTuple

from s1_engine.core.settings import Settings
from s1_engine.formats.base import DecisionFormat, Folders
from s1_engine.formats.lettered import ADAPTER_FOLDERS
from s1_engine.loading import lora, registry
from s1_engine.loading.sources import Source, sources
from s1_engine.models.architecture import Architecture


class Fetched(NamedTuple):
    format_name: str
    format: DecisionFormat
    architecture: type[Architecture]
    base_folder: Path  # It holds config.json and the decoder's weights.
    label: str


def fetch(settings: Settings) -> Fetched:
    model, adapter, preset_format = sources(settings)
    folder = model.fetch(with_weights=False)
    adapter_folder = adapter.fetch(with_weights=False) if adapter else _own_adapter(folder)
    folders = Folders(folder, adapter_folder)
    name = settings.format or registry.recognise_format(folders, preset_format)
    registry.refuse_two_checkpoints(folders)
    format = registry.format_named(name)(folders)

    base = Source(*format.base_model) if format.base_model and not adapter else model
    base_folder = folder if base is model else base.fetch(with_weights=False)
    architecture = registry.architecture_of(base_folder)
    for each in filter(None, {base_folder, *folders}):
        registry.refuse_non_causal(each)
    if not settings.random_weights:
        for source in filter(None, dict.fromkeys([model, adapter, base])):
            source.fetch(with_weights=True)
    return Fetched(name, format, architecture, base_folder, (adapter or model).label())


def _own_adapter(folder: Path) -> Path | None:
    """Returns a model's folder if adapters lie beside its weights."""
    places = (folder / name / lora.CONFIG_FILE for name in ("", *ADAPTER_FOLDERS.values()))
    return folder if (folder / "config.json").exists() and any(map(Path.exists, places)) else None
