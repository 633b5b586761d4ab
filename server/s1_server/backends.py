"""A backend computes the answers: it is an engine in this process, or a pool of replicas."""

import contextlib
from collections.abc import AsyncIterator
from typing import Protocol

from s1.v1 import decision_pb2 as pb
from s1_engine.core.messages import Request
from s1_engine.core.settings import Settings
from s1_engine.engine import Engine
from s1_engine.observing.selections import Selection
from s1_server.availability import Availability

RecordMessages = AsyncIterator[pb.StreamRecordsResponse]


class Backend(Protocol):
    """Every method is called on the event loop."""

    settings: Settings
    availability: Availability  # The backend reports its failures and outages here.
    num_lost_replicas: int

    async def start(self) -> None: ...

    async def predict(self, request: Request) -> pb.PredictResponse: ...

    def subscription(self, wanted: Selection) -> contextlib.AbstractContextManager[RecordMessages]:
        """Covers every `predict` that begins while it is entered."""

    async def info(self) -> pb.GetServerInfoResponse: ...

    def end_subscriptions(self) -> None:
        """Makes each stream end once its last record has been read."""

    async def close(self) -> None: ...


class LocalEngine(Engine):
    num_lost_replicas = 0

    def __init__(self, settings: Settings) -> None:
        self.availability = Availability()
        super().__init__(settings, self.availability.fail)
