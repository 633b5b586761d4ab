"""`s1 serve` in a process of its own, so that a client's work does not share its interpreter."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from s1_engine.core.settings import Settings
from s1_server.cli.flags import flags_for
from s1_server.cli.serve import READY_PREFIX
from s1_server.cli.terminal import CommandError
from s1_server.cli.token_lists import PREDICT_VARIABLE, WATCH_VARIABLE


@contextlib.contextmanager
def server_process(settings: Settings) -> Iterator[str]:
    """Gives the server's address once it is SERVING."""
    with started_server(settings) as (address, _):
        yield address


@contextlib.contextmanager
def started_server(settings: Settings, *flags: str) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """The same, with its process. It is on loopback, and wants no token."""
    own = {k: v for k, v in os.environ.items() if k not in (PREDICT_VARIABLE, WATCH_VARIABLE)}
    # -P keeps the working directory off the import path, as the `s1` script does.
    command = [sys.executable, "-P", "-m", "s1_server", "serve", "--port=0", *flags_for(settings)]
    with subprocess.Popen(
        [*command, *flags], stdout=subprocess.PIPE, text=True, env=own
    ) as process:
        assert process.stdout
        try:
            ready = next((line for line in process.stdout if line.startswith(READY_PREFIX)), None)
            if ready is None:
                raise CommandError(f"the server ended at start-up, with status {process.wait()}")
            yield ready.removeprefix(READY_PREFIX).strip(), process
        finally:
            process.terminate()
