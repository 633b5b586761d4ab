"""The routes of the HTTP port: the System One API, health and metrics."""

import datetime
import functools
import re
import ssl
import uuid
from http import HTTPStatus

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from s1_engine.core.errors import CallError, InvalidRequest
from s1_engine.core.validation import MAX_ID_BYTES
from s1_server.service import Call, Service
from s1_server.transports.http import bodies, origins, responses
from s1_server.transports.http.connections import Connections
from s1_server.transports.http.systemone import SystemOneCall

_ID_HEADERS = ("X-TypeSafe-Request-Id", "X-Request-Id")
_ID = re.compile(f"[ -~]{{1,{MAX_ID_BYTES}}}")


def application(service: Service, connections: Connections) -> web.Application:
    every_route = web.middleware(functools.partial(_handle, service, connections))
    app = web.Application(middlewares=[every_route])
    app.router.add_post("/v1/systemone", functools.partial(_systemone, service))
    app.router.add_get("/v1/models", functools.partial(_models, service, datetime.date.today()))
    app.router.add_get("/health", functools.partial(_health, service))
    app.router.add_get("/metrics", functools.partial(_metrics, service))
    return app


async def _systemone(service: Service, request: web.Request) -> web.Response:
    request_id = _request_id(request)
    call = SystemOneCall(request.headers.get(hdrs.CONTENT_TYPE, ""), request_id)
    prediction = service.predict(
        _call(service, request), lambda data: call.to_request(data, service.model)
    )
    result = await service.handle("http", "Predict", prediction)
    if isinstance(result, InvalidRequest):
        response = responses.bad_request(result, call.places(result), service.model.format)
    elif isinstance(result, CallError):
        response = responses.refusal(result)
    else:
        response = responses.as_json(call.to_body(*result))
    response.headers[_ID_HEADERS[0]] = request_id
    return response


async def _models(service: Service, started: datetime.date, request: web.Request) -> web.Response:
    """The SDKs need a date, and a checkpoint has none, so it is the day that the server started."""
    service.authenticate(_call(service, request))
    service.availability.check()
    model = service.model
    loaded = " and ".join(sorted(set(model.models.values())))
    about = {"description": f"{loaded}, in the {model.format} format", "release_date": str(started)}
    names = model.model_names[0], "jev-latest"
    return responses.as_json({"models": [{"name": name} | about for name in names]})


async def _health(service: Service, request: web.Request) -> web.Response:
    if service.availability.is_serving:
        return responses.as_json({"status": "ready"})
    body = {"status": "unavailable", "detail": "the server is not ready"}
    return responses.as_json(body, HTTPStatus.SERVICE_UNAVAILABLE)


async def _metrics(service: Service, request: web.Request) -> web.Response:
    body = await service.metrics(_call(service, request))
    return web.Response(body=body, headers={hdrs.CONTENT_TYPE: CONTENT_TYPE_LATEST})


def _call(service: Service, request: web.Request) -> Call:
    def certificate() -> bytes:
        der = request.get_extra_info("ssl_object").getpeercert(binary_form=True)
        return ssl.DER_cert_to_PEM_cert(der).encode()

    chunks = functools.partial(bodies.chunks, request, service.settings.max_message_bytes)
    peer = str(request.get_extra_info("peername"))
    return Call(request.headers.getall(hdrs.AUTHORIZATION, []), certificate, chunks, peer)


def _request_id(request: web.Request) -> str:
    sent = next(filter(None, map(request.headers.get, _ID_HEADERS)), "")
    return sent if _ID.fullmatch(sent) else uuid.uuid4().hex


async def _handle(
    service: Service, connections: Connections, request: web.Request, handler: Handler
) -> web.StreamResponse:
    """Guards every route, and gives each error the API's shape."""
    try:
        with connections.in_use(request.protocol):
            origins.check(request.headers, service.access.allowed_hosts, service.is_exposed)
            response = await handler(request)
    except CallError as error:
        response = responses.refusal(error)
    except web.HTTPException as error:
        allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        response = responses.error(error.status, error.reason, allowed)
    if _ID_HEADERS[0] not in response.headers:
        response.headers[_ID_HEADERS[0]] = _request_id(request)
    return response
