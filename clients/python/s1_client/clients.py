"""The blocking client and its asyncio counterpart. Failed calls raise `grpc.RpcError`."""

import asyncio
from typing import Self

import grpc

from s1.v1.decision_pb2 import GetServerInfoRequest, GetServerInfoResponse, PredictResponse
from s1.v1.decision_pb2_grpc import DecisionServiceStub
from s1_client.requests import ImageLike, Questions, build_request

DEFAULT_ADDRESS = "127.0.0.1:50051"


class Client:
    """Keeps one connection, and may be shared between threads."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.insecure_channel(address)
        self._stub = DecisionServiceStub(self._channel)

    def predict(
        self,
        questions: Questions,
        *,
        image: ImageLike | None = None,
        text: str = "",
        app: str = "",
        task_family: str = "",
        request_id: str = "",
        timeout: float | None = None,
    ) -> PredictResponse:
        """Asks about either `image` (a file's bytes, its path, or a PIL image) or `text`.

        A question is a `Question` or a dict of its fields. `timeout` is in seconds.
        """
        request = build_request(
            questions, image, text=text, app=app, task_family=task_family, request_id=request_id
        )
        return self._stub.Predict(request, timeout=timeout)

    def server_info(self, *, timeout: float | None = None) -> GetServerInfoResponse:
        return self._stub.GetServerInfo(GetServerInfoRequest(), timeout=timeout)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Create it on the event loop that will use it."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.aio.insecure_channel(address)
        self._stub = DecisionServiceStub(self._channel)

    async def predict(
        self,
        questions: Questions,
        *,
        image: ImageLike | None = None,
        text: str = "",
        app: str = "",
        task_family: str = "",
        request_id: str = "",
        timeout: float | None = None,
    ) -> PredictResponse:
        fields = {"text": text, "app": app, "task_family": task_family, "request_id": request_id}
        if image is None or isinstance(image, bytes):
            request = build_request(questions, image, **fields)
        else:  # Reading or encoding it would block the loop.
            request = await asyncio.to_thread(build_request, questions, image, **fields)
        return await self._stub.Predict(request, timeout=timeout)

    async def server_info(self, *, timeout: float | None = None) -> GetServerInfoResponse:
        return await self._stub.GetServerInfo(GetServerInfoRequest(), timeout=timeout)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
