"""Watch a running server: a live view on a terminal, or one JSON record a line when piped."""

import argparse
import sys

from rich.live import Live

from s1_server.cli import subscribing
from s1_server.cli.connecting import connect
from s1_server.cli.dashboard import Dashboard
from s1_server.cli.terminal import abandon_stdout, as_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subscribing.add_flags(parser)
    parser.add_argument("--json", action="store_true", help="print JSON lines on a terminal too")


def run(parsed: argparse.Namespace) -> int:
    with connect(parsed) as client, subscribing.Subscription(client, parsed) as records:
        if sys.stdout.isatty() and not parsed.json:
            dashboard = Dashboard(parsed.address, client.server_info())
            with Live(dashboard, refresh_per_second=8):
                for record in records:
                    dashboard.add(record)
            return 0
        print(f"Watching {parsed.address}", file=sys.stderr, flush=True)
        try:
            for record in records:
                print(as_json(record, indent=None), flush=True)
        except BrokenPipeError:  # The reader has had enough.
            abandon_stdout()
    return 0
