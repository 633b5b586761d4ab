"""One subscriber's stream, merged from every replica's and numbered anew."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Container

from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import CallError
from s1_server.backends import RecordMessages
from s1_server.replicas.calls import Piece, ReplicaLost

_RETRY_SECONDS = 0.2  # While a replica does not answer, and Ray has yet to give it up.


class MergedStream:
    def __init__(self, read: Callable[[str], Awaitable[list[Piece]]], live: Container[str]) -> None:
        """`read` takes a replica's name, and `live` holds those that Ray still counts on."""
        self._read, self._live = read, live
        self._pumps: dict[str, asyncio.Task[None]] = {}
        self._pieces: asyncio.Queue[tuple[str, Piece]] = asyncio.Queue(1)
        self._num_open = 1  # Sources that have yet to give None: the pumps, and `end`.
        self._next_sequence = 1

    def follow(self, replica: str) -> None:
        if replica not in self._pumps:
            self._num_open += 1
            self._pumps[replica] = asyncio.create_task(self._pump(replica))

    def end(self) -> None:
        """The stream ends when every replica's has."""
        self._pumps[""] = asyncio.create_task(self._pieces.put(("", None)))

    def close(self) -> None:
        for pump in self._pumps.values():
            pump.cancel()

    async def messages(self) -> RecordMessages:
        while self._num_open:
            replica, piece = await self._pieces.get()
            if isinstance(piece, CallError):
                raise piece
            self._num_open -= piece is None
            for data in piece or ():
                yield self._marked(pb.StreamRecordsResponse.FromString(data), replica)

    async def _pump(self, replica: str) -> None:
        is_lost = False
        while True:
            try:
                pieces, is_lost = await self._read(replica), False
            except ReplicaLost:
                pieces, is_lost = [] if is_lost else [_gap()], True
            except CallError as error:
                pieces = [error]
            for piece in pieces:
                await self._pieces.put((replica, piece))
                if not isinstance(piece, list):
                    return
            if is_lost:
                await asyncio.sleep(_RETRY_SECONDS)
                if replica not in self._live:
                    break
        # Should it come back, it gets a new pump. This one must still be cancelled on closing.
        self._pumps[f"{replica} lost"] = self._pumps.pop(replica)
        await self._pieces.put((replica, None))

    def _marked(self, message: pb.StreamRecordsResponse, replica: str) -> pb.StreamRecordsResponse:
        for record in message.records:
            if record.tensor.offset:  # The parts of a split tensor share a number.
                self._next_sequence -= 1
            record.sequence, record.replica = self._next_sequence, replica
            self._next_sequence += record.gap.missed if record.kind == pb.RECORD_KIND_GAP else 1
        return message


def _gap() -> list[bytes]:
    gap = pb.Gap(reasons=[pb.GAP_REASON_REPLICA_LOST])
    record = pb.Record(kind=pb.RECORD_KIND_GAP, gap=gap, unix_micros=time.time_ns() // 1000)
    return [pb.StreamRecordsResponse(records=[record]).SerializeToString()]
