"""Predict on long trees, at a client: dense, and with one page in eight kept by each scorer.

Takes the settings of `s1 serve`: python benchmarks/long_trees.py --random-weights
"""

import dataclasses
import itertools
import statistics
import sys
import time
from collections import defaultdict
from typing import Annotated

from cyclopts import Parameter

from s1.v1.decision_pb2 import PredictRequest
from s1_client import Client
from s1_engine import Settings
from s1_kernels.tables import PAGE
from s1_server import cases
from s1_server.cli.command import run_command
from s1_server.cli.flags import SettingsFlags
from s1_server.cli.process import started_server
from s1_server.cli.terminal import print_table

ONE_PAGE_IN = 8
LENGTHS = (8192, 16_384, 32_768, 65_536)
ROUNDS = 5  # After one that warms up.


def tree_of(client: Client, tokens: int) -> PredictRequest:
    """The longest bundled tree, repeated or cut to a prompt of about that many tokens."""
    case = cases.load()["text-15446"]
    whole = client.predict(case.questions, text=case.text).usage.prompt_tokens
    length = int(0.997 * len(case.text) * tokens / whole)
    text = "\n".join([case.text] * (1 + tokens // whole))[:length]
    return PredictRequest(text=text, questions=case.questions)


def main(
    *,
    lengths: Annotated[tuple[int, ...], Parameter("--tokens", consume_multiple=1)] = LENGTHS,
    settings: SettingsFlags = Settings(),
) -> None:
    settings = dataclasses.replace(settings, modality=settings.modality or "text")
    rows, numbers = [], itertools.count()
    with started_server(settings) as (address, _), Client(address) as client:
        for tokens in lengths:
            case, budget = tree_of(client, tokens), tokens // PAGE // ONE_PAGE_IN
            ways = {
                "dense": {},
                "mean_key": {"page_budget": budget, "page_scorer": "mean_key"},
                "quest": {"page_budget": budget, "page_scorer": "quest"},
                "mean_key, sparse questions": {"page_budget": budget, "dense_questions": False},
            }
            samples = defaultdict(list)
            for _, (way, fields) in itertools.product(range(1 + ROUNDS), ways.items()):
                text = cases.variant(case, next(numbers)).text
                started = time.perf_counter()
                response = client.predict(case.questions, text=text, **fields)
                samples[way].append(1000 * (time.perf_counter() - started))
                assert response.HasField("sparse_attention") == bool(fields)
            dense, *sparse = (statistics.median(times[1:]) for times in samples.values())
            cells = (f"{ms:.0f} ({dense / ms:.2f}x)" for ms in sparse)
            rows.append((str(response.usage.prompt_tokens), str(budget), f"{dense:.0f}", *cells))
        info = client.server_info()
    print(f"{response.model}, {info.dtype}, {info.device_name}; median milliseconds")
    print_table(("prompt tokens", "budget", *ways), rows)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv))
