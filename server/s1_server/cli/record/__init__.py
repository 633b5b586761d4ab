"""`s1 record` stores telemetry records."""

import dataclasses
from pathlib import Path

from s1_server.cli.connection import ConnectionFlags
from s1_server.cli.flags import PositiveInt
from s1_server.cli.record.writer import RollingWriter
from s1_server.cli.subscription import SubscriptionFlags, subscribe
from s1_server.cli.terminal import describe_gap, report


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
    if "request" in flags.kind:  # Without its decision, a request could not be replayed.
        flags = dataclasses.replace(flags, kind=(*flags.kind, "decision"))
    with connection.connect() as client, subscribe(client, flags) as records:
        writer = RollingWriter(folder, file_mib << 20, file_seconds)
        missed = num_uncounted_gaps = 0
        report(f"Recording {connection.address} to {folder}")
        try:
            for record in records:
                if record and record.HasField("gap"):
                    # Warn of the first gap, and of each that has no count for the total.
                    if not (missed and record.gap.missed):
                        report(describe_gap(record.gap))
                    missed += record.gap.missed
                    num_uncounted_gaps += not record.gap.missed
                if record:
                    writer.add(record)
                writer.finish_file_if_due()
        finally:
            try:
                writer.finish_file()
            finally:
                report(_summary(writer, missed, num_uncounted_gaps))


def _summary(writer: RollingWriter, missed: int, num_uncounted_gaps: int) -> str:
    """Says "missed 0" only if nothing was lost."""
    losses = {
        f"{missed}": missed,
        f"an unknown number in {num_uncounted_gaps} gaps": num_uncounted_gaps,
        f"{writer.num_unwritten} that could not be written": writer.num_unwritten,
    }
    lost = ", and ".join(text for text, count in losses.items() if count) or "0"
    return f"Wrote {writer.num_records} records in {writer.num_files} files; missed {lost}"
