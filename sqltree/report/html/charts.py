"""Line charts, drawn with Matplotlib. The page renders the legend, so that no user text enters the SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import StringIO

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib import style, ticker
lazy from matplotlib.axes import Axes
lazy from matplotlib.axis import Axis
lazy from matplotlib.figure import Figure

from sqltree.report.html.components import ChartBlock, LineLegendEntry
from sqltree.report.node_style import PALETTE
from sqltree.text.formatting import drop_rounding_error, format_significant

_LABEL_COLOR = "#556270"
_REFERENCE_LINE_COLOR = "#8894a1"
_MATPLOTLIB_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "sqltree",  # makes the SVG's element ids deterministic
    "path.simplify_threshold": 0.2,
    "font.size": 9.5,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": "#c3ccd6",
    "axes.labelcolor": _LABEL_COLOR,
    "axes.labelpad": 7,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.xmargin": 0.02,
    "grid.color": "#e9edf1",
    "xtick.color": _LABEL_COLOR,
    "ytick.color": _LABEL_COLOR,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 6,
}
_DASH_PATTERNS = ((), (5, 2), (1.5, 1.5), (6, 2, 1.5, 2))  # so that lines never differ in color alone
_REFERENCE_DASH_PATTERN = (3, 3)
_MAX_MARKERS = 40

Coordinates = Sequence[float] | NDArray[np.floating]


@dataclass(frozen=True)
class ChartAxis:
    """The title, tick format and scale of a chart's axis."""

    title: str
    is_percent: bool = False
    is_integer: bool = False
    is_logarithmic: bool = False
    tick_labels: Sequence[str] = ()  # of the positions 0, 1 and so on; never a user's text


@dataclass(frozen=True)
class ChartLine:
    """One line of a chart.

    Attributes:
        has_markers: Whether to mark each point, unless there are more than `_MAX_MARKERS`.
        y_error: The half-height of a band around each point.
        is_reference: Whether this is a gray baseline, such as the performance of a random model.
    """

    name: str
    x: Coordinates
    y: Coordinates
    has_markers: bool = False
    y_error: NDArray[np.floating] | None = None
    is_reference: bool = False


def draw_chart(
    title: str,
    description: str,
    x_axis: ChartAxis,
    y_axis: ChartAxis,
    lines: Sequence[ChartLine],
    highlight: tuple[float, float] | None = None,
) -> ChartBlock:
    """Return a chart of `lines`, with a ring around the (x, y) point `highlight` if that is given."""
    with style.context(["default", _MATPLOTLIB_STYLE]):
        figure = Figure(figsize=(6, 3.8), layout="constrained")
        axes = figure.subplots()
        data_lines = [line for line in lines if not line.is_reference]
        legend = [_draw_data_line(axes, line, index) for index, line in enumerate(data_lines)]
        legend += [_draw_reference_line(axes, line) for line in lines if line.is_reference]
        if highlight:
            axes.plot(*highlight, "o", markersize=12, markerfacecolor="none", color="#1c2733", zorder=5)
        if x_axis.is_logarithmic:
            axes.set_xscale("log")
        _configure_axis(axes.xaxis, x_axis)
        _configure_axis(axes.yaxis, y_axis)
        buffer = StringIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = buffer.getvalue()
    return ChartBlock(title, description, svg[svg.index("<svg") :], legend)


def _draw_data_line(axes: Axes, line: ChartLine, line_index: int) -> LineLegendEntry:
    """Draw `line` in the color and dash pattern at `line_index`, and return its legend entry."""
    color, dashes = PALETTE[line_index % len(PALETTE)], _DASH_PATTERNS[line_index % len(_DASH_PATTERNS)]
    marker = "o" if line.has_markers and len(line.x) <= _MAX_MARKERS else ""
    axes.plot(
        line.x, line.y, color=color, dashes=dashes, linewidth=1.8, marker=marker, markersize=4, zorder=3
    )
    if line.y_error is not None:
        y = np.asarray(line.y)
        axes.fill_between(line.x, y - line.y_error, y + line.y_error, color=color, alpha=0.15, linewidth=0)
    return LineLegendEntry(color, " ".join(str(2 * length) for length in dashes), line.name)


def _draw_reference_line(axes: Axes, line: ChartLine) -> LineLegendEntry:
    axes.plot(line.x, line.y, color=_REFERENCE_LINE_COLOR, dashes=_REFERENCE_DASH_PATTERN, linewidth=1)
    return LineLegendEntry(_REFERENCE_LINE_COLOR, " ".join(map(str, _REFERENCE_DASH_PATTERN)), line.name)


def _configure_axis(axis: Axis, settings: ChartAxis) -> None:
    """Apply the title, tick positions and tick format of `settings` to the Matplotlib `axis`."""
    axis.set_label_text(settings.title)
    axis.set_minor_locator(ticker.NullLocator())
    if settings.is_logarithmic:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    else:
        axis.set_major_locator(ticker.MaxNLocator(6, steps=(1, 2, 5, 10), integer=settings.is_integer))

    def format_tick(value: float, _position: float) -> str:
        if settings.tick_labels:
            return settings.tick_labels[int(value)] if value in range(len(settings.tick_labels)) else ""
        value = drop_rounding_error(value, float(np.ptp(axis.get_view_interval())))
        return f"{format_significant(100 * value)}%" if settings.is_percent else format_significant(value)

    axis.set_major_formatter(format_tick)
