"""The failures that callers are expected to handle. Each message names its cause."""

from typing import Any


class LoadError(Exception):
    """The server cannot start with these settings or files."""


class CallError(Exception):
    """Ends one call with a message that its client may read."""

    def __init__(self, cause: str = "", retry_seconds: float | None = None) -> None:
        super().__init__(cause)
        self.retry_seconds = retry_seconds  # The client may call again after this long.

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling skips `__init__`, which takes other arguments in a subclass."""
        return Exception.__new__, (type(self), *self.args), vars(self)


class InvalidRequest(CallError):
    def __init__(self, field: str, cause: str) -> None:
        """`field` is a path in the request, or several with commas between them."""
        super().__init__()
        self.fields, self.cause = field.split(", "), cause

    def __str__(self) -> str:
        return f"{', '.join(self.fields)}: {self.cause}"


class OverLimit(InvalidRequest):
    def __init__(self, field: str, amount: str, name: str, limit: int) -> None:
        """`name` is the limit's, in the docs and in `Limits`. Most are also flags."""
        super().__init__(field, f"{amount}; the limit is {limit} ({name})")
        self.name = name


class Overloaded(CallError):
    """The queue is full, or there are too many subscribers."""


class WouldBeLate(Overloaded):
    """The queue would make the call miss its deadline."""


class TooSlow(CallError):
    """The call would miss its deadline even if it had the engine to itself."""


class StepFailed(CallError):
    """A step raised an error. Only the requests in that step are lost."""


class Unavailable(CallError):
    """This server takes no calls now. Another one might."""


class TelemetryOff(CallError):
    """The call wants records that the server was not started to take."""


class TelemetryFailed(CallError):
    """Records that were due will not come. Answers are unaffected."""
