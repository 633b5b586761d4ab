"""A server's life: take the port, load the model, serve, and stop without dropping a request."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from s1.v1 import decision_pb2, decision_pb2_grpc
from s1_engine.engine import Engine
from s1_engine.errors import LoadError
from s1_engine.settings import Settings
from s1_server.deliveries import Deliveries
from s1_server.health import Health
from s1_server.service import MAX_MESSAGE_BYTES, DecisionService

_SERVICE_NAME = decision_pb2.DESCRIPTOR.services_by_name["DecisionService"].full_name
_GRACE_SECONDS = 10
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
        await _stop(server, service.deliveries, engine)
        await engine.close()


async def _stop(server: grpc.aio.Server, deliveries: Deliveries, engine: Engine) -> None:
    """Takes no new call, answers those in hand, and lets subscribers read what is theirs."""
    deadline = time.monotonic() + _GRACE_SECONDS
    ended = asyncio.create_task(engine.end_subscriptions())
    if await deliveries.finish(deadline, lambda: ended.done() and engine.has_subscribers):
        await server.stop(deadline - time.monotonic())
    else:
        await server.stop(None)  # gRPC cannot end just one call whose write is held up.
    await ended
