"""What computes the service's answers: an engine in this process, or replicas of one elsewhere."""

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
    """Used on the event loop. The selections that it is given have been resolved."""

    settings: Settings
    availability: Availability  # It reports its own failures and outages there.
    num_lost: int  # Replicas, since start-up.

    async def start(self) -> EngineInfo: ...

    async def predict(self, request: Request) -> pb.PredictResponse: ...

    def subscription(
        self, wanted: Subscription
    ) -> contextlib.AbstractContextManager[RecordMessages]:
        """Covers every request whose `predict` begins while it is entered."""

    async def infos(self) -> dict[str, EngineInfo]:
        """At least one, by replica. An engine in this process is under ""."""

    def end_subscriptions(self) -> None:
        """Each stream ends once its last record has been read."""

    async def close(self) -> None: ...


class LocalEngine:
    num_lost = 0

    def __init__(self, settings: Settings) -> None:
        self.settings, self.availability = settings, Availability()
        self._engine = Engine(settings, self.availability.fail)

    async def start(self) -> EngineInfo:
        await self._engine.start()
        return self._engine.info()

    async def predict(self, request: Request) -> pb.PredictResponse:
        prediction, records = await self._engine.predict(request)
        response = translation.to_response(prediction)
        record_messages.add_whole(response, records)
        return response

    @contextlib.contextmanager
    def subscription(self, wanted: Subscription) -> Iterator[RecordMessages]:
        with self._engine.subscription(wanted) as watcher:
            yield self._messages(watcher)

    async def infos(self) -> dict[str, EngineInfo]:
        return {"": self._engine.info()}

    def end_subscriptions(self) -> None:
        self._engine.end_subscriptions()

    async def close(self) -> None:
        await self._engine.close()

    async def _messages(self, watcher: Subscriber) -> RecordMessages:
        while await watcher.wait():
            await self._engine.idle_gate.wait()
            for message in record_messages.to_stream(watcher.take()):
                yield message
                await self._engine.idle_gate.wait()
