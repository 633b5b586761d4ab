"""Streams of whole records, and their tensors as arrays."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any, Self

import grpc

from s1.v1.decision_pb2 import Record, StreamRecordsResponse, Tensor

if TYPE_CHECKING:
    import numpy as np

# In the initial metadata of a live subscription. A refused call has initial metadata too.
SUBSCRIBED_KEY = "s1-subscribed"


def to_numpy(tensor: Tensor) -> "np.ndarray":
    """A new float32 array. numpy has no bfloat16, and float32 holds each such value exactly."""
    import numpy as np  # It takes as long to import as all the rest of the client.

    if tensor.dtype not in ("float32", "bfloat16"):
        raise ValueError(f"the tensor's dtype is {tensor.dtype!r}; is it from a record with one?")
    values = np.frombuffer(tensor.data, "<f4" if tensor.dtype == "float32" else "<u2")
    if len(values) != math.prod(tensor.shape):
        raise ValueError("this is one part of a split tensor; stream_records() joins them")
    if tensor.dtype == "bfloat16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32).reshape(tensor.shape)


class _Joiner:
    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def whole(self, message: StreamRecordsResponse) -> Iterator[Record]:
        for record in message.records:
            tensor = record.tensor
            if tensor.total_bytes and len(data := tensor.data) < tensor.total_bytes:
                self._parts.append(data)
                if tensor.offset + len(data) < tensor.total_bytes:
                    continue
                tensor.data, tensor.offset, self._parts = b"".join(self._parts), 0, []
            yield record


class RecordStream(Iterator[Record]):
    """Ends when the server stops or after `close()`, which any thread may call."""

    def __init__(self, call: Any) -> None:
        self._call = call
        self._is_closed = False
        self._records = self._read()

    def __next__(self) -> Record:
        return next(self._records)

    def close(self) -> None:
        self._is_closed = True
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self) -> Iterator[Record]:
        joiner = _Joiner()
        try:
            for message in self._call:
                yield from joiner.whole(message)
        except grpc.RpcError:
            if not self._is_closed:
                raise


class AsyncRecordStream(AsyncIterator[Record]):
    """`RecordStream` for asyncio."""

    def __init__(self, call: grpc.aio.UnaryStreamCall) -> None:
        self._call = call
        self._is_closed = False
        self._joiner = _Joiner()
        self._unread: Iterator[Record] = iter(())

    async def __anext__(self) -> Record:
        while (record := next(self._unread, None)) is None:
            message = await self._read()
            if not isinstance(message, StreamRecordsResponse):
                raise StopAsyncIteration
            self._unread = self._joiner.whole(message)
        return record

    def close(self) -> None:
        self._is_closed = True
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    async def _read(self) -> object:
        try:
            return await self._call.read()
        except asyncio.CancelledError:
            # gRPC raises it for a cancelled call, as asyncio does for a cancelled task.
            task = asyncio.current_task()
            if not self._is_closed or (task and task.cancelling()):
                raise
            return None
