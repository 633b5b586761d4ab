"""Starts `s1 serve` in a child process, so that a benchmark's client does not share its GIL."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from s1_engine.core.settings import Settings
from s1_server.cli.flags import ENV_PREFIX, flags_for
from s1_server.cli.serve import READY_PREFIX
from s1_server.cli.terminal import CommandError


@contextlib.contextmanager
def started_server(settings: Settings, *flags: str) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """Yields the server's address and its process once it is serving. It sees no `S1_` variable."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)}
    # -P keeps the working directory off the import path, as the `s1` script does.
    command = [sys.executable, "-P", "-m", "s1_server", "serve", "--port=0"]
    command += [*flags_for(settings), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        assert process.stdout
        try:
            ready = next((line for line in process.stdout if line.startswith(READY_PREFIX)), None)
            if ready is None:
                raise CommandError(f"the server ended at start-up, with status {process.wait()}")
            yield ready.removeprefix(READY_PREFIX).strip(), process
        finally:
            process.terminate()
