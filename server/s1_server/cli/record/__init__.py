"""`s1 record` stores telemetry records."""

import sys
from pathlib import Path

from s1_server.cli.connection import ConnectionFlags
from s1_server.cli.flags import PositiveInt
from s1_server.cli.record.writer import RollingWriter
from s1_server.cli.subscription import SubscriptionFlags, subscribe
from s1_server.cli.terminal import describe_gap, printable


def run(
    folder: Path,
    /,
    *,
    flags: SubscriptionFlags = SubscriptionFlags(),
    connection: ConnectionFlags = ConnectionFlags(),
    file_seconds: float = 30,
    file_mib: PositiveInt = 64,
) -> None:
    """Write a running server's records to Parquet files, until stopped.

    Args:
        folder: It is created if it is missing, and the files already in it are left alone.
        file_seconds: Finish a file this long after its first record.
        file_mib: Finish a file once it holds this much, before compression.
    """
    with connection.connect() as client, subscribe(client, flags) as records:
        writer, missed = RollingWriter(folder, file_mib << 20, file_seconds), 0
        print(printable(f"Recording {connection.address} to {folder}"), file=sys.stderr, flush=True)
        try:
            for record in records:
                writer.finish_file_if_due()
                if not record:
                    continue
                writer.add(record)
                # Warn of the first gap, and of a lost replica's, which has no count for the total.
                if record.HasField("gap") and not (missed and record.gap.missed):
                    print(describe_gap(record.gap), file=sys.stderr, flush=True)
                missed += record.gap.missed
        finally:
            writer.finish_file()
            written = f"{writer.num_records} records in {writer.num_files} files"
            print(f"Wrote {written}; missed {missed}", file=sys.stderr)
