"""Finds the folders of a model and its adapters, and downloads them from the hub if need be."""

from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm

from s1_engine.core.errors import LoadError
from s1_engine.core.files import one_line
from s1_engine.core.settings import Settings
from s1_engine.loading.registry import markers


class _TerminalProgress(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": options.get("disable") or None})


class Source(NamedTuple):
    """A folder or a hub id."""

    name: str
    revision: str | None = None

    def label(self) -> str:
        """Returns a name for responses, which gives away no path."""
        if Path(self.name).is_dir():
            # A folder's name can be any bytes, but the protocol's strings are UTF-8.
            return Path(self.name).resolve().name.encode(errors="replace").decode()
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def fetch(self, with_weights: bool) -> Path:
        if Path(self.name).is_dir():
            return Path(self.name)
        if self.name.startswith(("/", ".", "~")) or Path(self.name).exists():
            raise LoadError(f"{self.name} is not a folder")
        patterns = ["*.json", "*.txt", *markers(), *(["*.safetensors"] if with_weights else [])]
        try:
            folder = snapshot_download(
                self.name,
                revision=self.revision,
                allow_patterns=patterns,
                tqdm_class=_TerminalProgress,
            )
        except Exception as error:  # The hub's client raises its HTTP library's errors too.
            raise LoadError(
                f"{self.name} is no folder, and the hub did not give it: {one_line(error)}"
            ) from error
        return Path(folder)


class Sources(NamedTuple):
    model: Source
    adapter: Source | None = None
    format: str | None = None  # Only a preset has one.


_PRESETS: dict[str | Path, Sources] = {
    "cua-s1": Sources(
        Source("Qwen/Qwen3.5-4B", "851bf6e806efd8d0a36b00ddf55e13ccb7b8cd0a"),
        Source("cua-ai/cua-s1-4b-0.2", "16818868b0cc7813808aae4e87b417657046ab79"),
        "cua",
    ),
    "smolvlm": Sources(Source("HuggingFaceTB/SmolVLM-256M-Instruct"), format="smolvlm"),
}


def sources(settings: Settings) -> Sources:
    found = _PRESETS.get(settings.model, Sources(Source(str(settings.model))))
    return found._replace(adapter=Source(str(settings.adapter))) if settings.adapter else found
