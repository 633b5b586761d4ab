"""The stream of telemetry records that `s1 watch` and `s1 record` read."""

import itertools
import math
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Self

from cyclopts import Parameter

from s1.enums import by_short_name
from s1.v1 import decision_pb2 as pb
from s1_client import Client
from s1_server.cli.flags import INT32, PositiveInt
from s1_server.cli.terminal import STOP_SIGNALS, CommandError

_KINDS = [name for name in by_short_name(pb.RecordKind) if name != "gap"]
_IDLE_SECONDS = 0.5  # A stream that is idle for this long has no record in flight.


@Parameter(name="*", group="Records")
@dataclass(frozen=True, kw_only=True)
class SubscriptionFlags:
    kind: Annotated[tuple[str, ...], Parameter(choices=_KINDS, show_default=False)] = ()
    """A kind of record. It may be repeated. By default, step and decision."""
    layer: Annotated[tuple[int, ...], INT32, Parameter(show_default=False)] = ()
    """A layer to watch, counted from 0. It may be repeated. By default, all layers."""
    rows: Annotated[str, Parameter(choices=by_short_name(pb.Rows))] = "answer"
    """The tokens that hidden_state and layer_stats cover."""
    request_id_prefix: str = ""
    """Watch only the requests whose id starts with this."""
    sample_rate: float = 1.0
    """The fraction of requests to watch."""
    count: PositiveInt | None = None
    """Stop after this many records."""


class Subscription:
    """A context manager that iterates over the chosen records.

    After Ctrl-C or SIGTERM it still yields the records in flight. A second signal does not wait.
    """

    def __init__(self, client: Client, flags: SubscriptionFlags) -> None:
        if (flags.layer or flags.rows != "answer") and set(flags.kind) <= {"step", "decision"}:
            raise CommandError("--layer and --rows need a --kind that is about layers")
        self._count = flags.count
        self._stream = client.stream_records(
            flags.kind,
            layers=flags.layer,
            rows=flags.rows,
            request_id_prefix=flags.request_id_prefix,
            sample_rate=flags.sample_rate,
        )
        self._stopped_at = math.inf
        self._idle_since = 0.0  # This is infinite while the caller is handling a record.

    def __enter__(self) -> Self:
        self._handlers = {number: signal.signal(number, self._stop) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        self._restore_handlers()
        self.close()

    def __iter__(self) -> Iterator[pb.Record]:
        for record in itertools.islice(self._stream, self._count):
            if record.unix_micros / 1e6 > self._stopped_at:
                return
            self._idle_since = math.inf
            yield record
            self._idle_since = time.time()

    def close(self) -> None:
        self._stream.close()

    def _stop(self, *_: object) -> None:
        self._restore_handlers()
        self._stopped_at = time.time()
        threading.Thread(target=self._close_when_idle, daemon=True).start()

    def _close_when_idle(self) -> None:
        while time.time() - max(self._idle_since, self._stopped_at) < _IDLE_SECONDS:
            time.sleep(_IDLE_SECONDS / 10)
        self.close()

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
