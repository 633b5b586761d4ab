"""How often sparse attention gives dense attention's answer, and how far the probabilities move.

Takes the settings of `s1 serve`.
Each tree is a table of orders with form fields scattered through it. A question asks for one
field's value, so its answer lies on one page.
"""

import dataclasses
import itertools
import random
import statistics
import sys
from collections import defaultdict
from typing import Annotated

from cyclopts import Parameter
from tqdm import trange

from s1_client import Answer, Client, Option, Question
from s1_engine import Settings
from s1_server import LocalServer
from s1_server.cli.command import run_command
from s1_server.cli.flags import PositiveInt, SettingsFlags
from s1_server.cli.terminal import print_table

FIELDS = {
    "Town": "London Paris Berlin Madrid Oslo Vienna",
    "First name": "Alice Robert Maria Kevin Sophie Daniel",
    "Colour": "red green purple yellow orange black",
    "Pet": "dog rabbit parrot hamster turtle horse",
    "Delivery day": "Monday Tuesday Wednesday Thursday Friday Sunday",
    "Language": "French German Spanish Italian Japanese Polish",
    "Fruit": "apple banana cherry mango lemon peach",
    "Sport": "tennis football swimming cycling hockey golf",
    "Instrument": "piano guitar violin drums flute trumpet",
    "Job": "teacher nurse farmer pilot lawyer plumber",
    "Month": "January March April July October December",
    "Drink": "coffee tea juice milk water cocoa",
}
GOODS = ["lamp", "chair", "towel", "candle", "bowl", "frame", "clock", "plate", "rug", "kettle"]
STATUSES = ["Shipped", "Packed", "Delayed"]
WORDINGS = ('What is the value of the textbox "{0}"?', "Which {1} is mentioned in the text?")
NUM_OPTIONS = 4
BOTH = (True, False)
SCORERS = ("mean_key", "quest")


def make_screen(seed: int, num_orders: int) -> tuple[str, str, list[Question], list[str]]:
    """A tree, the same without its fields, questions about its fields, and the right answers."""
    draw = random.Random(seed)
    orders = [
        f'row {n}: link "#{draw.randrange(1000, 10_000)}", cell "{draw.choice(GOODS)}", '
        f'cell "{draw.choice(STATUSES)}", button "Open"'
        for n in range(num_orders)
    ]
    lines, questions, values = list(orders), [], []
    for name, words in FIELDS.items():
        labels = draw.sample(words.split(), NUM_OPTIONS)
        value = labels[0]
        lines.insert(draw.randrange(len(lines)), f'textbox "{name}" value="{value}"')
        for wording in WORDINGS:
            goal, options = wording.format(name, name.lower()), draw.sample(labels, NUM_OPTIONS)
            questions.append(Question(id=goal, goal=goal, options=[Option(id=o) for o in options]))
            values.append(value)
    return "\n".join(lines), "\n".join(orders), questions, values


def moved(a: Answer, b: Answer) -> float:
    """The largest change in any option's probability."""
    return max(abs(a.probabilities[option] - b.probabilities[option]) for option in a.probabilities)


def main(
    *,
    trees: PositiveInt = 5,
    orders: PositiveInt = 125,
    budgets: Annotated[tuple[int, ...], Parameter(consume_multiple=1)] = (8, 16, 32),
    settings: SettingsFlags = Settings(),
) -> None:
    """Compare sparse attention's answers with dense attention's.

    Args:
        orders: The rows in a tree.
    """
    settings = dataclasses.replace(settings, modality=settings.modality or "text")
    answers: dict[tuple[str, str], list[Answer]] = defaultdict(list)
    right, tokens = [], []
    with LocalServer(settings) as server, Client(server.address) as client:
        for seed in trange(trees, unit=" trees"):
            text, without_fields, questions, values = make_screen(seed, orders)
            dense = client.predict(questions, text=text)
            right += values
            tokens.append(dense.usage.prompt_tokens // len(questions))
            answers["dense", ""] += dense.answers
            for is_dense, budget, scorer in itertools.product(BOTH, budgets, SCORERS):
                sparsity = {"page_budget": budget, "page_scorer": scorer}
                sparse = client.predict(questions, text=text, dense_questions=is_dense, **sparsity)
                way = scorer if is_dense else f"{scorer}, sparse questions"
                answers[way, str(budget)] += sparse.answers
            blind = client.predict(questions, text=without_fields)
            answers["dense, fields removed", ""] += blind.answers
        info = client.server_info()

    print(f"{dense.model}, {info.dtype}, {info.device_name}")
    print(f"{len(right)} questions, prompts of {min(tokens)} to {max(tokens)} tokens")
    rows = []
    for way, given in answers.items():
        pairs = list(zip(given, answers["dense", ""], strict=True))
        moves = [moved(*pair) for pair in pairs]
        agreement = statistics.mean(a.choice == b.choice for a, b in pairs)
        accuracy = statistics.mean(a.choice == b for a, b in zip(given, right, strict=True))
        figures = f"{agreement:.0%}", f"{statistics.mean(moves):.3f}", f"{max(moves):.3f}"
        rows.append((*way, *figures, f"{accuracy:.0%}"))
    print_table(("attention", "budget", "same choice", "mean move", "largest move", "right"), rows)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv))
