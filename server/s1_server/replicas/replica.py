"""Wraps one engine as a Ray Serve replica. Runs on that process's event loop."""

import asyncio
import contextlib
import gc
import logging
import os
from typing import Any

from ray import serve

from s1_engine.core.errors import CallError
from s1_engine.core.faults import for_client
from s1_engine.core.settings import Settings
from s1_engine.inputs import images
from s1_engine.observing.selections import Selection
from s1_server.backends import LocalEngine, RecordMessages
from s1_server.replicas.messages import ReplicaLost, StreamItem, Subscriptions

logger = logging.getLogger(__name__)

_READ_AHEAD = 2  # Beyond this many items, unread records stay in the engine's bounded queue.


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]  # Ray awaits it.
        images.silence_libraries()
        self._name = serve.get_replica_context().replica_id.unique_id
        self._engine = LocalEngine(settings)
        self._streams: dict[int, _StreamBuffer] = {}
        self._version = 0
        await self._engine.start()
        # After this exit the frontend resends the requests, and Ray starts another replica.
        self._engine.availability.failure.add_done_callback(lambda _: os._exit(1))
        gc.collect()
        gc.freeze()

    async def __call__(
        self, name: str, subscriptions: Subscriptions, method: str, *arguments: Any
    ) -> Any:
        """Errors are returned, so that anything Ray raises means that the replica is lost."""
        if name != self._name:
            return ReplicaLost()
        try:
            self._update(subscriptions)
            call = self._read if method == "read" else getattr(self._engine, method)
            return await call(*arguments)
        except Exception as error:
            return for_client(logger, error)

    async def _read(self, key: int) -> list[StreamItem]:
        return await self._streams[key].read() if key in self._streams else [None]

    def _update(self, subscriptions: Subscriptions) -> None:
        if subscriptions.version <= self._version:
            return
        self._version = subscriptions.version
        for key in self._streams.keys() - subscriptions.by_id.keys():
            self._streams.pop(key).close()
        for key in subscriptions.by_id.keys() - self._streams.keys():
            self._streams[key] = _StreamBuffer(self._engine, subscriptions.by_id[key])
        if subscriptions.have_ended:
            self._engine.end_subscriptions()


class _StreamBuffer:
    """Holds records until the frontend pulls them. Ray would buffer a stream without bound."""

    def __init__(self, engine: LocalEngine, wanted: Selection) -> None:
        self._items: asyncio.Queue[StreamItem] = asyncio.Queue(_READ_AHEAD)
        self._stack = contextlib.ExitStack()
        messages = self._stack.enter_context(engine.subscription(wanted))
        self._stack.callback(asyncio.create_task(self._fill(messages)).cancel)

    async def read(self) -> list[StreamItem]:
        first = await self._items.get()
        return [first, *(self._items.get_nowait() for _ in range(self._items.qsize()))]

    def close(self) -> None:
        self._stack.close()

    async def _fill(self, messages: RecordMessages) -> None:
        item: list[bytes] = []
        failure: CallError | None = None
        try:
            async for message in messages:
                item.append(message.SerializeToString())
                tensor = message.records[-1].tensor
                if tensor.offset + len(tensor.data) == tensor.total_bytes:
                    await self._items.put(item)
                    item = []
        except Exception as error:
            failure = for_client(logger, error)
        await self._items.put(failure)
