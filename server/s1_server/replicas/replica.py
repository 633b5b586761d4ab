"""One engine in a Ray Serve replica. Runs on that process's event loop."""

import asyncio
import contextlib
import gc
import logging
import os
from typing import Any

from ray import serve

from s1_engine.core.errors import CallError
from s1_engine.core.faults import for_client
from s1_engine.core.messages import EngineInfo, Request, Subscription
from s1_engine.core.settings import Settings
from s1_engine.inputs import images
from s1_server import heap
from s1_server.backends import LocalEngine, RecordMessages
from s1_server.replicas.calls import Piece, ReplicaLost, Roster

logger = logging.getLogger(__name__)

_PIECES_AHEAD = 2  # Beyond these, unread records stay in the engine's bounded queue.


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]  # Ray awaits it.
        images.silence_libraries()
        heap.keep_trimmed()
        self._name = serve.get_replica_context().replica_id.unique_id
        self._engine = LocalEngine(settings)
        self._feeds: dict[int, _Feed] = {}
        self._roster_version = 0
        await self._engine.start()
        # The front then sends its requests elsewhere, and Ray starts another replica.
        self._engine.availability.failure.add_done_callback(lambda _: os._exit(1))
        gc.collect()
        gc.freeze()

    async def __call__(self, name: str, roster: Roster, method: str, *arguments: Any) -> Any:
        """Returns its errors, so that whatever Ray raises is about the replica, not the call."""
        if name != self._name:
            return ReplicaLost()
        try:
            self._follow(roster)
            return await getattr(self, f"_{method}")(*arguments)
        except Exception as error:
            return for_client(logger, error)

    async def _predict(self, request: Request) -> bytes:
        return (await self._engine.predict(request)).SerializeToString()

    async def _read(self, key: int) -> list[Piece]:
        return await self._feeds[key].read() if key in self._feeds else [None]

    async def _info(self) -> EngineInfo:
        return (await self._engine.infos())[""]

    def _follow(self, roster: Roster) -> None:
        if roster.version <= self._roster_version:
            return
        self._roster_version = roster.version
        for key in self._feeds.keys() - roster.wanted.keys():
            self._feeds.pop(key).close()
        for key in roster.wanted.keys() - self._feeds.keys():
            self._feeds[key] = _Feed(self._engine, roster.wanted[key])
        if roster.has_ended:
            self._engine.end_subscriptions()


class _Feed:
    """One subscriber's records. The front pulls them: Ray would buffer a stream without bound."""

    def __init__(self, engine: LocalEngine, wanted: Subscription) -> None:
        self._pieces: asyncio.Queue[Piece] = asyncio.Queue(_PIECES_AHEAD)
        self._stack = contextlib.ExitStack()
        messages = self._stack.enter_context(engine.subscription(wanted))
        self._stack.callback(asyncio.create_task(self._fill(messages)).cancel)

    async def read(self) -> list[Piece]:
        first = await self._pieces.get()
        return [first, *(self._pieces.get_nowait() for _ in range(self._pieces.qsize()))]

    def close(self) -> None:
        self._stack.close()

    async def _fill(self, messages: RecordMessages) -> None:
        piece: list[bytes] = []
        failure: CallError | None = None
        try:
            async for message in messages:
                piece.append(message.SerializeToString())
                tensor = message.records[-1].tensor
                if tensor.offset + len(tensor.data) == tensor.total_bytes:
                    await self._pieces.put(piece)
                    piece = []
        except Exception as error:
            failure = for_client(logger, error)
        await self._pieces.put(failure)
