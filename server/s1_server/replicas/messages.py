"""The types that the frontend and a replica exchange."""

from typing import NamedTuple

from s1_engine.core.errors import CallError
from s1_engine.observing.selections import Selection

# An item is either serialized stream messages that split no tensor between items, the error that
# ended the stream, or None for a normal end.
StreamItem = list[bytes] | CallError | None


class Subscriptions(NamedTuple):
    """Every call carries these, so that even a new replica serves no request unobserved."""

    version: int  # Calls can overtake each other, so a replica ignores older versions.
    by_id: dict[int, Selection]
    have_ended: bool


class ReplicaLost(CallError):
    """The replica has died, or cannot be reached."""
