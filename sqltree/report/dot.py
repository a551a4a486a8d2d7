"""Rendering of a tree in Graphviz's DOT language."""

from collections.abc import Iterable

from sqltree.model.model_data import ModelData
from sqltree.report.node_style import build_node_views
from sqltree.report.text_metrics import wrap_text
from sqltree.text.model import format_heading
from sqltree.text.tree_selection import select_displayed_tree

# Within quotes, Graphviz still expands backslash codes and HTML entities.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_MAX_LINE_WIDTH_EMS = 18
_MAX_TOP_DOWN_BRANCHES = 4  # a tree with a wider split is laid out from left to right


def render_dot(model: ModelData, max_depth: int | None = None, tree_index: int | None = None) -> str:
    """Return DOT source for the tree down to `max_depth`. An ensemble needs a `tree_index`."""
    node_views = build_node_views(select_displayed_tree(model, tree_index), max_depth)
    layout_direction = (
        "LR" if any(len(node_view.children) > _MAX_TOP_DOWN_BRANCHES for node_view in node_views) else "TB"
    )
    title = _quote_label(format_heading(model, tree_index).splitlines())
    statements = [
        f'graph [label={title}, labelloc=t, rankdir={layout_direction}, fontname="Helvetica"]',
        'node [shape=box, style="rounded,filled", color="#9aa5b1", margin="0.2,0.08", '
        'fontname="Helvetica", fontsize=12]',
        'edge [color="#6b7785"]',
    ]
    for view_index, node_view in enumerate(node_views):
        condition_lines = wrap_text(node_view.condition, font_size=1, max_width=_MAX_LINE_WIDTH_EMS)
        prediction_text = f"{node_view.style.prediction} {node_view.style.full_detail}".strip()
        node_label = _quote_label(
            [*condition_lines, prediction_text, node_view.row_count_text, node_view.truncation_text]
        )
        statements.append(f'{view_index} [label={node_label}, fillcolor="{node_view.style.fill}"]')
        statements += [f"{view_index} -> {child_view_index}" for child_view_index in node_view.children]
    return "digraph tree {\n" + "".join(f"  {statement};\n" for statement in statements) + "}\n"


def _quote_label(lines: Iterable[str]) -> str:
    """Return the non-empty `lines` as one escaped, quoted DOT string."""
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in lines if line) + '"'
