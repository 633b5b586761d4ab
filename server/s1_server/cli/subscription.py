"""The stream of telemetry records that `s1 watch` and `s1 record` read."""

import contextlib
import itertools
import math
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from s1.enums import by_short_name
from s1.v1 import decision_pb2 as pb
from s1_client import Client
from s1_server.cli.background import read_ahead
from s1_server.cli.flags import INT32, PositiveInt
from s1_server.cli.terminal import STOP_SIGNALS, CommandError

_KINDS = [name for name in by_short_name(pb.RecordKind) if name != "gap"]
_READ_AHEAD = 16  # Handing over one record at a time would wake a thread for each.
_IDLE_SECONDS = 0.5  # A stream that is idle for this long has no record in flight.
_TICK_SECONDS = 0.05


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


@contextlib.contextmanager
def subscribe(client: Client, flags: SubscriptionFlags) -> Iterator[Iterator[pb.Record | None]]:
    """Gives the chosen records, with None at each tick while the stream is idle.

    After Ctrl-C or SIGTERM the records in flight still come. A second signal does not wait.
    """
    if (flags.layer or flags.rows != "answer") and set(flags.kind) <= {"step", "decision"}:
        raise CommandError("--layer and --rows need a --kind that is about layers")
    stopped_at = math.inf

    def stop(*_: object) -> None:
        nonlocal stopped_at
        handlers.close()
        stopped_at = time.time()

    def until_stopped() -> Iterator[pb.Record | None]:
        idle_since = 0.0
        for record in read_ahead(itertools.islice(stream, flags.count), _READ_AHEAD, _TICK_SECONDS):
            if record and record.unix_micros / 1e6 > stopped_at:
                return
            if not record and time.time() - max(idle_since, stopped_at) > _IDLE_SECONDS:
                return
            yield record
            if record:
                idle_since = time.time()

    stream = client.stream_records(
        flags.kind,
        layers=flags.layer,
        rows=flags.rows,
        request_id_prefix=flags.request_id_prefix,
        sample_rate=flags.sample_rate,
    )
    with stream, contextlib.ExitStack() as handlers:
        for number in STOP_SIGNALS:
            handlers.callback(signal.signal, number, signal.signal(number, stop))
        yield until_stopped()
