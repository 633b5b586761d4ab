"""The service over gRPC: DecisionService's handlers, and reflection.

To gRPC each handler takes a stream of requests, which is the same on the wire as taking one. That
lets it turn a call away before its message is read.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from grpc.aio import ServicerContext
from grpc_reflection.v1alpha import reflection

from s1.v1 import decision_pb2 as pb
from s1_client.records import SUBSCRIBED_KEY
from s1_engine.core.errors import CallError, InvalidRequest
from s1_engine.core.messages import Request
from s1_server import statuses, translation
from s1_server.access import Right
from s1_server.service import Service, in_time
from s1_server.transports.grpc import parsing
from s1_server.transports.grpc.deliveries import Deliveries

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["DecisionService"].full_name

_Method = Callable[[ServicerContext, str], Awaitable[Any]]  # Also takes the caller's tenant.


class DecisionService:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.deliveries = Deliveries()

    def add_to(self, server: grpc.aio.Server) -> None:
        unary, stream = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        methods: list[tuple[str, Callable[..., Any], _Method, Right | None]] = [
            ("Predict", unary, self._predict, "predict"),
            ("StreamRecords", stream, self._stream_records, "watch"),
            ("GetServerInfo", unary, self._server_info, None),
        ]
        handlers = {
            name: handler(functools.partial(self._handle, name, method, right), None, _serialize)
            for name, handler, method, right in methods
        }
        generic = grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)
        server.add_generic_rpc_handlers([generic])

    async def _handle(
        self, name: str, method: _Method, right: Right | None, _: object, context: ServicerContext
    ) -> Any:
        service = self._service
        try:
            tenant = _let_in(service, context, right)
            service.availability.check()
            response = await method(context, tenant)
        except asyncio.CancelledError:
            service.count("grpc", name, "CANCELLED")
            raise
        except grpc.aio.InternalError:  # How a write ends when its client has gone.
            service.count("grpc", name, "CANCELLED")
            return None
        except Exception as error:
            status = statuses.of(service.failed("grpc", name, error))
        else:
            service.count("grpc", name, "OK")
            return response
        with contextlib.suppress(grpc.aio.InternalError):
            await context.abort(*status)

    async def _predict(self, context: ServicerContext, tenant: str) -> pb.PredictResponse:
        def parse(data: bytes) -> Request:
            message = parsing.predict_request(data, self._service.model.limits)
            if message.HasField("capture"):
                self.deliveries.add(context)
            return translation.to_request(message, tenant)

        _, response = await self._service.predict(functools.partial(_read, context), parse)
        return response

    async def _stream_records(self, context: ServicerContext, tenant: str) -> None:
        data = await in_time(functools.partial(_read, context))
        wanted = translation.to_subscription(parsing.subscription(data, self._service.settings))
        with self._service.subscription(wanted) as messages:
            self.deliveries.add(context)
            await context.send_initial_metadata([(SUBSCRIBED_KEY, "true")])
            async for message in messages:
                await context.write(message)  # Waits while the subscriber does not read.
                self.deliveries.messages_streamed += 1

    async def _server_info(self, context: ServicerContext, tenant: str) -> pb.GetServerInfoResponse:
        await in_time(functools.partial(_read, context))
        return await self._service.server_info()


class Reflection(reflection.aio.ReflectionServicer):
    """Its streams end with the server, since some tools keep one open."""

    def __init__(self, names: list[str], service: Service) -> None:
        super().__init__(names)
        self._service = service

    async def ServerReflectionInfo(
        self, requests: AsyncIterator[Any], context: ServicerContext
    ) -> None:
        try:
            _let_in(self._service, context, None)
            async with self._service.availability.calls.scope():
                async for response in super().ServerReflectionInfo(requests, context):
                    await context.write(response)
        except CallError as error:
            await context.abort(*statuses.of(error))


def _let_in(service: Service, context: ServicerContext, right: Right | None) -> str:
    metadata: Any = context.invocation_metadata() or ()
    return service.callers.let_in(
        [value for key, value in metadata if key == "authorization"],
        lambda: b"".join(context.auth_context()["x509_pem_cert"]),
        right,
    )


async def _read(context: ServicerContext) -> bytes:
    data = await context.read()
    if not isinstance(data, bytes):  # Also if gRPC has ended the call, whose status then stands.
        raise InvalidRequest("request", "is missing")
    return data


def _serialize(message: Any) -> bytes:
    return message.SerializeToString()
