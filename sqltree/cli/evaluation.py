"""The `evaluate` command: metrics of one model, a comparison of several, or cross-validation."""

import json
import math
from collections.abc import Callable
from typing import Any

import click
lazy import pandas as pd

from sqltree.cli.inputs import load_model, open_session
from sqltree.cli.options import (
    GroupedCommand,
    add_file_options,
    add_training_options,
    collect_options,
    database_option,
    interval_option,
    resolve_weight_flags,
    threshold_option,
    trace_option,
    unweighted_option,
)
from sqltree.errors import SqltreeError
from sqltree.evaluation.result import Evaluation, format_metric, format_metric_name, format_metric_table
from sqltree.sources.files.options import File, format_option_flag
from sqltree.text.formatting import escape_control_characters, format_table

_DEFAULT_FOLD_COUNT = 5
# The training options that also apply to the evaluation of an existing model.
_EVALUATION_OPTION_NAMES = (
    "related",
    "weight",
    "label",
    "priors",
    "loss",
    "profit",
    "threshold",
    "decide",
    "interval",
)
# The choices of --table.
_REPORT_TABLE_GETTERS: dict[str, Callable[[Evaluation], pd.DataFrame]] = {
    "per_class": lambda report: report.per_class,
    "confusion": lambda report: report.confusion.reset_index(allow_duplicates=True),
    "lift": lambda report: report.lift,
    "roc": lambda report: report.roc,
    "calibration": lambda report: report.calibration,
    "profit_curve": lambda report: report.profit_curve(),
    "leaves": lambda report: report.leaves,
}


@click.command("evaluate", cls=GroupedCommand)
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.argument("source")
@database_option
@unweighted_option
@interval_option
@threshold_option
@click.option(
    "--decide",
    is_flag=True,
    default=None,
    help="Let --profit or --loss choose the predictions, as in predict.",
)
@click.option(
    "--table", type=click.Choice(list(_REPORT_TABLE_GETTERS)), help="Print this table instead of the metrics."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with full precision.")
@click.option("--target", metavar="COLUMN", help="With no MODEL: cross-validate trees that predict this.")
@click.option(
    "-k",
    "fold_count",
    type=int,
    help=f"The number of cross-validation folds.  [default: {_DEFAULT_FOLD_COUNT}]",
)
@trace_option
@add_training_options
@add_file_options
def run_evaluation(
    models: tuple[str, ...],
    source: str | File,
    database: str | None,
    unweighted: bool,
    table: str | None,
    as_json: bool,
    target: str | None,
    fold_count: int | None,
    **flag_values: Any,
) -> None:
    """Evaluate models on SOURCE, or cross-validate.

    One MODEL gives its report, and several give their metrics side by side. --weight and --priors then say
    how rows are counted, --threshold, --loss and --profit decide as in predict, and --label is the positive class.
    With --target and no MODEL, trees are trained with the training options and cross-validated.
    """
    options = collect_options(flag_values)
    if bool(models) == (target is not None):
        raise SqltreeError("Give a MODEL and then SOURCE, or SOURCE and --target to cross-validate.")
    if table and len(models) != 1:
        raise SqltreeError("--table needs exactly one MODEL.")
    weight_argument = resolve_weight_flags(options.get("weight"), unweighted)
    if models:
        _reject_cross_validation_flags(options, fold_count)
    elif options.keys() & {"threshold", "decide", "interval"}:
        raise SqltreeError("--threshold, --decide and --interval have a meaning only with a MODEL.")
    elif unweighted:
        raise SqltreeError(
            "--unweighted has a meaning only with a MODEL. Cross-validation counts each row once unless you "
            "give --weight; to keep a weight column out of the features, give --exclude."
        )
    with open_session(database) as db:
        if target is not None:
            fold_count = _DEFAULT_FOLD_COUNT if fold_count is None else fold_count
            cross_validation_result = db.cross_validate(source, target, fold_count, **options)
            click.echo(
                _format_json(cross_validation_result.summary()) if as_json else cross_validation_result
            )
            return
        loaded_models = {model_name: load_model(model_name, db, database) for model_name in models}
        if weight_argument is not None:
            options["weight"] = weight_argument
        if len(models) > 1:
            comparison_frame = db.compare(loaded_models, source, **options)
            click.echo(_format_json(comparison_frame) if as_json else _format_comparison(comparison_frame))
            return
        evaluation_report = db.evaluate(loaded_models[models[0]], source, **options)
    if table:
        report_table = _REPORT_TABLE_GETTERS[table](evaluation_report)
        click.echo(_format_json(report_table) if as_json else format_metric_table(report_table))
    else:
        click.echo(_format_json(evaluation_report.summary()) if as_json else evaluation_report)


def _reject_cross_validation_flags(options: dict[str, Any], fold_count: int | None) -> None:
    """Raise SqltreeError if `options` has a training-only flag, or if `fold_count` (-k) is set.

    These apply only to cross-validation, not to the evaluation of an existing model.
    """
    inapplicable_flags = [
        format_option_flag(option_name)
        for option_name in options
        if option_name not in _EVALUATION_OPTION_NAMES
    ]
    if fold_count is not None:
        inapplicable_flags.append("-k")
    if inapplicable_flags:
        raise SqltreeError(
            f"{inapplicable_flags[0]} has a meaning only in cross-validation: --target and no MODEL."
        )


def _format_comparison(comparison_frame: pd.DataFrame) -> str:
    """Return `comparison_frame`, which has a row of metrics per model, as a text table with a row per metric and a
    column per model.
    """
    table_rows = [["", *map(escape_control_characters, comparison_frame["model"])]]
    table_rows += [
        [
            format_metric_name(metric_name),
            *(format_metric(metric_name, metric_value) for metric_value in comparison_frame[metric_name]),
        ]
        for metric_name in comparison_frame.columns[1:]
    ]
    return format_table(table_rows, right_aligned=range(1, len(comparison_frame) + 1))


def _format_json(frame: pd.DataFrame) -> str:
    """Return `frame` as a JSON array with an object per row. NaN and infinity become null."""

    def replace_nonfinite(value: object) -> object:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    column_names = list(map(str, frame.columns))
    row_objects = [
        dict(zip(column_names, map(replace_nonfinite, row), strict=True))
        for row in frame.itertuples(index=False)
    ]
    return json.dumps(row_objects, indent=2, ensure_ascii=False, default=str)
