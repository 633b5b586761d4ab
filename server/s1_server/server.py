"""A server's life: take the port, load the model, serve, and stop without dropping a request."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Callable

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from s1_engine.engine import Engine
from s1_engine.errors import LoadError
from s1_engine.settings import Settings
from s1_server.access import Access, read_tls
from s1_server.callers import Callers, Reflection
from s1_server.deliveries import Deliveries
from s1_server.health import Health
from s1_server.service import SERVICE_NAME, DecisionService

_GRACE_SECONDS = 10  # For requests to arrive, and again for clients to read what is theirs.
_POLL_SECONDS = 0.01


@contextlib.asynccontextmanager
async def serving(
    settings: Settings,
    access: Access,
    host: str,
    port: int,
    on_failure: Callable[[str], object] = lambda cause: None,
) -> AsyncIterator[str]:
    """Gives the server's address once it is SERVING. Port 0 takes a free one.

    `on_failure` is told why, if the engine fails for good. The server then refuses every call.
    """

    def failed(cause: str) -> None:
        health_service.report_stopped()
        on_failure(cause)

    options = (
        ("grpc.max_receive_message_length", settings.max_message_bytes),
        ("grpc.so_reuseport", 0),  # Otherwise a second server would share the port unnoticed.
    )
    server, engine = grpc.aio.server(options=options), Engine(settings, failed)
    callers, health_service = Callers(access), Health(SERVICE_NAME)
    (service := DecisionService(engine, callers)).add_to(server)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    names = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection_service = Reflection(names, callers, engine.interruption)
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(reflection_service, server)

    address = _listen(server, access, host, port)
    await server.start()
    try:
        await engine.start()
        health_service.report_serving()
        yield address
    finally:
        health_service.report_stopped()
        await _stop(server, service.deliveries, engine)
        await engine.close()


def _listen(server: grpc.aio.Server, access: Access, host: str, port: int) -> str:
    credentials = None
    if access.tls_cert:
        key, cert, client_ca = read_tls(access)
        credentials = grpc.ssl_server_credentials([(key, cert)], client_ca, bool(client_ca))
    family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    address = f"{shown}:{port}"
    try:
        with socket.socket(family) as trial:  # gRPC would log its own failure, and not say why.
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((host, port))
        if credentials:
            return f"{shown}:{server.add_secure_port(address, credentials)}"
        return f"{shown}:{server.add_insecure_port(address)}"
    except OSError as error:
        raise LoadError(f"cannot listen on {address}: {error.strerror}") from None
    except RuntimeError:
        cause = "the port is taken" + (", or gRPC cannot use the TLS key" if credentials else "")
        raise LoadError(f"cannot listen on {address}: {cause}") from None


async def _stop(server: grpc.aio.Server, deliveries: Deliveries, engine: Engine) -> None:
    """Takes no new call, answers those in hand, and lets subscribers read what is theirs."""
    engine.refuse_new_calls()
    deadline = time.monotonic() + _GRACE_SECONDS
    # Bytes are of requests that have arrived, which the queue's bounds and the watchdog see out.
    while (queue := engine.admission.stats()).bytes or (
        queue.requests and time.monotonic() < deadline
    ):
        await asyncio.sleep(_POLL_SECONDS)
    engine.end_calls()
    deadline = time.monotonic() + _GRACE_SECONDS
    if await deliveries.finish(deadline, lambda: engine.has_subscribers):
        await server.stop(deadline - time.monotonic())
    else:
        await server.stop(None)  # gRPC cannot end just one call whose write is held up.
