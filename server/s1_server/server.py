"""A server's life: take the port, load the model, serve, and stop without dropping a request."""

import contextlib
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from s1.v1 import decision_pb2, decision_pb2_grpc
from s1_engine.engine import Engine
from s1_engine.errors import LoadError
from s1_engine.settings import Settings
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
    health_service = health.aio.HealthServicer()
    decision_pb2_grpc.add_DecisionServiceServicer_to_server(DecisionService(engine), server)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable_server_reflection(
        (_SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME), server
    )

    async def report(status: int) -> None:
        for name in (health.OVERALL_HEALTH, _SERVICE_NAME):
            await health_service.set(name, status)

    host = f"[{host}]" if ":" in host else host
    try:
        port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise LoadError(
            f"cannot listen on {host}:{port}: the port is taken, or the host is not this machine"
        ) from None
    await report(health_pb2.HealthCheckResponse.NOT_SERVING)
    await server.start()
    try:
        await engine.start()
        await report(health_pb2.HealthCheckResponse.SERVING)
        yield f"{host}:{port}"
    finally:
        await report(health_pb2.HealthCheckResponse.NOT_SERVING)
        await server.stop(_GRACE_SECONDS)
        await engine.close()
