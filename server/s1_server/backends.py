"""A backend computes the answers: it is an engine in this process, or a pool of replicas."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Protocol

from s1.v1 import decision_pb2 as pb
from s1_engine.core.messages import EngineInfo, Request, Subscription
from s1_engine.core.settings import Settings
from s1_engine.engine import Engine
from s1_engine.observing.subscribers import Subscriber
from s1_server import record_messages, translation
from s1_server.availability import Availability

RecordMessages = AsyncIterator[pb.StreamRecordsResponse]


class Backend(Protocol):
    """Every method is called on the event loop."""

    settings: Settings
    availability: Availability  # The backend reports its failures and outages here.
    num_lost_replicas: int

    async def start(self) -> EngineInfo: ...

    async def predict(self, request: Request) -> pb.PredictResponse: ...

    def subscription(
        self, wanted: Subscription
    ) -> contextlib.AbstractContextManager[RecordMessages]:
        """Covers every `predict` that begins while it is entered. `wanted` must be resolved."""

    async def infos(self) -> dict[str, EngineInfo]:
        """Maps replica names to their info, and is never empty. A local engine is named ""."""

    def end_subscriptions(self) -> None:
        """Makes each stream end once its last record has been read."""

    async def close(self) -> None: ...


class LocalEngine:
    num_lost_replicas = 0

    def __init__(self, settings: Settings) -> None:
        self.settings, self.availability = settings, Availability()
        self._engine = Engine(settings, self.availability.fail)

    async def start(self) -> EngineInfo:
        await self._engine.start()
        return self._engine.info()

    async def predict(self, request: Request) -> pb.PredictResponse:
        prediction, records = await self._engine.predict(request)
        response = translation.to_response(prediction)
        record_messages.add_to_response(response, records)
        return response

    @contextlib.contextmanager
    def subscription(self, wanted: Subscription) -> Iterator[RecordMessages]:
        with self._engine.subscription(wanted) as subscriber:
            yield self._messages(subscriber)

    async def infos(self) -> dict[str, EngineInfo]:
        return {"": self._engine.info()}

    def end_subscriptions(self) -> None:
        self._engine.end_subscriptions()

    async def close(self) -> None:
        await self._engine.close()

    async def _messages(self, subscriber: Subscriber) -> RecordMessages:
        while await subscriber.wait():
            await self._engine.idle_gate.wait()
            for message in record_messages.to_stream(subscriber.take()):
                yield message
                await self._engine.idle_gate.wait()
