"""What the graph cache works on: a fixed sequence of launches over static buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from s1.v1 import decision_pb2 as pb

Launch = Callable[[], None]


class Layout(NamedTuple):
    model: str  # This is "vision" or a decoder's name.
    rows: int  # This is a bucket. The vision tower counts image tokens.

    def __str__(self) -> str:
        return f"{self.model}/{self.rows}"


class Stage(NamedTuple):
    """Stages hand data on through static buffers only, so any run of them can be a graph."""

    launch: Launch
    is_attention: bool = False


@dataclass(frozen=True)
class Program:
    layout: Layout
    stages: list[Stage]  # The first overwrites all that the second reads.
    # Overwrites the inputs with made-up ones that use the scratch cache. True fills every row.
    load_dummy: Callable[[bool], None]
    outputs: list[Tensor]
    layer_traces: Tensor  # [layers, rows]: a number for each row of each layer's output
    eager_reason: pb.EagerReason | None = None  # It is set if the launches suit one step only.

    def run_eagerly(self) -> None:
        launch_all([stage.launch for stage in self.stages])

    def run_dummy(self, full: bool) -> None:
        self.load_dummy(full)
        self.run_eagerly()


def launch_all(launches: Sequence[Launch]) -> None:
    for launch in launches:
        launch()
