"""DecisionService's handlers. They run on the event loop, so they only translate and wait.

To gRPC each takes a stream of requests, which is the same on the wire as taking one. That lets a
handler turn a call away before its message is read.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc.aio import ServicerContext

from s1.v1 import decision_pb2 as pb
from s1_client.records import SUBSCRIBED_KEY
from s1_engine.admission import Place
from s1_engine.engine import Engine
from s1_engine.errors import InvalidRequest
from s1_engine.messages import Request
from s1_server import parsing, record_messages, statuses, translation
from s1_server.access import Right
from s1_server.callers import Callers
from s1_server.deliveries import Deliveries

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["DecisionService"].full_name
_ARRIVAL_SECONDS = 120  # Or a client that vanished in mid-upload would keep its place for hours.

_Method = Callable[[ServicerContext, str], Awaitable[Any]]  # Also takes the caller's tenant.


class DecisionService:
    def __init__(self, engine: Engine, callers: Callers) -> None:
        self._engine, self._callers = engine, callers
        self.deliveries = Deliveries()

    def add_to(self, server: grpc.aio.Server) -> None:
        unary, stream = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        methods: list[tuple[str, Callable[..., Any], _Method, Right | None]] = [
            ("Predict", unary, self._predict, "predict"),
            ("StreamRecords", stream, self._stream_records, "watch"),
            ("GetServerInfo", unary, self._server_info, None),
        ]
        handlers = {
            name: handler(functools.partial(self._handle, method, right), None, _serialize)
            for name, handler, method, right in methods
        }
        generic = grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)
        server.add_generic_rpc_handlers([generic])

    async def _handle(
        self, method: _Method, right: Right | None, _: object, context: ServicerContext
    ) -> Any:
        try:
            tenant = self._callers.let_in(context, right)
            self._engine.check_available()
            return await method(context, tenant)
        except grpc.aio.InternalError:
            return None  # How a write ends when its client has gone, which is no fault of ours.
        except Exception as error:
            status = statuses.of(error)
            # Its frames hold the request, in cycles that only a full collection would free.
            error.__traceback__ = error.__cause__ = error.__context__ = None
        with contextlib.suppress(grpc.aio.InternalError):
            await context.abort(*status)

    async def _predict(self, context: ServicerContext, tenant: str) -> pb.PredictResponse:
        async with self._engine.interruption.scope():
            with self._engine.admission.place() as place:
                request = self._accept(await _read(context), place, tenant)
                arrived = time.perf_counter()
                if request.capture:
                    self.deliveries.add(context)
                prediction, records = await self._engine.predict(request)
        response = translation.to_response(prediction)
        record_messages.add_whole(response, records)
        response.timing.total_ms = 1000 * (time.perf_counter() - arrived)
        return response

    def _accept(self, data: bytes, place: Place, tenant: str) -> Request:
        """Neither the bytes nor the message outlives this, so a waiting request is held once."""
        self._engine.admission.fill(place, len(data))
        return translation.to_request(parsing.predict_request(data, self._engine.limits), tenant)

    async def _stream_records(self, context: ServicerContext, tenant: str) -> None:
        engine = self._engine
        request = parsing.subscription(await _read(context), engine.settings)
        engine.check_available()
        rate = request.sample_rate if request.HasField("sample_rate") else 1
        selection = translation.to_selection(request)
        self.deliveries.add(context)
        with engine.subscription(selection, request.request_id_prefix, rate) as watcher:
            await context.send_initial_metadata([(SUBSCRIBED_KEY, "true")])
            while await watcher.wait():
                await engine.lulls.wait()
                for message in record_messages.to_stream(watcher.take()):
                    await context.write(message)  # Waits while the subscriber does not read.
                    self.deliveries.messages_streamed += 1
                    await engine.lulls.wait()

    async def _server_info(self, context: ServicerContext, tenant: str) -> pb.GetServerInfoResponse:
        await _read(context)
        return translation.to_server_info(self._engine.info(), self._engine.settings)


async def _read(context: ServicerContext) -> bytes:
    try:
        async with asyncio.timeout(_ARRIVAL_SECONDS):
            data = await context.read()
    except TimeoutError:
        raise statuses.TooSlow(f"the request took over {_ARRIVAL_SECONDS} s to arrive") from None
    if not isinstance(data, bytes):  # Also if gRPC has ended the call, whose status then stands.
        raise InvalidRequest("request", "is missing")
    return data


def _serialize(message: Any) -> bytes:
    return message.SerializeToString()
