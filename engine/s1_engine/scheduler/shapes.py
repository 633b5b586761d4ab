"""The few padded shapes that steps run in, eagerly and in graphs alike."""

from s1_kernels.tables import PAGE
from s1_kernels.taps import READERS

# A short request may have to wait for one step of this many rows. Larger steps are little faster.
STEP_ROWS = 4096
# A sparse chunked prefill has more to launch and less to run, so its steps are larger. One takes
# about as long as a dense step late in the longest prompt.
MAX_STEP_ROWS = 8192
# Each segment of a step may be watched by itself. There is room for 64 questions and their states.
MAX_SEGMENTS = READERS
SEGMENTS_IN_A_PROMPT = 3  # Each can end in a partial page.
_ROWS_PER_SEGMENT = 16  # A bucket's tables have room for one segment in this many rows.
# Each bucket is a graph to capture at start-up. Up to 128, a step's time hardly depends on its
# rows. From 256 on it follows cuBLASLt's tiles: 320 rows take longer than 384, and 448 than 512.
_SMALL_BUCKETS = 64, 128, 160, 192, 224, 256, 288, 304, 384, 432, 512


def bucket(rows: int) -> int:
    """Rounds `rows` up, by an eighth at most from 1,024 on."""
    stride = 128 if rows <= 3072 else 256
    return next((small for small in _SMALL_BUCKETS if rows <= small), -(-rows // stride) * stride)


def buckets_through(rows: int) -> list[int]:
    """Lists every bucket that up to `rows` rows can fall in, largest first."""
    return sorted({bucket(n) for n in (*range(1, rows, _ROWS_PER_SEGMENT), rows)}, reverse=True)


def step_bucket(rows: int, segments: int) -> int:
    return bucket(max(rows, segments * _ROWS_PER_SEGMENT))


def max_segments(rows: int) -> int:
    return min(MAX_SEGMENTS, rows // _ROWS_PER_SEGMENT)


def max_chunks(rows: int) -> int:
    """Each segment can end in a partial chunk."""
    return rows // PAGE + max_segments(rows)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
