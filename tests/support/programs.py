"""Programs from outside the project that some tests run."""

import os
import shutil

import pytest


def needs_programs(*names):
    """A mark that skips if one is missing, except in CI, where the test then fails."""
    missing = [name for name in names if not shutil.which(name)]
    is_skipped = bool(missing) and "CI" not in os.environ
    return pytest.mark.skipif(is_skipped, reason=f"needs {' and '.join(missing)}")
