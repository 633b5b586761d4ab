"""Reads decider_config.json. Each setting that decides an answer is honoured or refused."""

import math
from pathlib import Path
from typing import Any

from s1_engine.core.errors import LoadError
from s1_engine.core.files import read_json
from s1_engine.core.messages import QUESTION_TYPES

CONFIG_FILE = "decider_config.json"
_UNIMPLEMENTED = ("chat_template", "schema_first", "second_reading")  # Each must be off.


class DeciderConfig:
    """Keys that its maker's code does not read either, such as notes on training, are ignored."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / CONFIG_FILE
        config = read_json(self._path)
        for name in (name for name in _UNIMPLEMENTED if config.get(name)):
            raise self._refusal(name, config[name], "is not supported")
        if config.get("layout") not in (None, "plain"):
            raise self._refusal("layout", config["layout"], 'is not supported; only "plain" is')
        self.version = str(config.get("version", "dev"))
        self.has_isolated_levels = bool(config.get("isolated_levels"))
        self.neutralizes_none = bool(config.get("neutralize_none", True))
        self.takes_images = bool(config.get("images", (folder / "vision").is_dir()))

        default = self._number("temperature", config.get("temperature", 1))
        by_type = self._numbers(config, "temperature_by_type", QUESTION_TYPES)
        self._by_type = dict.fromkeys(QUESTION_TYPES, default) | by_type
        self._by_options = self._numbers(config, "temperature_by_options", ("a", "b", "min"))
        if (line := config.get("temperature_by_options")) is not None:
            if by_type or not line.keys() >= {"a", "b"}:
                cause = "needs both a and b, and does not go with temperature_by_type"
                raise self._refusal("temperature_by_options", line, cause)
            self._by_options.setdefault("min", 0.05)

    def temperature(self, type: str, num_options: int) -> float:
        if line := self._by_options:
            return max(line["min"], line["a"] + line["b"] * math.log(max(num_options, 2)))
        return self._by_type[type]

    def _numbers(self, config: Any, name: str, keys: tuple[str, ...]) -> dict[str, float]:
        found = {} if config.get(name) is None else config[name]
        if not isinstance(found, dict) or found.keys() - keys:
            raise self._refusal(name, found, f"may have only the keys {', '.join(keys)}")
        return {
            key: self._number(f"{name}.{key}", value, -math.inf if key in ("a", "b") else 0)
            for key, value in found.items()
        }

    def _number(self, name: str, value: Any, above: float = 0) -> float:
        if type(value) not in (int, float) or not above < value < math.inf:
            raise self._refusal(name, value, f"is not a {'finite' if above else 'positive'} number")
        return value

    def _refusal(self, name: str, value: object, cause: str) -> LoadError:
        return LoadError(f"{self._path}: {name} = {value!r} {cause}")
