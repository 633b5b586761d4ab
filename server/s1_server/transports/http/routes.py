"""The service over HTTP: the API that Cua-S1's users call today, health, and metrics."""

import asyncio
import functools
import json
import logging
import math
import ssl
from collections.abc import Mapping
from http import HTTPStatus

from aiohttp import hdrs, web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler
from grpc import StatusCode
from prometheus_client import CONTENT_TYPE_LATEST

from s1_engine.core.errors import CallError, InvalidRequest, OverLimit
from s1_server import statuses
from s1_server.access import Right
from s1_server.service import Service
from s1_server.transports.http import systemone

_STATUSES = {
    StatusCode.DEADLINE_EXCEEDED: HTTPStatus.REQUEST_TIMEOUT,
    StatusCode.INTERNAL: HTTPStatus.INTERNAL_SERVER_ERROR,
    StatusCode.INVALID_ARGUMENT: HTTPStatus.UNPROCESSABLE_ENTITY,
    StatusCode.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.SERVICE_UNAVAILABLE,
    StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
}


class HttpService:
    def __init__(self, service: Service) -> None:
        self._service = service

    def runner(self, shutdown_seconds: float) -> web.AppRunner:
        app = web.Application(middlewares=[_routing_errors_as_json])
        app.router.add_post("/v1/systemone", self._systemone)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        unheard = logging.getLogger(f"{__name__}.aiohttp")
        unheard.disabled = True  # It would quote malformed requests, and so their tokens.
        return web.AppRunner(
            app,
            logger=unheard,
            access_log=None,
            handler_cancellation=True,  # A request whose client has gone leaves the queue.
            shutdown_timeout=shutdown_seconds,
        )

    async def _systemone(self, call: web.Request) -> web.Response:
        service = self._service
        try:
            tenant = self._let_in(call, "predict")
            request, response = await service.predict(
                functools.partial(_read, call, service.settings.max_message_bytes),
                lambda data: systemone.to_request(data, service.model, tenant),
            )
        except asyncio.CancelledError:
            service.count("http", "Predict", "CANCELLED")
            raise
        except Exception as error:
            return _refusal(service.failed("http", "Predict", error))
        service.count("http", "Predict", "OK")
        return _json(systemone.to_body(request, response))

    async def _health(self, call: web.Request) -> web.Response:
        if self._service.availability.is_serving:
            return _json({"status": "ready"})
        body = {"status": "unavailable", "detail": "the server is not ready"}
        return _json(body, HTTPStatus.SERVICE_UNAVAILABLE)

    async def _metrics(self, call: web.Request) -> web.Response:
        try:
            self._let_in(call, None)
        except CallError as error:
            return _refusal(error)
        headers = {hdrs.CONTENT_TYPE: CONTENT_TYPE_LATEST}
        return web.Response(body=await self._service.metrics(), headers=headers)

    def _let_in(self, call: web.Request, right: Right | None) -> str:
        def certificate() -> bytes:
            der = call.get_extra_info("ssl_object").getpeercert(binary_form=True)
            return ssl.DER_cert_to_PEM_cert(der).encode()

        authorizations = call.headers.getall(hdrs.AUTHORIZATION, [])
        return self._service.callers.let_in(authorizations, certificate, right)


async def _read(call: web.Request, limit: int) -> bytes:
    """aiohttp's own `read` would keep a copy for as long as the request waits."""
    if (size := call.content_length or 0) > limit:
        raise OverLimit("body", f"has {size} bytes", "max_message_bytes", limit)
    chunks, size = [], 0
    try:
        async for chunk in call.content.iter_any():  # Inflated, if it came compressed.
            if (size := size + len(chunk)) > limit:
                raise OverLimit("body", f"has at least {size} bytes", "max_message_bytes", limit)
            chunks.append(chunk)
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise systemone.Malformed("is cut short, or not in the encoding that it names") from None
    return b"".join(chunks)


def _refusal(error: CallError) -> web.Response:
    status, headers = _STATUSES[statuses.code_of(error)], {}
    if isinstance(error, systemone.Malformed):
        status = HTTPStatus.BAD_REQUEST
    elif isinstance(error, OverLimit) and error.name.endswith("_bytes"):
        status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE
    elif status is HTTPStatus.UNAUTHORIZED:
        headers["WWW-Authenticate"] = "Bearer"
    elif error.retry_seconds:
        headers["Retry-After"] = str(math.ceil(error.retry_seconds))
    detail = systemone.in_own_names(error) if isinstance(error, InvalidRequest) else str(error)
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
