"""Write a running server's records to Parquet files, until stopped."""

import argparse
import sys
from pathlib import Path

from s1_server.cli import flags, subscribing
from s1_server.cli.connecting import connect
from s1_server.cli.terminal import explain_gap, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="made if missing; files in it are left alone")
    subscribing.add_flags(parser)
    parser.add_argument(
        "--file-seconds",
        type=flags.positive_float,
        default=30,
        metavar="SECONDS",
        help="finish a file this long after its first record (default: %(default)s)",
    )
    parser.add_argument(
        "--file-mib",
        type=flags.positive_int,
        default=64,
        metavar="N",
        help="or once it holds this much, before compression (default: %(default)s)",
    )


def run(parsed: argparse.Namespace) -> int:
    from s1_server.cli.parquet_files import RollingFiles

    folder, missed = printable(str(parsed.folder)), 0
    with connect(parsed) as client, subscribing.Subscription(client, parsed) as records:
        files = RollingFiles(
            parsed.folder, parsed.file_mib << 20, parsed.file_seconds, records.close
        )
        print(f"Recording {parsed.address} to {folder}", file=sys.stderr, flush=True)
        try:
            for record in records:
                files.add(record)
                is_uncounted = not record.gap.missed  # A lost replica's, which no total shows.
                if record.HasField("gap") and (is_uncounted or not missed):
                    print(explain_gap(record.gap), file=sys.stderr, flush=True)
                missed += record.gap.missed
        finally:
            files.close()
            print(
                f"Wrote {files.num_records} records in {files.num_files} files; missed {missed}",
                file=sys.stderr,
            )
    return 0
