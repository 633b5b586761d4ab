"""Predict on long trees, at a client: dense, and with one page in eight kept by each scorer.

Takes the model flags of `s1 serve`: python benchmarks/long_trees.py --random-weights
"""

import argparse
import itertools
import statistics
import time
from collections import defaultdict

from s1.v1.decision_pb2 import PredictRequest
from s1_client import Client
from s1_kernels.tables import PAGE
from s1_server import cases
from s1_server.cli import flags
from s1_server.cli.process import server_process
from s1_server.cli.terminal import print_table

ONE_PAGE_IN = 8
ROUNDS = 5  # After one that warms up.


def tree_of(client: Client, tokens: int) -> PredictRequest:
    """The longest bundled tree, repeated or cut to a prompt of about that many tokens."""
    case = cases.load()["text-15446"]
    whole = client.predict(case.questions, text=case.text).usage.prompt_tokens
    length = int(0.997 * len(case.text) * tokens / whole)
    text = "\n".join([case.text] * (1 + tokens // whole))[:length]
    return PredictRequest(text=text, questions=case.questions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    lengths = [8192, 16_384, 32_768, 65_536]
    parser.add_argument("--tokens", type=flags.positive_int, nargs="+", default=lengths)
    flags.add_model_flags(parser)
    parser.set_defaults(modality="text")
    parsed = parser.parse_args()
    rows, numbers = [], itertools.count()
    with server_process(flags.settings_from(parsed)) as address, Client(address) as client:
        for tokens in parsed.tokens:
            case, budget = tree_of(client, tokens), tokens // PAGE // ONE_PAGE_IN
            ways = {
                "dense": {},
                "mean_key": {"page_budget": budget, "page_scorer": "mean_key"},
                "quest": {"page_budget": budget, "page_scorer": "quest"},
                "mean_key, dense questions": {"page_budget": budget, "dense_questions": True},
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
    main()
