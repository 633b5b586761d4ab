"""Merges the replicas' streams for one subscriber, and renumbers the records."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Container

from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import CallError
from s1_server.backends import RecordMessages
from s1_server.replicas.messages import ReplicaLost, StreamItem

_RETRY_SECONDS = 0.2  # A silent replica is polled this often until Ray declares it dead.


class MergedStream:
    def __init__(
        self, read: Callable[[str], Awaitable[list[StreamItem]]], live: Container[str]
    ) -> None:
        """`read` takes a replica's name. `live` always holds the names of those that are up."""
        self._read, self._live = read, live
        self._readers: dict[str, asyncio.Task[None]] = {}
        self._items: asyncio.Queue[tuple[str, StreamItem]] = asyncio.Queue(1)
        self._num_open = 1  # Each reader queues one None when it finishes, and so does `end`.
        self._next_sequence = 1

    def add_replica(self, replica: str) -> None:
        if replica not in self._readers:
            self._num_open += 1
            self._readers[replica] = asyncio.create_task(self._read_replica(replica))

    def end(self) -> None:
        """Lets the merged stream end once every replica's stream has ended."""
        self._readers[""] = asyncio.create_task(self._items.put(("", None)))

    def close(self) -> None:
        for reader in self._readers.values():
            reader.cancel()

    async def messages(self) -> RecordMessages:
        while self._num_open:
            replica, item = await self._items.get()
            if isinstance(item, CallError):
                raise item
            self._num_open -= item is None
            for data in item or ():
                yield self._number(pb.StreamRecordsResponse.FromString(data), replica)

    async def _read_replica(self, replica: str) -> None:
        is_lost = False
        while True:
            try:
                items, is_lost = await self._read(replica), False
            except ReplicaLost:
                items, is_lost = [] if is_lost else [_lost_replica_gap()], True
            except CallError as error:
                items = [error]
            for item in items:
                await self._items.put((replica, item))
                if not isinstance(item, list):
                    return
            if is_lost:
                await asyncio.sleep(_RETRY_SECONDS)
                if replica not in self._live:
                    break
        # A replica that returns gets a new reader, but `close` must still find this one.
        self._readers[f"{replica} lost"] = self._readers.pop(replica)
        await self._items.put((replica, None))

    def _number(self, message: pb.StreamRecordsResponse, replica: str) -> pb.StreamRecordsResponse:
        for record in message.records:
            if record.tensor.offset:  # The parts of a split tensor share a number.
                self._next_sequence -= 1
            record.sequence, record.replica = self._next_sequence, replica
            self._next_sequence += record.gap.missed if record.kind == pb.RECORD_KIND_GAP else 1
        return message


def _lost_replica_gap() -> list[bytes]:
    gap = pb.Gap(reasons=[pb.GAP_REASON_REPLICA_LOST])
    record = pb.Record(kind=pb.RECORD_KIND_GAP, gap=gap, unix_micros=time.time_ns() // 1000)
    return [pb.StreamRecordsResponse(records=[record]).SerializeToString()]
