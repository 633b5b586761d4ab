"""Draws an explanation. Users' text is drawn as text, never as markup."""

import math
import warnings
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image

from s1_server.cli.explain.explanation import CAVEAT, TOP_LINES, Explanation, Line
from s1_server.cli.terminal import shortened

_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_WIDTH_INCHES, _MAIN_INCHES, _STRIP_INCHES = 12, 6.2, 0.8
_LAYERS_PER_STRIP = 15
_SHOWN_OPTIONS = 8
_MAX_SIDE_PIXELS = 1600  # A larger screenshot is scaled down for drawing.
_COLORMAP = "YlOrRd"
_MAX_OPACITY = 0.55


def draw(explanation: Explanation, screen: np.ndarray | list[Line], path: Path) -> None:
    """`screen` is an image's pixels, or a text's top lines."""
    # The default style overrides the user's matplotlibrc, whose `usetex` would run text as LaTeX.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # Such a glyph is drawn as a box.
        figure = Figure((_WIDTH_INCHES, _MAIN_INCHES), 110, layout="constrained")
        main: FigureBase = figure
        if not isinstance(screen, list) and len(explanation.maps) > 1:
            num_strips = math.ceil(len(explanation.maps) / _LAYERS_PER_STRIP)
            heights = [_MAIN_INCHES, _STRIP_INCHES * num_strips]
            figure.set_figheight(sum(heights))
            main, strips = figure.subfigures(2, squeeze=False, height_ratios=heights).flat
            _draw_layers(strips, explanation.maps, screen)
        axes = main.subplot_mosaic([["screen", "bars"], ["screen", "lens"]], width_ratios=[2, 1])
        question = explanation.question
        figure.suptitle(shortened(question.goal or question.id, 110), weight="bold")
        figure.supxlabel(f"{explanation.caption}\n{CAVEAT}", size="small", color="dimgray")
        if isinstance(screen, list):
            _draw_lines(axes["screen"], explanation, screen)
        else:
            _draw_heat_map(axes["screen"], explanation, screen)
        _draw_options(axes["bars"], axes["lens"], explanation)
        figure.savefig(path)


def _draw_heat_map(axes: Axes, explanation: Explanation, pixels: np.ndarray) -> None:
    picture, weights = Image.fromarray(pixels), explanation.attention
    picture.thumbnail((_MAX_SIDE_PIXELS, _MAX_SIDE_PIXELS))
    edges, top = (0, picture.width, picture.height, 0), float(weights.max()) or 1
    axes.imshow(picture.convert("L"), cmap="gray", vmin=0, vmax=255, extent=edges)
    opacity = _MAX_OPACITY * np.sqrt(weights / top)
    heat = axes.imshow(weights, cmap=_COLORMAP, vmin=0, vmax=top, alpha=opacity, extent=edges)
    axes.figure.colorbar(heat, ax=axes, format=PercentFormatter(1), shrink=0.6, pad=0.01)
    axes.set_axis_off()
    axes.set_anchor("C")  # The colour bar would pull a narrow screen, and its title, to the right.
    axes.set_title(f"{_attention_title(explanation)}: {weights.sum():.1%} goes to the screen")


def _draw_layers(strips: FigureBase, maps: dict[int, np.ndarray], pixels: np.ndarray) -> None:
    """Draws each layer on its own scale, because a few tokens often dominate the mean."""
    cells = strips.subplots(math.ceil(len(maps) / _LAYERS_PER_STRIP), _LAYERS_PER_STRIP).ravel()
    for cell in cells:
        cell.set_axis_off()
    for cell, (layer, weights) in zip(cells, maps.items(), strict=False):
        cell.imshow(
            weights, cmap=_COLORMAP, vmin=0, extent=(0, pixels.shape[1], pixels.shape[0], 0)
        )
        cell.set_title(f"layer {layer}", size="x-small", pad=2)


def _draw_lines(axes: Axes, explanation: Explanation, lines: list[Line]) -> None:
    axes.barh(range(len(lines)), [line.share for line in lines], color="navajowhite")
    for row, line in enumerate(lines):
        axes.text(0, row, f" {shortened(line.text, 85)}", va="center", family="monospace", size=9)
    axes.set_yticks(range(len(lines)), [line.name for line in lines])
    axes.set(xlim=(0, None), ylim=(TOP_LINES - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_title(
        f"{_attention_title(explanation)}: {'the top lines' if lines else 'every line is blank'}"
    )


def _draw_options(bars: Axes, lens: Axes, explanation: Explanation) -> None:
    """Draws the likeliest options in request order. Each bar has the colour of its lens curve."""
    options = list(explanation.labels.values())
    final = np.array([explanation.answer.probabilities[id] for id in explanation.labels])
    shown = sorted(np.argsort(-final, kind="stable")[:_SHOWN_OPTIONS].tolist())
    for row, index in enumerate(shown):
        bars.bar_label(bars.barh(row, final[index], 0.7), [f"{final[index]:.0%}"], padding=3)
        lens.plot(explanation.by_layer[:, index])
    labels = [shortened(options[n], 27) for n in shown]
    bars.set_yticks(range(len(shown)), labels)
    bars.set(xlim=(0, 1.15), xticks=[], ylim=(len(shown) - 0.5, -0.5))
    bars.spines["bottom"].set_visible(False)
    others = f", {len(shown)} of {len(options)}" if len(shown) < len(options) else ""
    bars.set_title(f"Probabilities{others}")
    lens.set(title="Through the layers", xlabel="layer", ylim=(-0.02, 1.02))
    lens.xaxis.set_major_locator(MaxNLocator(integer=True))
    lens.yaxis.set_major_formatter(PercentFormatter(1))


def _attention_title(explanation: Explanation) -> str:
    first, *others = explanation.maps
    layers = f"over {1 + len(others)} layers" if others else f"in layer {first}"
    return f"The answer's attention {layers}"
