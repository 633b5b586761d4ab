"""What `s1 watch` and `s1 record` share: the flags that choose records, and stopping cleanly."""

import argparse
import contextlib
import signal
import threading
from collections.abc import Iterator

from s1.v1 import decision_pb2 as pb
from s1_client import Client, RecordStream
from s1_client.clients import DEFAULT_ADDRESS
from s1_client.enums import by_short_name
from s1_server.commands import flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--address", default=DEFAULT_ADDRESS, help="default: %(default)s")
    parser.add_argument(
        "--kind",
        action="append",
        default=[],
        choices=[name for name in by_short_name(pb.RecordKind) if name != "gap"],
        help="may be repeated (default: step and decision)",
    )
    parser.add_argument(
        "--layer",
        action="append",
        default=[],
        type=_layer,
        metavar="N",
        help="from 0; may be repeated (default: all)",
    )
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


@contextlib.contextmanager
def subscribed(client: Client, parsed: argparse.Namespace) -> Iterator[RecordStream]:
    """Ctrl-C and SIGTERM end the stream, so that no record is left half handled."""
    stream = client.stream_records(
        parsed.kind,
        layers=parsed.layer,
        rows=parsed.rows,
        request_id_prefix=parsed.request_id_prefix,
        sample_rate=parsed.sample_rate,
    )

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def stop(*_: object) -> None:
        restore()  # A second signal does not wait.
        threading.Thread(target=stream.close).start()  # This thread may be inside gRPC.

    handlers = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with stream:
            yield stream
    finally:
        restore()


def _layer(text: str) -> int:
    if not text.isdecimal() or int(text) >= 1 << 31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a layer's number")
    return int(text)
