"""The gRPC status for whatever ended a call early, with the standard details."""

from datetime import timedelta

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from s1_engine.core import errors
from s1_server.access import PermissionDenied, Unauthenticated

Trailers = tuple[tuple[str, str | bytes], ...]
Status = tuple[grpc.StatusCode, str, Trailers]  # As `abort` takes it.


class TooSlow(errors.CallError):
    """A request did not arrive in time."""


_CODES: dict[type[Exception], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.TelemetryOff: grpc.StatusCode.FAILED_PRECONDITION,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    PermissionDenied: grpc.StatusCode.PERMISSION_DENIED,
    TooSlow: grpc.StatusCode.DEADLINE_EXCEEDED,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
}


def code_of(error: errors.CallError) -> grpc.StatusCode:
    codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
    return next(codes, grpc.StatusCode.INTERNAL)


def of(error: errors.CallError) -> Status:
    code = code_of(error)
    trailers: Trailers = ()
    if isinstance(error, errors.InvalidRequest):
        trailers = _with_detail(code, error, _bad_request(error))
    elif error.retry_seconds:
        milliseconds = round(1000 * error.retry_seconds)
        retry = error_details_pb2.RetryInfo(retry_delay=timedelta(milliseconds=milliseconds))
        # gRPC's own retry policies, in any language, read the pushback and not the detail.
        trailers = *_with_detail(code, error, retry), ("grpc-retry-pushback-ms", str(milliseconds))
    return code, str(error), trailers


def _bad_request(error: errors.InvalidRequest) -> Message:
    reason = error.name.upper() if isinstance(error, errors.OverLimit) else ""
    violations = ({"field": f, "description": error.cause, "reason": reason} for f in error.fields)
    return error_details_pb2.BadRequest(field_violations=violations)


def _with_detail(code: grpc.StatusCode, error: Exception, detail: Message) -> Trailers:
    status = status_pb2.Status(code=code.value[0], message=str(error))
    status.details.add().Pack(detail)
    return rpc_status.to_status(status).trailing_metadata
