"""Owns the HTTP port, which serves the API of Cua-S1's own worker, health and metrics."""

import contextlib
import functools
import json
import logging
import math
import socket
import ssl
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus

from aiohttp import hdrs, web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from s1_engine.core.errors import CallError, InvalidRequest, OverLimit
from s1_server.errors import status_of
from s1_server.service import Call, Service
from s1_server.transports.http import systemone
from s1_server.transports.sockets import Tls, address_of, bind

_STATUSES = {
    "DEADLINE_EXCEEDED": HTTPStatus.REQUEST_TIMEOUT,
    "INTERNAL": HTTPStatus.INTERNAL_SERVER_ERROR,
    "INVALID_ARGUMENT": HTTPStatus.UNPROCESSABLE_ENTITY,
    "PERMISSION_DENIED": HTTPStatus.FORBIDDEN,
    "RESOURCE_EXHAUSTED": HTTPStatus.SERVICE_UNAVAILABLE,
    "UNAUTHENTICATED": HTTPStatus.UNAUTHORIZED,
    "UNAVAILABLE": HTTPStatus.SERVICE_UNAVAILABLE,
}


@contextlib.asynccontextmanager
async def listening(
    service: Service, host: str, port: int, tls: Tls | None, grace_seconds: float
) -> AsyncIterator[str]:
    """Serves while it is entered, and yields the URL."""
    app = web.Application(middlewares=[_routing_errors_as_json])
    app.router.add_post("/v1/systemone", functools.partial(_systemone, service))
    app.router.add_get("/health", functools.partial(_health, service))
    app.router.add_get("/metrics", functools.partial(_metrics, service))
    silenced = logging.getLogger(f"{__name__}.aiohttp")
    silenced.disabled = True  # aiohttp would log malformed requests, tokens included.
    runner = web.AppRunner(
        app,
        logger=silenced,
        access_log=None,
        handler_cancellation=True,  # A request whose client has gone leaves the queue.
        shutdown_timeout=grace_seconds,
    )
    with bind(host, port) as sock:
        await runner.setup()
        try:
            context = tls.context if tls else None
            await web.SockSite(runner, sock, ssl_context=context, backlog=socket.SOMAXCONN).start()
            yield f"{'https' if tls else 'http'}://{address_of(host, sock.getsockname()[1])}"
        finally:
            await runner.cleanup()


async def _systemone(service: Service, request: web.Request) -> web.Response:
    prediction = service.predict(
        _call(service, request),
        lambda data, tenant: systemone.to_request(data, service.model, tenant),
    )
    result = await service.handle("http", "Predict", prediction)
    return _refusal(result) if isinstance(result, CallError) else _json(systemone.to_body(*result))


async def _health(service: Service, request: web.Request) -> web.Response:
    if service.availability.is_serving:
        return _json({"status": "ready"})
    body = {"status": "unavailable", "detail": "the server is not ready"}
    return _json(body, HTTPStatus.SERVICE_UNAVAILABLE)


async def _metrics(service: Service, request: web.Request) -> web.Response:
    try:
        body = await service.metrics(_call(service, request))
    except CallError as error:
        return _refusal(error)
    return web.Response(body=body, headers={hdrs.CONTENT_TYPE: CONTENT_TYPE_LATEST})


def _call(service: Service, request: web.Request) -> Call:
    def certificate() -> bytes:
        der = request.get_extra_info("ssl_object").getpeercert(binary_form=True)
        return ssl.DER_cert_to_PEM_cert(der).encode()

    read = functools.partial(_read, request, service.settings.max_message_bytes)
    return Call(request.headers.getall(hdrs.AUTHORIZATION, []), certificate, read)


async def _read(request: web.Request, limit: int) -> bytes:
    """aiohttp's own `read` would keep a copy for as long as the request waits."""
    if (size := request.content_length or 0) > limit:
        raise OverLimit("body", f"has {size} bytes", "max_message_bytes", limit)
    chunks, size = [], 0
    try:
        async for chunk in request.content.iter_any():  # aiohttp has already inflated these.
            if (size := size + len(chunk)) > limit:
                raise OverLimit("body", f"has at least {size} bytes", "max_message_bytes", limit)
            chunks.append(chunk)
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise systemone.Malformed("is cut short, or not in the encoding that it names") from None
    return b"".join(chunks)


def _refusal(error: CallError) -> web.Response:
    status, headers = _STATUSES[status_of(error)], {}
    if isinstance(error, systemone.Malformed):
        status = HTTPStatus.BAD_REQUEST
    elif isinstance(error, OverLimit) and error.name.endswith("_bytes"):
        status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE
    elif status is HTTPStatus.UNAUTHORIZED:
        headers["WWW-Authenticate"] = "Bearer"
    elif error.retry_seconds:
        headers["Retry-After"] = str(math.ceil(error.retry_seconds))
    detail = systemone.error_detail(error) if isinstance(error, InvalidRequest) else str(error)
    return _json({"detail": detail}, status, headers)


@web.middleware
async def _routing_errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:
        allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        return _json({"detail": error.reason}, error.status, allowed)


def _json(
    body: object, status: int = HTTPStatus.OK, headers: Mapping[str, str] | None = None
) -> web.Response:
    data = json.dumps(body).encode()
    return web.Response(body=data, status=status, headers=headers, content_type="application/json")
