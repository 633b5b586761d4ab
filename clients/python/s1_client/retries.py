"""When to send a call again: only if the server has said when, and only within the deadline."""

import random
import time
from typing import Any

import grpc

_PATIENCE_SECONDS = 10  # How long a call without a deadline goes on trying.
_JITTER = 1.5  # At most, so that calls which were refused together do not come back together.
_random = random.SystemRandom()  # Agents seed the global one, and all alike.


class Attempts:
    """Of one call."""

    def __init__(self, timeout: float | None, may_retry: bool) -> None:
        self._started, self._timeout, self._may_retry = time.monotonic(), timeout, may_retry

    def timeout(self) -> float | None:
        """What is left of it."""
        if self._timeout is None:
            return None
        return max(0, self._timeout - (time.monotonic() - self._started))

    def pause_after(self, error: grpc.RpcError) -> float:
        """Seconds to wait before the next. Raises the error if there is to be none."""
        if not self._may_retry or (delay := _retry_delay(error)) is None:
            raise error
        allowed = _PATIENCE_SECONDS if self._timeout is None else self._timeout
        if (left := self._started + allowed - time.monotonic()) <= delay:
            raise error
        return _random.uniform(delay, min(_JITTER * delay, (delay + left) / 2))


def _retry_delay(error: grpc.RpcError) -> float | None:
    if error.code() not in (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE):
        return None
    # Most programs never get here, and need not wait for these.
    from google.rpc import error_details_pb2, status_pb2

    retry = error_details_pb2.RetryInfo()
    trailers: Any = error.trailing_metadata() or ()
    for key, value in trailers:
        if key == "grpc-status-details-bin":
            for detail in status_pb2.Status.FromString(value).details:
                if detail.Unpack(retry):
                    return retry.retry_delay.ToNanoseconds() / 1e9
    return None
