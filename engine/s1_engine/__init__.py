"""The inference engine: plain dataclasses in and out. Importing it loads no torch."""

from s1_engine.core.errors import LoadError
from s1_engine.core.settings import Settings

__all__ = ["LoadError", "Settings"]
