"""Standard gRPC health, whose Watch calls end when the server stops instead of holding it up."""

import contextlib
from types import SimpleNamespace

import grpc
from grpc_health.v1.health import OVERALL_HEALTH, aio
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse


class _NoMoreNews(Exception):
    pass


class Health(aio.HealthServicer):
    def __init__(self, service_name: str) -> None:
        super().__init__()
        self._names = OVERALL_HEALTH, service_name
        self._is_stopping = False

    async def report(self, is_serving: bool) -> None:
        status = HealthCheckResponse.SERVING if is_serving else HealthCheckResponse.NOT_SERVING
        for name in self._names:
            await self.set(name, status)

    async def report_stopping(self) -> None:
        self._is_stopping = True
        await self.enter_graceful_shutdown()

    async def Watch(self, request: HealthCheckRequest, context: grpc.aio.ServicerContext) -> None:
        async def write(response: HealthCheckResponse) -> None:
            await context.write(response)
            if self._is_stopping and response.status != HealthCheckResponse.SERVING:
                raise _NoMoreNews

        with contextlib.suppress(_NoMoreNews):
            await super().Watch(request, SimpleNamespace(write=write))
