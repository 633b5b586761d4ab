"""Turns an error into a gRPC status with the standard details."""

from datetime import timedelta

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from s1_client.retries import PUSHBACK_KEY
from s1_engine.core.errors import CallError, InvalidRequest, OverLimit
from s1_server.errors import status_of


async def abort(context: grpc.aio.ServicerContext, error: CallError) -> None:
    code = grpc.StatusCode[status_of(error)]
    status = status_pb2.Status(code=code.value[0], message=str(error))
    trailers: list[tuple[str, str | bytes]] = []
    if isinstance(error, InvalidRequest):
        reason = error.name.upper() if isinstance(error, OverLimit) else ""
        fields = ({"field": f, "description": error.cause, "reason": reason} for f in error.fields)
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=fields))
    elif error.retry_seconds:
        milliseconds = round(1000 * error.retry_seconds)
        delay = timedelta(milliseconds=milliseconds)
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay=delay))
        # gRPC's own retry policies, in every language, read this trailer and not the detail.
        trailers.append((PUSHBACK_KEY, str(milliseconds)))
    if status.details:
        trailers += rpc_status.to_status(status).trailing_metadata
    await context.abort(code, str(error), tuple(trailers))
