"""What passes between the front and a replica."""

from typing import NamedTuple

from s1_engine.core.errors import CallError
from s1_engine.core.messages import Subscription

# Serialized messages of a stream that end with a whole tensor, why the stream failed, or its end.
Piece = list[bytes] | CallError | None


class Roster(NamedTuple):
    """Who subscribes. Every call carries it, so not even a new replica serves a request unseen."""

    version: int  # Calls can overtake each other.
    wanted: dict[int, Subscription]
    has_ended: bool


class ReplicaLost(CallError):
    """The replica has died, or cannot be reached."""
