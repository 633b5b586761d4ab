"""The errors that only the server raises, and the canonical status of every error."""

from s1_engine.core import errors


class Unauthenticated(errors.CallError):
    """The token is missing or unknown."""


class PermissionDenied(errors.CallError):
    """The token lacks the right that the call needs."""


class UploadTimeout(errors.CallError):
    """The request did not arrive in time."""


class ClientGone(errors.CallError):
    """The client disconnected while its response was being written."""


_STATUSES = {
    errors.InvalidRequest: "INVALID_ARGUMENT",
    errors.Overloaded: "RESOURCE_EXHAUSTED",
    errors.TelemetryOff: "FAILED_PRECONDITION",
    errors.TooSlow: "DEADLINE_EXCEEDED",
    errors.Unavailable: "UNAVAILABLE",
    ClientGone: "CANCELLED",
    PermissionDenied: "PERMISSION_DENIED",
    Unauthenticated: "UNAUTHENTICATED",
    UploadTimeout: "DEADLINE_EXCEEDED",
}


def status_of(error: errors.CallError) -> str:
    """Returns the name of a gRPC status code, which the metrics use for both transports."""
    return next((name for kind, name in _STATUSES.items() if isinstance(error, kind)), "INTERNAL")
