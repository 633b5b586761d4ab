import pytest

from support import checkpoints


@pytest.fixture
def copied(tiny, tmp_path):
    """Settings for a copy of the checkpoint that a test may damage."""
    return checkpoints.copy(tiny, tmp_path)
