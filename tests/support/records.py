"""Reading records in tests."""

import contextlib
import itertools
import stat
from pathlib import Path

from s1.enums import short_name
from s1_client import RecordKind
from support.waiting import PATIENCE

ABOUT_LAYERS = ["hidden_state", "layer_stats", "logit_lens"]
EVERYTHING = ["step", "decision", *ABOUT_LAYERS]


def kind(record):
    return short_name(RecordKind, record.kind)


def of_kind(records, name):
    return [record for record in records if kind(record) == name]


@contextlib.contextmanager
def subscribed(client, kinds=(), **filters):
    with client.stream_records(kinds, timeout=5 * PATIENCE, **filters) as stream:
        yield stream


def through_decisions(stream, count=1):
    """A decision is its request's last record."""
    records = []
    while count:
        records.append(next(stream))
        count -= kind(records[-1]) == "decision"
    return records


def through_sequence(stream, last):
    """Until `last` records have either come or been reported missing."""
    records = [next(stream)]
    while records[-1].sequence + (records[-1].gap.missed or 1) <= last:
        records.append(next(stream))
    return records


def assert_numbered(records):
    """Every number from 1 is either a record's or within a gap."""
    counts = (record.gap.missed or 1 for record in records[:-1])
    assert [r.sequence for r in records] == list(itertools.accumulate(counts, initial=1))


def modes_before_renaming(monkeypatch):
    """Gives a list that will hold the mode of each partial file as it is finished."""
    modes, rename = [], Path.rename

    def noting(path, target):
        modes.append(stat.S_IMODE(path.stat().st_mode))
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", noting)
    return modes
