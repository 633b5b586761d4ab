"""The few padded shapes that steps run in, eagerly and in graphs alike."""

from s1_kernels.tables import PAGE, READERS

STEP_ROWS = 4096  # What a short request may have to wait for. Larger steps are little faster.
# For a long sparse job, which has more to launch and less to run. Such a step takes about as long
# as a dense one late in the longest prompt.
MAX_STEP_ROWS = 8192
# In a step. Each may be watched by itself. Also the number of answer rows, so it is a bucket.
MAX_SEGMENTS = READERS
SEGMENTS_IN_A_PROMPT = 3  # Each can end in a partial page.
_ROWS_PER_SEGMENT = 16  # No question is shorter, so rows decide the bucket in practice.


def bucket(rows: int) -> int:
    """`rows` rounded up: by less than a page when small, by an eighth at most from 1,024 on."""
    stride = PAGE if rows <= 512 else 2 * PAGE if rows <= 2048 else 4 * PAGE
    return max(1, -(-rows // stride)) * stride


def buckets_through(rows: int) -> list[int]:
    """Every bucket that up to `rows` rows can fall in, largest first."""
    return sorted({bucket(n) for n in (*range(1, rows, PAGE), rows)}, reverse=True)


def step_bucket(rows: int, segments: int) -> int:
    return bucket(max(rows, segments * _ROWS_PER_SEGMENT))


def max_segments(rows: int) -> int:
    return min(MAX_SEGMENTS, rows // _ROWS_PER_SEGMENT)


def max_chunks(rows: int) -> int:
    """Each segment can end in a partial chunk."""
    return rows // PAGE + max_segments(rows)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
