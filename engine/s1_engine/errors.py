"""The failures that callers are expected to handle. Each message names its cause."""


class LoadError(Exception):
    """The server cannot start with these settings or files."""


class InvalidRequest(Exception):
    def __init__(self, field: str, cause: str) -> None:
        """`field` is a path in the request, or several with commas between them."""
        super().__init__(f"{field}: {cause}")
        self.fields, self.cause = field.split(", "), cause


class OverLimit(InvalidRequest):
    def __init__(self, field: str, amount: str, name: str, limit: int) -> None:
        """`name` is the limit's in `Limits`, which is also its flag's."""
        super().__init__(field, f"{amount}; the limit is {limit} ({name})")
        self.name = name


class Overloaded(Exception):
    def __init__(self, cause: str, retry_seconds: float | None) -> None:
        """`retry_seconds` is None if nothing tells when there will be room."""
        super().__init__(cause)
        self.retry_seconds = retry_seconds


class StepFailed(Exception):
    """Only the requests in that step are lost."""


class Unavailable(Exception):
    """This server takes no calls now. Another one might."""


class TelemetryOff(Exception):
    def __init__(self) -> None:
        super().__init__("this server was started with --no-telemetry")


class TelemetryFailed(Exception):
    """Records that were due will not come. Answers are unaffected."""
