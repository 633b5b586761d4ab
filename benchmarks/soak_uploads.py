"""The soak's uploads that stall after their first byte, and come back when they are turned away."""

import asyncio
import contextlib
from collections import Counter
from urllib.parse import urlsplit

import grpc
from bad_requests import PREDICT

_HTTP_START = b"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"
_PAUSE_SECONDS, _OPEN_SHARE = 2, 0.2
_MAY_END_WITH = {"RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED", "503", "408"}


class StalledUploads:
    def __init__(self, channel: grpc.aio.Channel, http_url: str) -> None:
        self._predict, self._url = channel.stream_unary(PREDICT), urlsplit(http_url)
        self.ends: Counter[str] = Counter()

    @property
    def have_ended_well(self) -> bool:
        return bool(self.ends) and self.ends.keys() <= _MAY_END_WITH

    async def come_in_waves(self, count: int, seconds: float) -> None:
        """Half are over gRPC, and the others each have an HTTP connection."""
        ways = self._over_grpc, self._over_http
        while True:
            await asyncio.sleep((1 - _OPEN_SHARE) * seconds)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_OPEN_SHARE * seconds):
                    await asyncio.gather(*(ways[number % 2]() for number in range(count)))

    async def _over_grpc(self) -> None:
        while True:
            call = self._predict()
            try:
                self.ends[(await call.code()).name] += 1
            finally:
                call.cancel()
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _over_http(self) -> None:
        while True:
            reader, writer = await asyncio.open_connection(self._url.hostname, self._url.port)
            try:
                writer.write(_HTTP_START)
                self.ends[(await reader.readline())[9:12].decode()] += 1
            finally:
                writer.close()
            await asyncio.sleep(_PAUSE_SECONDS)
