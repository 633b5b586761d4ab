"""The stream of telemetry records that `s1 watch` and `s1 record` read, across server restarts."""

import contextlib
import functools
import math
import signal
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Annotated

import grpc
from cyclopts import Parameter

from s1.enums import by_short_name
from s1.v1 import decision_pb2 as pb
from s1_client import Client, RecordStream
from s1_server.cli.background import read_ahead
from s1_server.cli.connection import PROBE_SECONDS, RETRY_SECONDS
from s1_server.cli.flags import INT32, PositiveInt
from s1_server.cli.terminal import HANGUP, STOP_SIGNALS, CommandError, describe_error, report

_KINDS = [name for name in by_short_name(pb.RecordKind) if name != "gap"]
_NOT_BY_LAYER = {"step", "decision", "request"}
_READ_AHEAD = 16  # Handing over one record at a time would wake a thread for each.
_IDLE_SECONDS = 0.5  # A stream that is idle for this long has no record in flight.
_TICK_SECONDS = 0.05
_LASTING_REFUSALS = (
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.UNAUTHENTICATED,
)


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
    """Stop after this many of the server's records."""


@contextlib.contextmanager
def subscribe(client: Client, flags: SubscriptionFlags) -> Iterator[Iterator[pb.Record | None]]:
    """Gives the chosen records, with None at each tick while there are none.

    When a stream ends, it subscribes again. Once that wait is over, however it ends, there is a gap
    whose time is the last moment up to which the old stream is known to be complete.
    """
    if (flags.layer or flags.rows != "answer") and _NOT_BY_LAYER.issuperset(flags.kind):
        raise CommandError("--layer and --rows need a --kind that is about layers")
    subscription = _Subscription(client, flags)
    with contextlib.ExitStack() as handlers:
        for number in STOP_SIGNALS:
            previous = signal.signal(number, functools.partial(subscription.stop, handlers.close))
            handlers.callback(signal.signal, number, previous)
        yield subscription.records()


class _Subscription:
    """Raises at once if the first attempt to subscribe fails, since the address may be wrong."""

    def __init__(self, client: Client, flags: SubscriptionFlags) -> None:
        self._client, self._flags = client, flags
        self._num_left = flags.count or math.inf
        self._stopped_at, self._is_hurried = math.inf, False
        self._stream: RecordStream | None = self._open()
        self._complete_until = _now_micros()

    def stop(self, restore_handlers: Callable[[], None], number: int, _: object) -> None:
        """The first signal waits for the records in flight, and the second does not.

        Both let the caller finish its file. A third has its usual effect, in case that is stuck.
        """
        if self._stopped_at == math.inf:
            self._stopped_at = time.time()
        elif number != HANGUP:
            self._is_hurried = True
            restore_handlers()

    def records(self) -> Iterator[pb.Record | None]:
        while self._stream and (cause := (yield from self._read(self._stream))):
            report(f"The stream ended ({cause}); waiting for the server")
            gap = pb.Record(kind=pb.RECORD_KIND_GAP, unix_micros=self._complete_until)
            gap.gap.reasons.append(pb.GAP_REASON_DISCONNECTED)
            try:
                self._stream = yield from self._reconnect()
            except grpc.RpcError:
                yield gap
                raise
            self._complete_until = _now_micros()
            yield gap

    def _read(self, stream: RecordStream) -> Generator[pb.Record | None, None, str | None]:
        """Returns why the stream ended, or None if it was a signal or the count that ended it."""
        idle_since = 0.0
        try:
            for record in read_ahead(stream, _READ_AHEAD, _TICK_SECONDS):
                if self._is_hurried or (record and record.unix_micros / 1e6 > self._stopped_at):
                    return None
                if not record and time.time() - max(idle_since, self._stopped_at) > _IDLE_SECONDS:
                    self._client.server_info(timeout=PROBE_SECONDS)  # A dead link is idle too.
                    return None
                yield record
                if record:
                    idle_since, self._complete_until = time.time(), record.unix_micros
                    self._num_left -= 1
                    if not self._num_left:
                        return None
        except grpc.RpcError as error:
            return describe_error(error)
        if self._stopped_at < math.inf:
            return None
        self._complete_until = _now_micros()
        return "the server is stopping"

    def _reconnect(self) -> Generator[None, None, RecordStream | None]:
        """Returns None after a signal. An attempt may block, so another thread makes them."""
        for stream in read_ahead(self._attempts(), 1, _TICK_SECONDS):
            if self._stopped_at < math.inf:
                break
            if stream:
                report("Subscribed again")
                return stream
            yield None
        return None

    def _attempts(self) -> Iterator[RecordStream]:
        """Yields one stream, once the server accepts."""
        while True:
            time.sleep(RETRY_SECONDS)
            try:
                yield self._open()
                return
            except grpc.RpcError as error:
                if error.code() in _LASTING_REFUSALS:
                    raise

    def _open(self) -> RecordStream:
        flags = self._flags
        return self._client.stream_records(
            flags.kind,
            layers=flags.layer,
            rows=flags.rows,
            request_id_prefix=flags.request_id_prefix,
            sample_rate=flags.sample_rate,
        )


def _now_micros() -> int:
    return time.time_ns() // 1000
