"""Finds the folders of a model and its adapters, and downloads them from the hub if need be."""

import functools
import logging
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import HfApi, is_offline_mode, snapshot_download
from huggingface_hub.utils import tqdm

from s1_engine.core.errors import LoadError
from s1_engine.core.files import one_line
from s1_engine.core.settings import Settings
from s1_engine.loading.registry import markers, subfolders

logger = logging.getLogger(__name__)

_HUB_TIMEOUT_SECONDS = 10.0
_PATH_STARTS = ("/", ".", "~")


class _TerminalProgress(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": options.get("disable") or None})


class Source:
    """A folder or a hub id."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        self._commit: str | None = None  # Once this is known, a branch that moves changes nothing.

    @classmethod
    def parse(cls, text: str) -> "Source":
        """Takes a folder, whose name may hold an @, or a hub id with any `@revision`."""
        name, at, revision = text.partition("@")
        if not at or Path(text).exists() or text.startswith(_PATH_STARTS):
            return cls(text)
        if not (name and revision) or Path(name).is_dir():
            raise LoadError(f"{text} is not a folder, and not a hub id with a revision after its @")
        return cls(name, revision)

    def label(self) -> str:
        """Returns a name for responses, which gives away no path."""
        if Path(self.name).is_dir():
            # A folder's name can be any bytes, but the protocol's strings are UTF-8.
            return Path(self.name).resolve().name.encode(errors="replace").decode()
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def fetch(self, with_weights: bool) -> Path:
        if Path(self.name).is_dir():
            return Path(self.name)
        if self.name.startswith(_PATH_STARTS) or Path(self.name).exists():
            raise LoadError(f"{self.name} is not a folder")
        try:
            folder = self._download(["*.json", "*.jinja", *["*.safetensors"] * with_weights])
        except Exception as error:  # The hub's client raises its HTTP library's errors too.
            cause = f"the hub did not give it: {self._hub_failure or one_line(error)}"
            raise LoadError(f"{self.label()} is no folder, is not cached, and {cause}") from error
        if with_weights and self._hub_failure and not is_offline_mode():
            logger.warning("using the cached %s; the hub gave %s", self.name, self._hub_failure)
        return folder

    def _download(self, kinds: list[str]) -> Path:
        """Takes the top folder and the formats' own. It takes two calls, as * also matches /."""
        download = functools.partial(
            snapshot_download,
            self.name,
            local_files_only=bool(self._hub_failure),
            tqdm_class=_TerminalProgress,
        )
        revision = self._commit or self.revision
        top = download(revision=revision, allow_patterns=kinds, ignore_patterns="*/*")
        self._commit = Path(top).name  # A snapshot's folder is named for its commit.
        download(
            revision=self._commit,
            allow_patterns=[*markers(), *(f"{d}/{kind}" for d in subfolders() for kind in kinds)],
            ignore_patterns=[f"{name}/*/*" for name in subfolders()],
        )
        return Path(top)

    @functools.cached_property
    def _hub_failure(self) -> str:
        """Asks the hub once, since `snapshot_download` would wait for its answer for ever."""
        try:
            HfApi().model_info(self.name, revision=self.revision, timeout=_HUB_TIMEOUT_SECONDS)
        except Exception as error:
            return f"{type(error).__name__}: {one_line(error)}"
        return ""


class Sources(NamedTuple):
    model: Source
    adapter: Source | None = None
    format: str | None = None  # Only a preset has one.


def sources(settings: Settings) -> Sources:
    presets: dict[str | Path, Sources] = {
        "cua-s1": Sources(
            Source("Qwen/Qwen3.5-4B", "851bf6e806efd8d0a36b00ddf55e13ccb7b8cd0a"),
            Source("cua-ai/cua-s1-4b-0.2", "16818868b0cc7813808aae4e87b417657046ab79"),
            "cua",
        ),
        "smolvlm": Sources(Source("HuggingFaceTB/SmolVLM-256M-Instruct"), format="smolvlm"),
    }
    found = presets.get(settings.model, Sources(Source.parse(str(settings.model))))
    if settings.adapter:
        return found._replace(adapter=Source.parse(str(settings.adapter)))
    return found
