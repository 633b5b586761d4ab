"""The fingerprint: a digest of all that decides an answer, and of no file's name or place."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3

from s1_engine.core.files import read_json
from s1_engine.loading.checkpoint import Checkpoint
from s1_engine.loading.tensors import RandomTensors
from s1_engine.models.architecture import PROCESSOR_FILES

_THREADS = 4
_NUM_BYTES = 16
_PROVENANCE = ("_name_or_path", "transformers_version")  # Transformers notes these as it saves.


@contextlib.contextmanager
def fingerprinting(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
) -> Iterator[Callable[[], str]]:
    """Hashes the tensors in other threads while it is entered. The function waits for them."""
    threads = ThreadPoolExecutor(_THREADS, "s1-fingerprint")
    sets = {"base": checkpoint.tensors}
    sets |= {m: adapter.tensors for m, adapter in checkpoint.adapters.items() if adapter}
    digests = {
        f"{owner} {name}": threads.submit(tensors.digest, name)
        for owner, tensors in sets.items()
        for name in tensors.shapes
    }

    def fingerprint() -> str:
        facts = _settings(checkpoint, device, dtype) | {n: d.result() for n, d in digests.items()}
        if quantization := checkpoint.settings.quantize:
            facts["quantization"] = quantization
        return _digest(facts)

    try:
        yield fingerprint
    finally:
        threads.shutdown(cancel_futures=True)


def calibrated(fingerprint: str, temperatures: Mapping[str, float]) -> str:
    return _digest({"base": fingerprint, "temperatures": dict(temperatures)})


def _digest(facts: dict[str, Any]) -> str:
    return blake3(json.dumps(facts, sort_keys=True).encode()).hexdigest(_NUM_BYTES)


def _settings(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    format, folder, vision = checkpoint.format, checkpoint.folder, checkpoint.vision
    files = [folder / "config.json", checkpoint.tokenizer_file]
    if vision:
        files += ((format.vision_folder or folder) / n for n in ("config.json", *PROCESSOR_FILES))
    own = (*format.markers, *format.own_files)
    files += (each / name for each in filter(None, format.folders) for name in own)
    return {
        "files": sorted({(path.name, _file_digest(path)) for path in files if path.exists()}),
        "format": checkpoint.format_name,
        "prompt": checkpoint.sample_ids,
        "max_pixels": vision and vision.max_pixels,
        "dtype": str(dtype),
        # Each kind of device draws other values from one seed.
        "drawn_on": isinstance(checkpoint.tensors, RandomTensors) and device.type,
        "adapters": {
            modality: adapter and {module: scale for module, (_, scale) in adapter.targets.items()}
            for modality, adapter in checkpoint.adapters.items()
        },
    }


def _file_digest(path: Path) -> str:
    """A configuration counts by its values, and any other file by its bytes."""
    if not path.name.endswith("config.json"):
        return blake3(path.read_bytes()).hexdigest()
    values = _without_provenance(read_json(path))
    return blake3(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _without_provenance(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_provenance(each) for key, each in value.items() if key not in _PROVENANCE}
