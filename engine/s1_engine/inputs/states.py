"""States as they have been read, so that a screen is decoded or tokenized once. Any thread.

One can be found for as long as anything refers to it: a request in hand, or the key of a carry in
the cache. So a request that finds one pins nothing: if the carry goes, it is computed anew.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from blake3 import blake3

from s1_engine.core.messages import Size
from s1_engine.inputs.pictures import Picture


@dataclass(frozen=True, eq=False)
class State:
    tokens: Sequence[int]
    image: Picture | None = None
    size_sent: Size | None = None


def digest(tenant: str, kind: str, data: bytes) -> bytes:
    """`kind` says how the bytes are read, which also settles the adapter."""
    return blake3(f"{tenant}\0{kind}\0".encode()).update(data).digest()


class States:
    def __init__(self) -> None:
        self._known: WeakValueDictionary[bytes, State] = WeakValueDictionary()
        self._readings: WeakValueDictionary[bytes, threading.Lock] = WeakValueDictionary()
        self._lock = threading.Lock()

    def find(self, key: bytes | None) -> State | None:
        return self._known.get(key) if key else None

    def add(self, key: bytes | None, state: State) -> State:
        """Gives the first that was added under this key."""
        with self._lock:
            return self._known.setdefault(key, state) if key else state

    def reading(self, key: bytes | None) -> threading.Lock:
        """To hold while reading, so that others with the same key wait and then find it."""
        with self._lock:
            return self._readings.setdefault(key, threading.Lock()) if key else threading.Lock()
