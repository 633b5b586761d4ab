"""The flags that pick some of a recording's requests."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from s1_server.cli.flags import Fraction
from s1_server.cli.replay.recording import Recorded

REPLAY_TAG = "replay_of"


@Parameter(name="*", group="Selection")
@dataclass(frozen=True, kw_only=True)
class SelectionFlags:
    request_id: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    """Only the requests with this id. It may be repeated, for any of several."""
    tag: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    """Only those with this tag, as NAME=VALUE or NAME. It may be repeated, for all of several."""
    confidence_below: Fraction | None = None
    """Only those with an answer whose recorded confidence is below this."""

    def admits(self, recorded: Recorded) -> bool:
        tags = {*recorded.tags, *map("=".join, recorded.tags.items())}
        if REPLAY_TAG in tags and not any(tag.startswith(REPLAY_TAG) for tag in self.tag):
            return False  # A recorder that was left running has stored earlier replays too.
        bound = self.confidence_below
        return (
            (not self.request_id or recorded.request_id in self.request_id)
            and tags.issuperset(self.tag)
            and (bound is None or any(each.confidence < bound for each in recorded.answers))
        )
