"""A family's file of settings. Each refusal names the file and the setting."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from s1_engine.core.errors import LoadError
from s1_engine.core.messages import QUESTION_TYPES


@dataclass(frozen=True)
class Config:
    path: Path
    values: Mapping[str, Any]
    section: str = ""  # If the values are an object within the file, this is its name and a dot.

    def require_off(self, *names: str) -> None:
        for name in filter(self.values.get, names):
            raise self.refusal(name, "is not supported")

    def one_of(self, name: str, default: str, *supported: str) -> str:
        value = default if self.values.get(name) is None else self.values[name]
        if value not in supported:
            cause = f"is not supported; only {' or '.join(map(repr, supported))} is"
            raise replace(self, values={name: value}).refusal(name, cause)
        return value

    def text(self, name: str) -> str | None:
        if not isinstance(value := self.values.get(name), str | None):
            raise self.refusal(name, "is not a string")
        return value or None

    def count(self, name: str, default: int) -> int:
        if type(value := self.values.get(name, default)) is not int or value < 1:
            raise self.refusal(name, "is not a positive integer")
        return value

    def number(self, name: str, default: float, above: float = 0) -> float:
        value = self.values.get(name, default)
        if type(value) not in (int, float) or not above < value < math.inf:
            raise self.refusal(name, f"is not a {'finite' if above else 'positive'} number")
        return value

    def temperatures(self, by_type: str) -> dict[str, float]:
        """A type of question that the object `by_type` leaves out has the plain `temperature`."""
        default, own = self.number("temperature", 1), self.nested(by_type, QUESTION_TYPES)
        return {type: own.number(type, default) for type in QUESTION_TYPES}

    def base(self, name: str) -> tuple[str, str | None]:
        """Returns the model that this setting names, and its `base_revision`."""
        if not (model := self.text(name)):
            raise self.refusal(name, "names no model")
        return model, self.text("base_revision")

    def nested(self, name: str, keys: tuple[str, ...]) -> "Config":
        found = {} if self.values.get(name) is None else self.values[name]
        if not isinstance(found, dict) or found.keys() - keys:
            raise self.refusal(name, f"may have only the keys {', '.join(keys)}")
        return Config(self.path, found, f"{name}.")

    def refusal(self, name: str, cause: str) -> LoadError:
        return LoadError(f"{self.path}: {self.section}{name} = {self.values.get(name)!r} {cause}")
