"""What `s1 watch` and `s1 record` share: the flags that choose records, and stopping cleanly."""

import argparse
import itertools
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Self

from s1.v1 import decision_pb2 as pb
from s1_client import Client
from s1_client.enums import by_short_name
from s1_server.cli import connecting, flags
from s1_server.cli.terminal import STOP_SIGNALS, CommandError

_QUIET_SECONDS = 0.5  # With no record for this long, none is on its way.


def add_flags(parser: argparse.ArgumentParser) -> None:
    connecting.add_flags(parser)
    parser.add_argument(
        "--kind",
        action="append",
        default=[],
        choices=[name for name in by_short_name(pb.RecordKind) if name != "gap"],
        help="may be repeated (default: step and decision)",
    )
    flags.add_layer_flag(parser, "a layer to watch")
    parser.add_argument(
        "--rows",
        choices=list(by_short_name(pb.Rows)),
        default="answer",
        help="the tokens that hidden_state and layer_stats cover (default: %(default)s)",
    )
    parser.add_argument(
        "--request-id-prefix",
        type=flags.unicode_text,
        default="",
        metavar="TEXT",
        help="only requests whose id starts so",
    )
    parser.add_argument(
        "--sample-rate",
        type=flags.positive_float,
        default=1.0,
        metavar="RATE",
        help="the share of requests to watch (default: all)",
    )
    parser.add_argument(
        "--count", type=flags.positive_int, metavar="N", help="stop after this many records"
    )


class Subscription:
    """A context manager that iterates over the chosen records.

    After Ctrl-C or SIGTERM it still gives those of earlier steps. A second signal does not wait.
    """

    def __init__(self, client: Client, parsed: argparse.Namespace) -> None:
        if (parsed.layer or parsed.rows != "answer") and set(parsed.kind) <= {"step", "decision"}:
            raise CommandError("--layer and --rows need a --kind that is about layers")
        self._count = parsed.count
        self._stream = client.stream_records(
            parsed.kind,
            layers=parsed.layer,
            rows=parsed.rows,
            request_id_prefix=parsed.request_id_prefix,
            sample_rate=parsed.sample_rate,
        )
        self._stopped_at = math.inf
        self._waiting_since = 0.0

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
            self._waiting_since = math.inf
            yield record
            self._waiting_since = time.time()

    def close(self) -> None:
        self._stream.close()

    def _stop(self, *_: object) -> None:
        self._restore_handlers()
        self._stopped_at = time.time()
        threading.Thread(target=self._close_when_quiet, daemon=True).start()

    def _close_when_quiet(self) -> None:
        while time.time() - max(self._waiting_since, self._stopped_at) < _QUIET_SECONDS:
            time.sleep(_QUIET_SECONDS / 10)
        self.close()

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
