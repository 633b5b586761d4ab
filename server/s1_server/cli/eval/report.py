"""Writes an evaluation as one HTML page that needs no other file, and runs no script.

Users' text goes through the template, which escapes it. None is drawn in a chart.
"""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from s1_server.cli.eval import wording
from s1_server.cli.eval.asking import Outcome
from s1_server.cli.eval.metrics import Automation, Bin, coverage_curve
from s1_server.cli.eval.results import Evaluation
from s1_server.cli.eval.worst import WorstMistakes
from s1_server.cli.terminal import printable

_STYLE = {"axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


def write_report(
    path: Path,
    source: Path,
    noun: str,
    evaluation: Evaluation,
    outcomes: Mapping[str, Sequence[Outcome]],
    worst: WorstMistakes,
) -> None:
    """`noun` is what the source's examples are numbered by: "row" or "line"."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, finalize=_visible, trim_blocks=True)
    page = pages.get_template("report.html").render(
        title=source.name,
        noun=noun,
        evaluation=evaluation,
        wording=wording,
        worst=worst.by_question,
        data_url=_data_url,
        reliability=lambda bins: _chart(_draw_reliability, bins),
        coverage=lambda name, own: _chart(
            _draw_coverage, outcomes[name], own.automation, evaluation.precision
        ),
    )
    path.write_text(page, "utf-8")


def _visible(value: object) -> object:
    """Spells out control characters, such as those that would turn the text around."""
    if hasattr(value, "__html__"):  # It is a macro's output, and so already escaped.
        return value
    return "\n".join(map(printable, str(value).expandtabs(4).split("\n")))


def _data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _chart(draw: Callable[..., None], *arguments: Any) -> str:
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure((4.2, 3.4), layout="constrained")
        axes = figure.subplots()
        draw(axes, *arguments)
        axes.set(xlim=(0, 1.02), ylim=(0, 1.04))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return _data_url("image/svg+xml", file.getvalue())


def _draw_reliability(axes: Axes, bins: list[Bin]) -> None:
    axes.plot([0, 1], [0, 1], ":", color="gray")
    axes.plot([b.probability for b in bins], [b.accuracy for b in bins], "o-", clip_on=False)
    for each in bins:
        place = each.probability, each.accuracy
        axes.annotate(f"{each.rows}", place, (6, -7), textcoords="offset points", size=7)
    axes.set(xlabel="top probability, with each bin's rows", ylabel="accuracy")


def _draw_coverage(
    axes: Axes, outcomes: Sequence[Outcome], chosen: Automation | None, precision: float
) -> None:
    _, rows, right = coverage_curve(outcomes)
    axes.axhline(precision, linestyle=":", color="gray")
    axes.plot(rows / len(outcomes), right / rows, marker="." if len(rows) < 100 else "")
    if chosen:
        axes.plot(chosen.coverage, chosen.precision, "o", clip_on=False)
    axes.set(xlabel="share automated, most confident first", ylabel="accuracy of those")
