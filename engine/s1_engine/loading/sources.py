"""Finds the folders of a model and its adapters, and downloads them from the hub if need be."""

from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm

from s1_engine.core.errors import LoadError
from s1_engine.core.files import one_line
from s1_engine.core.settings import Modality, Settings
from s1_engine.loading.lora import CONFIG_FILE

ADAPTER_FOLDERS: dict[Modality, str] = {"image": "multimodal", "text": "text"}


class _TerminalProgress(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": options.get("disable") or None})


class Source(NamedTuple):
    """A folder or a hub id."""

    name: str
    revision: str | None = None

    def label(self) -> str:
        """For responses, so it gives away no path."""
        if Path(self.name).is_dir():
            # A folder's name can be any bytes, but the protocol's strings are UTF-8.
            return Path(self.name).resolve().name.encode(errors="replace").decode()
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def fetch(self, with_weights: bool) -> Path:
        if Path(self.name).is_dir():
            return Path(self.name)
        if self.name.startswith(("/", ".", "~")) or Path(self.name).exists():
            raise LoadError(f"{self.name} is not a folder")
        patterns = ["*.json", "*.txt", *(["*.safetensors"] if with_weights else [])]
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


_PRESETS: dict[str | Path, tuple[Source, Source | None]] = {
    "cua-s1": (
        Source("Qwen/Qwen3.5-4B", "851bf6e806efd8d0a36b00ddf55e13ccb7b8cd0a"),
        Source("cua-ai/cua-s1-4b-0.2", "16818868b0cc7813808aae4e87b417657046ab79"),
    ),
    "smolvlm": (Source("HuggingFaceTB/SmolVLM-256M-Instruct"), None),
}


def sources(settings: Settings) -> tuple[Source, Source | None]:
    """The base model, and the adapter if there is one."""
    base, adapter = _PRESETS.get(settings.model, (Source(str(settings.model)), None))
    return base, Source(str(settings.adapter)) if settings.adapter else adapter


def adapter_folder(root: Path, modality: Modality) -> Path:
    for folder in (root / ADAPTER_FOLDERS[modality], root):
        if (folder / CONFIG_FILE).is_file():
            return folder
    raise LoadError(
        f"{root} has no adapter for {modality} requests: "
        f"neither {ADAPTER_FOLDERS[modality]}/{CONFIG_FILE} nor {CONFIG_FILE}"
    )
