"""The indexer on a GPU at the 4B's shape in bf16: scoring beside a copy, and sparse beside dense.

It needs no weights. Times are medians from CUDA events, after a warm-up.
"""

import functools
from collections.abc import Callable

import torch
from gpu_timing import DEVICE, graphed, medians_ms, randn

from s1.enums import by_short_name
from s1.v1.decision_pb2 import PageScorer
from s1_engine.core.messages import Sparsity
from s1_engine.runner.packing import pack
from s1_engine.runner.sparse_attention import PageChooser
from s1_engine.runner.staging import to_device
from s1_engine.scheduler import shapes
from s1_engine.scheduler.cache_manager import CacheManager
from s1_engine.scheduler.segments import Segment
from s1_engine.scheduler.step_builder import steps_for
from s1_kernels import mm_bpr, ops
from s1_kernels.tables import PAGE, StepTables
from s1_server.cli.terminal import print_table

HEADS, KV_HEADS, DIM, LAYERS = 16, 4, 256, 8
PREAMBLE_TOKENS = 78
SCORED_KEYS, ATTENDED_TOKENS, ONE_PAGE_IN = 65_536, 32_768, 8
LAUNCHES = 20
POOLS = 4  # Taken in turn, so that none is read from the card's cache.


def time_scoring() -> None:
    pools, spare = randn(POOLS, KV_HEADS * SCORED_KEYS, DIM), randn(KV_HEADS * SCORED_KEYS, DIM)
    launches: dict[object, Callable[[torch.Tensor], object]] = {"copy": spare.copy_}

    def scoring(keys_a_page: int, group: int) -> Callable[[torch.Tensor], object]:
        num_pages, queries = len(spare) // keys_a_page, randn(KV_HEADS, group, DIM)
        indices = torch.randperm(num_pages, device=DEVICE, dtype=torch.int32)
        offsets = torch.arange(KV_HEADS + 1, device=DEVICE) * (num_pages // KV_HEADS)
        out = torch.empty(num_pages, keys_a_page, group, device=DEVICE)
        return lambda pool: mm_bpr(
            queries, pool.view(num_pages, keys_a_page, DIM), indices, offsets, out=out
        )

    launches |= {(keys, group): scoring(keys, group) for keys in (PAGE, 1) for group in range(4, 9)}
    replays = {
        name: graphed([functools.partial(launch, pools[n % POOLS]) for n in range(LAUNCHES)])
        for name, launch in launches.items()
    }
    micros = {name: 1000 * ms / LAUNCHES for name, ms in medians_ms(replays, 30).items()}
    copy_rate = 2 * spare.nbytes / micros.pop("copy") / 1000  # Read and written.
    print(f"mm_bpr over {SCORED_KEYS} keys of each KV head. A copy moves {copy_rate:.0f} GB/s.")
    rows = []
    for (keys, group), taken in micros.items():
        rate, beside_8 = spare.nbytes / taken / 1000, taken / micros[keys, 8]
        figures = f"{taken:.1f}", f"{rate:.0f}", f"{rate / copy_rate:.0%}", f"{beside_8:.3f}"
        rows.append((str(keys), str(group), *figures))
    print_table(("keys a page", "group", "µs", "keys, GB/s", "of a copy", "over group 8"), rows)


def time_attention() -> None:
    """Every step of one long state, with all that a sparse step adds on the host and the card."""
    num_pages = shapes.pages_for(ATTENDED_TOKENS) + shapes.pages_for(PREAMBLE_TOKENS)
    keys, values = randn(2, num_pages, KV_HEADS, PAGE, DIM)
    summaries = randn(num_pages, KV_HEADS, 2 * DIM)
    q, gate = randn(2, shapes.MAX_STEP_ROWS, HEADS, DIM)
    preamble = Segment([0] * PREAMBLE_TOKENS)
    first_pages = shapes.pages_for(PREAMBLE_TOKENS)
    list(steps_for([preamble], CacheManager(range(first_pages), [1])))
    state, steps = Segment([0] * ATTENDED_TOKENS, preamble), []
    for step in steps_for([state], CacheManager(range(first_pages, num_pages), [2, 3])):
        packed = pack(step, shapes.MAX_STEP_ROWS, max_reads=PAGE, spatial=False)
        steps.append((step, packed, StepTables(*to_device(packed[-3:], DEVICE))))

    def attend(scorer: PageScorer | None) -> None:
        state.sparsity = scorer and Sparsity(ATTENDED_TOKENS // PAGE // ONE_PAGE_IN, scorer, False)
        for step, packed, tables in steps:
            chooser = scorer and PageChooser(step, packed, tables, KV_HEADS)
            for layer in range(LAYERS):
                chosen = chooser.choose(layer, q, keys, summaries) if chooser else tables
                ops.paged_attention(q, gate, keys, values, chosen)

    ways = {"dense": None} | by_short_name(PageScorer)
    times = medians_ms({way: functools.partial(attend, ways[way]) for way in ways}, 10)
    print(f"Attention over {ATTENDED_TOKENS} tokens, with one page in {ONE_PAGE_IN} kept")
    print_table(
        ("attention", "ms a layer", "speed-up"),
        ((way, f"{ms / LAYERS:.2f}", f"{times['dense'] / ms:.2f}x") for way, ms in times.items()),
    )


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    time_scoring()
    time_attention()
