"""Assembly of the HTML report from its tabs, tree data, styles and scripts."""

import base64
import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from importlib.resources import files
from pathlib import Path

lazy import pandas as pd

from sqltree.errors import SqltreeError
from sqltree.evaluation.result import Evaluation
from sqltree.evaluation.training_rows import evaluate_training_counts
from sqltree.keywords import KeywordChecked
from sqltree.model.ensemble import Ensemble
from sqltree.model.model_data import ModelData, get_positive_class, resolve_label, select_tree
from sqltree.model.rule_set import RuleSet
from sqltree.model.schema import Value
from sqltree.report.html.drift_tab import build_drift_tab
from sqltree.report.html.evaluation_tabs import iter_evaluation_tabs
from sqltree.report.html.metric_tables import format_metric_title, make_metric_cell
from sqltree.report.html.model_tabs import build_about_tab, iter_model_tabs
from sqltree.report.html.node_sql import build_shared_sql
from sqltree.report.html.source_sql import build_source_sql
from sqltree.report.html.tree_data import build_tree_data
from sqltree.report.node_style import BLUE, GRAY, assign_class_colors, build_legend
from sqltree.report.templates import render_template
from sqltree.sql.dialects import DEFAULT_DIALECT_NAME, get_dialect
from sqltree.text.footnotes import format_effective_sample_size
from sqltree.text.formatting import (
    escape_control_characters,
    format_count,
    format_fixed,
    format_label,
    format_percent,
    format_quantity,
)
from sqltree.text.model import format_history_name, format_model_kind, format_model_size, get_final_error

# Concatenated in this order into one JavaScript module.
_SCRIPT_FILES = (
    "dom.js",
    "tree_state.js",
    "viewport.js",
    "canvas.js",
    "panel.js",
    "explorer.js",
    "history.js",
    "page.js",
)
_STYLE_FILES = ("page.css", "tree.css")


@dataclass(frozen=True, repr=False)
class Report(KeywordChecked):
    """A self-contained web page about a model. `html` is its source, and a notebook displays it inline."""

    html: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to `path`, which must end in .html or .htm."""
        output_path = Path(path).expanduser()
        if output_path.suffix.lower() not in (".html", ".htm"):
            raise SqltreeError(
                f"A report is a web page, so its name must end in .html, unlike {output_path.name!r}."
            )
        try:
            output_path.write_text(self.html, encoding="utf-8")
        except OSError as error:
            raise SqltreeError(
                f"Cannot write {str(output_path)!r}: {error.strerror}. Choose another path."
            ) from error

    def _repr_html_(self) -> str:
        # The iframe isolates the page's styles and script from the notebook's. The attribute is in single
        # quotes, so that the many double quotes of the embedded JSON need no escaping.
        source = escape(self.html, quote=False).replace("'", "&#39;")
        return (
            '<iframe title="sqltree report" sandbox="allow-scripts" '
            f"style='width: 100%; height: 760px; border: 0' srcdoc='{source}'></iframe>"
        )

    def __repr__(self) -> str:
        return f"<sqltree.Report: {format_quantity(len(self.html), 'character', 'characters')} of HTML>"


def build_report(
    model: ModelData,
    evaluations: Mapping[str, Evaluation] | None = None,
    *,
    title: str | None = None,
    label: object = None,
    table: str | None = None,
    dialect: str = DEFAULT_DIALECT_NAME,
    trees: Iterable[int] | int = (),
    drift: pd.DataFrame | None = None,
    period_unit: str | None = None,
    is_training_source: bool = False,
) -> Report:
    """Return the HTML report of `model`.

    Args:
        evaluations: Evaluations on test rows by model name, with that of `model` first. Without any, the
            metrics are computed from the training counts in the model's leaves, where that is possible.
        title: The page's heading.
        label: The class that shading, rates and curves refer to; by default the model's own.
        table: The table name in each node's SQL query; by default the training source, if that is known.
        dialect: The name of that query's SQL dialect.
        trees: The indices of the ensemble's trees to draw; by default, its first trees.
        drift: The drift statistics of `model` by period, for the Drift tab.
        period_unit: The option `every` with which `drift` was computed.
        is_training_source: Whether the rows of `evaluations` match those that trained `model`.
    """
    positive_label = model.label if label is None else resolve_label(model, label)
    sql_dialect = get_dialect(dialect)
    tree_data = build_tree_data(model, list(trees) if isinstance(trees, Iterable) else [trees], sql_dialect)
    evaluations, row_source, data_note = _resolve_evaluations(
        model, evaluations, positive_label, is_training_source
    )
    table_sql = (
        sql_dialect.quote_qualified_name(str(table).split("."))
        if table
        else build_source_sql(model.source, sql_dialect)
    )
    script = _concatenate_assets(_SCRIPT_FILES)
    is_ensemble = isinstance(model.body, Ensemble)
    first_tree = select_tree(model, 0 if is_ensemble else None)
    html = render_template(
        "page.html",
        title=escape_control_characters(str(title or f"What predicts {model.target.name}")),
        subtitle=f"{format_model_kind(model)}: {format_model_size(model)}",
        tiles=list(_iter_header_tiles(model, evaluations, row_source)),
        tree_title="Rules" if isinstance(model.body, RuleSet) else "Trees" if is_ensemble else "Tree",
        trees=tree_data,
        tree_count=len(model.trees),
        classes=list(map(format_label, first_tree.node_classes)),
        shaded_class=_choose_shaded_class(first_tree, positive_label),
        tabs=[
            *iter_model_tabs(model, positive_label),
            *(iter_evaluation_tabs(evaluations, data_note) if evaluations else ()),
            *(() if drift is None else [build_drift_tab(drift, period_unit, model.target.is_regression)]),
            build_about_tab(model, has_evaluation=bool(evaluations)),
        ],
        data={
            "trees": tree_data,
            "legend": build_legend(first_tree),
            "classColors": [BLUE if color == GRAY else color for color in assign_class_colors(first_tree)],
            "query": build_shared_sql(model, table_sql, sql_dialect),
            "zeroRate": (0, format_percent(0)),
        },
        style=_concatenate_assets(_STYLE_FILES),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return Report(html)


def _concatenate_assets(file_names: Sequence[str]) -> str:
    directory = files("sqltree.report") / "assets"
    return "\n".join((directory / name).read_text(encoding="utf-8") for name in file_names)


def _resolve_evaluations(
    model: ModelData,
    evaluations: Mapping[str, Evaluation] | None,
    label: Value | None,
    is_training_source: bool,
) -> tuple[Mapping[str, Evaluation], str, str]:
    """Return the evaluations to show, their rows ("test" or "training"), and a sentence on those rows.

    Without `evaluations`, use the model's training counts. The mapping is empty if those are insufficient.
    """
    if evaluations:
        model_name, first_evaluation = next(iter(evaluations.items()))
        row_source = "training" if is_training_source else "test"
        row_count_text = format_count(first_evaluation.rows)
        data_note = (
            f"Measured on {format_quantity(first_evaluation.rows, 'test row', 'test rows')}."
            if row_source == "test"
            else f"These {row_count_text} rows match the training rows, which flatter a model. Expect less on new ones."
        )
        if len(evaluations) > 1:
            data_note += f" Where only one model is shown, it is {escape_control_characters(model_name)}."
        return evaluations, row_source, data_note
    evaluation = evaluate_training_counts(model, label)
    data_note = "Measured on the training rows, which flatter a model. Expect less on new ones."
    return {"This model": evaluation} if evaluation else {}, "training", data_note


def _iter_header_tiles(
    model: ModelData, evaluations: Mapping[str, Evaluation], row_source: str
) -> Iterator[tuple[str, str]]:
    """Yield the (formatted value, caption) pairs of the page header. `row_source` is "test" or "training"."""
    if not model.is_imported:
        yield format_count(model.root.row_count), "Training rows"
    if sample_size := format_effective_sample_size(model):
        yield sample_size, "Effective sample size"
    if isinstance(model.body, Ensemble) and (history := model.body.held_out):
        yield format_fixed(get_final_error(model, history)), format_history_name(history)
    if not evaluations:
        return
    first_evaluation = next(iter(evaluations.values()))
    metric_names = ["accuracy", "auc"]
    if model.target.is_regression:  # R² and RMSE measure a mean, so another objective shows its own loss
        metric_names = (
            ["r2", "rmse"] if first_evaluation.loss_name == "rmse" else [first_evaluation.loss_name]
        )
    for metric_name in metric_names:
        metric_value = getattr(first_evaluation, metric_name)
        if math.isfinite(metric_value):
            yield (
                make_metric_cell(metric_name, metric_value).text,
                f"{format_metric_title(metric_name)} on {row_source} rows",
            )


def _choose_shaded_class(model: ModelData, label: Value | None) -> int | None:
    """Return the index of the class whose rate initially shades the nodes, or None to color by prediction.

    That is `label` if given, and otherwise the positive class if every leaf has the same prediction.
    """
    if not model.node_classes:
        return None
    if label is not None:
        return model.target.get_class_index(label)
    predictions = {model.get_prediction(leaf) for tree in model.trees for leaf in tree.leaves}
    return get_positive_class(model) if len(predictions) == 1 else None
