"""Adds the stubs package `s1` to a build. Its path varies, so pyproject.toml cannot name it."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class StubsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        is_sdist = (root / "PKG-INFO").exists()
        stubs = root / "s1" if is_sdist else root / "../../protos/s1"
        if not stubs.is_dir():
            raise FileNotFoundError(f"{stubs} is missing; build from a whole checkout or an sdist")
        build_data["force_include"][str(stubs.resolve())] = "s1"
