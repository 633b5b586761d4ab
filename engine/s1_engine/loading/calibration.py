"""The calibration file, which `s1 eval` writes and `s1 serve --calibration` applies.

Users keep these files, so a key never changes its name or meaning within a version.
"""

import json
from pathlib import Path

from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import LoadError
from s1_engine.core.files import read_json
from s1_engine.core.messages import QUESTION_TYPES
from s1_engine.formats.config import Config

_FORMAT_VERSION = 1


def write_calibration(path: Path, calibration: pb.Calibration) -> None:
    content = {
        "format_version": _FORMAT_VERSION,
        "fingerprint": calibration.base_fingerprint,
        "temperatures": dict(sorted(calibration.temperatures.items())),
    }
    path.write_text(json.dumps(content, indent=2) + "\n")


def read_calibration(path: Path) -> pb.Calibration:
    config = Config(path, read_json(path))
    if missing := {"format_version", "fingerprint", "temperatures"} - config.values.keys():
        cause = f"it has no {min(missing)}; `s1 eval --save-calibration` writes one"
        raise LoadError(f"{path} is not a calibration: {cause}")
    if config.values["format_version"] != _FORMAT_VERSION:
        raise config.refusal(
            "format_version", f"is not {_FORMAT_VERSION}, which this release reads"
        )
    by_type = config.nested("temperatures", QUESTION_TYPES)
    temperatures = {type: by_type.number(type, 1) for type in by_type.values}
    return pb.Calibration(base_fingerprint=config.text("fingerprint"), temperatures=temperatures)
