"""The failures that callers are expected to handle. Each message names its cause."""


class LoadError(Exception):
    """The server cannot start with these settings or files."""


class InvalidRequest(Exception):
    def __init__(self, field: str, cause: str) -> None:
        super().__init__(f"{field}: {cause}")


class Overloaded(Exception):
    """The queue is full."""


class TelemetryOff(Exception):
    def __init__(self) -> None:
        super().__init__("this server was started with --no-telemetry")


class TelemetryFailed(Exception):
    """Records that were due will not come. Answers are unaffected."""
