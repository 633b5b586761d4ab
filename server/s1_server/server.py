"""A server's life: take the port, load the model, serve, and stop without dropping a request."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from s1.v1 import decision_pb2, decision_pb2_grpc
from s1_engine.engine import Engine
from s1_engine.errors import LoadError
from s1_engine.settings import Settings
from s1_server.health import Health
from s1_server.service import MAX_MESSAGE_BYTES, DecisionService

_SERVICE_NAME = decision_pb2.DESCRIPTOR.services_by_name["DecisionService"].full_name
_GRACE_SECONDS = 10
_STALLED_SECONDS = 1  # While stopping, streams that send nothing for this long are cut off.
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),  # Otherwise a second server would share the port unnoticed.
)


@contextlib.asynccontextmanager
async def serving(settings: Settings, host: str, port: int) -> AsyncIterator[str]:
    """Gives the server's address once it is SERVING. Port 0 takes a free one."""
    engine = Engine(settings)
    server = grpc.aio.server(options=_OPTIONS)
    service, health_service = DecisionService(engine), Health(_SERVICE_NAME)
    decision_pb2_grpc.add_DecisionServiceServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable_server_reflection(
        (_SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME), server
    )

    host = f"[{host}]" if ":" in host else host
    try:
        port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise LoadError(
            f"cannot listen on {host}:{port}: the port is taken, or the host is not this machine"
        ) from None
    await health_service.report(is_serving=False)
    await server.start()
    try:
        await engine.start()
        await health_service.report(is_serving=True)
        yield f"{host}:{port}"
    finally:
        await health_service.report_stopping()
        await _stop(server, service, engine)
        await engine.close()


async def _stop(server: grpc.aio.Server, service: DecisionService, engine: Engine) -> None:
    """Takes no new call, answers those in hand, and lets subscribers read what is theirs."""
    stopped = asyncio.create_task(server.stop(_GRACE_SECONDS))
    await engine.end_subscriptions()  # At the latest, the end of the grace cancels the requests.
    while not stopped.done():
        streamed, was_idle = service.messages_streamed, engine.is_idle
        await asyncio.wait([stopped], timeout=_STALLED_SECONDS)
        is_stalled = engine.has_subscribers and service.messages_streamed == streamed
        if is_stalled and was_idle and engine.is_idle:
            await server.stop(None)  # gRPC cannot end just one call whose write is held up.
