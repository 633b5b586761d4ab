"""`s1 watch` and `s1 record` as processes."""

import contextlib
import subprocess
import sys
from subprocess import DEVNULL, PIPE

from s1_client import Client
from support.waiting import until


@contextlib.contextmanager
def s1(command, address, *arguments, stdout=PIPE, stderr=PIPE, wrapper=()):
    """Gives the process once it has subscribed."""
    line = [*wrapper, sys.executable, "-P", "-m", "s1_server", command, f"--address={address}"]
    options = {"stdin": DEVNULL, "stdout": stdout, "stderr": stderr, "text": True}
    with Client(address) as client:
        until(lambda: client.server_info().telemetry.subscribers == 0)
        with subprocess.Popen([*line, *arguments], **options) as process:
            try:
                if stdout == stderr == PIPE:
                    assert address in process.stderr.readline()
                until(lambda: client.server_info().telemetry.subscribers)
                client.close()
                yield process
            finally:
                process.kill()
