"""What the commands print. Users' text is shown as text, never as markup or control codes."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from s1.v1.decision_pb2 import PredictResponse, Question

_BAR_WIDTH = 20


class CommandError(Exception):
    """Ends a command with a one-line message."""


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # A file has no edge to wrap at.
    console.print(table)


def print_answers(questions: Sequence[Question], response: PredictResponse) -> None:
    for question, answer in zip(questions, response.answers, strict=True):
        print(f"{printable(question.goal or question.id)}  (confidence {answer.confidence:.2f})")
        for option in question.options:
            probability = answer.probabilities[option.id]
            mark = ">" if option.id == answer.choice else " "
            bar = "#" * round(probability * _BAR_WIDTH)
            label = printable(option.label or option.id)
            print(f"  {mark} {probability:6.1%} {bar:{_BAR_WIDTH}} {label}")
        print()
    usage = response.usage
    print(
        f"{printable(response.model)} computed {usage.computed_tokens} of "
        f"{usage.prompt_tokens} prompt tokens in {response.timing.total_ms:.1f} ms"
    )
