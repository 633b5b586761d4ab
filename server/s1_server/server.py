"""A server's life: take the ports, load the model, serve, and stop without dropping a request."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from s1_engine.core.errors import LoadError
from s1_server.access import Access, read_tls, tls_context
from s1_server.backends import Backend
from s1_server.service import Service
from s1_server.transports.grpc.deliveries import Deliveries
from s1_server.transports.grpc.handlers import SERVICE_NAME, DecisionService, Reflection
from s1_server.transports.grpc.health import Health

_GRACE_SECONDS = 10  # For requests to arrive, and again for clients to read what is theirs.
_POLL_SECONDS = 0.01


class Addresses(NamedTuple):
    grpc: str
    http_url: str | None


@contextlib.asynccontextmanager
async def serving(
    backend: Backend, access: Access, host: str, port: int, http_port: int | None = None
) -> AsyncIterator[Addresses]:
    """Entered once the server is SERVING. Port 0 takes a free one.

    If the backend fails for good, the server refuses every call until it is left.
    """
    options = (
        ("grpc.max_receive_message_length", backend.settings.max_message_bytes),
        ("grpc.so_reuseport", 0),  # Otherwise a second server would share the port unnoticed.
    )
    server, service = grpc.aio.server(options=options), Service(backend, access)
    (handlers := DecisionService(service)).add_to(server)
    health_pb2_grpc.add_HealthServicer_to_server(Health(SERVICE_NAME, service.availability), server)
    names = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(Reflection(names, service), server)

    address, url = _listen(server, access, host, port), None
    await server.start()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(backend.close)
        try:
            if http_port is not None:
                url = await stack.enter_async_context(_http(service, access, host, http_port))
            await service.start()
            yield Addresses(address, url)
        finally:
            await _stop(server, handlers.deliveries, service, backend)


def _listen(server: grpc.aio.Server, access: Access, host: str, port: int) -> str:
    credentials = None
    if access.tls_cert:
        key, cert, client_ca = read_tls(access)
        credentials = grpc.ssl_server_credentials([(key, cert)], client_ca, bool(client_ca))
    _bound(host, port).close()  # gRPC would log its own failure, and not say why.
    address = _address(host, port)
    try:
        if credentials:
            return _address(host, server.add_secure_port(address, credentials))
        return _address(host, server.add_insecure_port(address))
    except RuntimeError:
        cause = "the port is taken" + (", or gRPC cannot use the TLS key" if credentials else "")
        raise LoadError(f"cannot listen on {address}: {cause}") from None


@contextlib.asynccontextmanager
async def _http(service: Service, access: Access, host: str, port: int) -> AsyncIterator[str]:
    from aiohttp import web  # A fifth of a second, which only this port needs.

    from s1_server.transports.http.routes import HttpService

    tls = tls_context(access) if access.tls_cert else None
    with _bound(host, port) as listener:
        runner = HttpService(service).runner(_GRACE_SECONDS)
        await runner.setup()
        try:
            await web.SockSite(runner, listener, ssl_context=tls, backlog=socket.SOMAXCONN).start()
            yield f"{'https' if tls else 'http'}://{_address(host, listener.getsockname()[1])}"
        finally:
            await runner.cleanup()


def _bound(host: str, port: int) -> socket.socket:
    listener = None
    try:
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        return listener
    except OSError as error:
        if listener:
            listener.close()
        raise LoadError(f"cannot listen on {_address(host, port)}: {error.strerror}") from None


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def _stop(
    server: grpc.aio.Server, deliveries: Deliveries, service: Service, backend: Backend
) -> None:
    """Takes no new call, answers those in hand, and lets subscribers read what is theirs."""
    service.availability.stop()
    deadline = time.monotonic() + _GRACE_SECONDS
    # Bytes are of requests that have arrived, which the queue's bounds and the watchdog see out.
    while (queue := service.admission.stats()).bytes or (
        queue.requests and time.monotonic() < deadline
    ):
        await asyncio.sleep(_POLL_SECONDS)
    service.availability.end_calls()
    backend.end_subscriptions()
    deadline = time.monotonic() + _GRACE_SECONDS
    if await deliveries.finish(deadline, lambda: bool(service.num_subscribers)):
        await server.stop(deadline - time.monotonic())
    else:
        await server.stop(None)  # gRPC cannot end just one call whose write is held up.
