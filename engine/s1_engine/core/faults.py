"""Reports unexpected exceptions without revealing what any client sent.

An exception's message can quote its data, as a `KeyError` does its key, and both the log and the
other requests of a step would get it.
"""

import logging
import traceback

from s1_engine.core.errors import CallError

# Their messages come from torch, CUDA or the interpreter, and speak of shapes and sizes.
_QUOTABLE = (ArithmeticError, MemoryError, RuntimeError)
_MAX_CHARACTERS = 500  # gRPC's clients refuse a status of a few KiB.


def summary(error: BaseException) -> str:
    """Describes the root cause of `error` in one line."""
    cause = causes(error)[-1]
    message = str(cause).partition("\n")[0] if isinstance(cause, _QUOTABLE) else ""
    return ": ".join(filter(None, [type(cause).__name__, message[:_MAX_CHARACTERS]]))


def log_fault(logger: logging.Logger, what: str, error: BaseException) -> None:
    """Logs the traceback as text, since a retained log record would keep its tensors alive."""
    frames = (line for cause in causes(error) for line in traceback.format_tb(cause.__traceback__))
    logger.error("%s: %s\n%s", what, summary(error), "".join(frames).rstrip())


def for_client(logger: logging.Logger, error: Exception) -> CallError:
    """Returns the error that the call should end with, and logs it if it was unexpected."""
    if not isinstance(error, CallError):
        log_fault(logger, "a request failed", error)
        return CallError(summary(error))
    # Its frames hold the request, in cycles that only a full collection would free.
    error.__traceback__ = error.__cause__ = error.__context__ = None
    return error


def causes(error: BaseException) -> list[BaseException]:
    return [error, *causes(error.__cause__)] if error.__cause__ else [error]
