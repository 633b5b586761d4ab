"""Programs from outside the project that some tests run."""

import os
import shutil
import subprocess

import pytest


def needs_programs(*names):
    """A mark that skips if one is missing, except in CI, where the test then fails."""
    return _needs(" and ".join(name for name in names if not shutil.which(name)))


def needs_node_with_zstd():
    probe = ["node", "--eval", "process.exit(zlib.zstdCompress ? 0 : 1)"]
    is_present = shutil.which("npm") and subprocess.run(probe).returncode == 0
    return _needs("" if is_present else "Node 22.15 or later")


def _needs(missing):
    return pytest.mark.skipif(bool(missing) and "CI" not in os.environ, reason=f"needs {missing}")
