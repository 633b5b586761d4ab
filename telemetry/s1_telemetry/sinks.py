"""This sink writes records to files. Any other callable that takes a record is a sink too."""

import json
import os
from pathlib import Path

from safetensors.torch import save

from s1_telemetry.records import Record

_FORMAT_VERSION = 1


class SafetensorsSink:
    """Writes each record to `folder` as SEQUENCE.safetensors. Metadata must be JSON-encodable."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        if any(self._folder.glob("*.safetensors")):
            raise FileExistsError(f"{folder} holds records already, which would be overwritten")

    def __call__(self, record: Record) -> None:
        header = {
            "format_version": _FORMAT_VERSION,
            "sequence": record.sequence,
            "step": record.step,
            "metadata": record.metadata,
        }
        partial = self._folder / f"{record.sequence:012}.partial"
        content = save({"tensor": record.tensor}, {k: json.dumps(v) for k, v in header.items()})
        partial.touch(0o600)  # With `save_file`, the mode would be the library's choice.
        partial.write_bytes(content)
        partial.rename(partial.with_suffix(".safetensors"))
