"""The tabs of the report, and the tables, charts and notes in them. `assets/blocks.html` renders these."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple


@dataclass(frozen=True)
class TableCell:
    """One cell of a table.

    Attributes:
        value: The sort key of a numeric cell, which is right-aligned; None for a text cell.
        bar_fraction: The length of a bar to draw beside the text, from 0 to 1.
        fill: The background color.
        node_index: The index of the drawn node that the cell links to.
    """

    text: str
    value: float | None = None
    bar_fraction: float | None = None
    fill: str = ""
    node_index: int | None = None


@dataclass(frozen=True)
class TableBlock:
    """A titled table. If `is_wide`, it spans both columns of the page."""

    kind: ClassVar = "table"
    title: str
    description: str
    headers: Sequence[str]
    rows: Sequence[Sequence[TableCell]]
    is_wide: bool = False
    is_sortable: bool = False


class LineLegendEntry(NamedTuple):
    """The color, SVG `stroke-dasharray` and name of one line of a chart."""

    color: str
    dash_array: str
    name: str


@dataclass(frozen=True)
class ChartBlock:
    """A titled chart. `svg` is inserted into the page unescaped, so it must contain no user data as text."""

    kind: ClassVar = "chart"
    title: str
    description: str
    svg: str
    legend: Sequence[LineLegendEntry]
    is_wide: bool = False


@dataclass(frozen=True)
class NotesBlock:
    """A titled bullet list."""

    kind: ClassVar = "notes"
    title: str
    lines: Sequence[str]
    description: str = ""
    is_wide: bool = False


@dataclass(frozen=True)
class ReportTab:
    """One tab of the report. `data_note` is a banner that says on which rows its metrics were computed."""

    title: str
    blocks: Sequence[TableBlock | ChartBlock | NotesBlock]
    data_note: str = ""

    @property
    def id(self) -> str:
        """The suffix of the tab's HTML element ids."""
        return self.title.split()[0].lower()


def make_number_cell(value: float, text: str, bar_fraction: float | None = None, fill: str = "") -> TableCell:
    """Return a numeric cell that shows `text`, or a dash that sorts lowest if `value` is not finite."""
    return (
        TableCell(text, float(value), bar_fraction, fill)
        if math.isfinite(value)
        else TableCell("-", -math.inf)
    )
