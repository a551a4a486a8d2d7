"""The commands that apply a model to a source and output rows: `predict`, `explain` and `drift`."""

from typing import Any

import click

from sqltree.cli.inputs import load_model
from sqltree.cli.options import (
    add_file_options,
    add_weight_options,
    database_option,
    interval_option,
    related_option,
    threshold_option,
    trace_option,
)
from sqltree.cli.outputs import RowOutput, add_row_output_options
from sqltree.sources.files.options import File

_DEFAULT_LABEL_HELP = "By default the model's label, or without one the predicted class."


@click.command("predict")
@click.argument("model")
@click.argument("source")
@database_option
@add_row_output_options
@click.option("--label", metavar="CLASS", help=f"The class of the column probability. {_DEFAULT_LABEL_HELP}")
@click.option("--probabilities", is_flag=True, help="Add a probability column for each class.")
@interval_option
@threshold_option
@click.option(
    "--profit",
    metavar="JSON",
    help="Predict the decision of highest expected profit: {actual class: {decision: number or column}}.",
)
@click.option("--loss", metavar="JSON", help="As --profit, with losses.")
@click.option("--expected-profit", is_flag=True, help="Add an expected profit column for each decision.")
@related_option
@trace_option
@add_file_options
def predict_rows(
    model: str,
    source: str | File,
    database: str | None,
    output: RowOutput,
    **options: Any,
) -> None:
    """Add a model's predictions to the rows of a source.

    MODEL is a JSON file, or a name in --db.
    SOURCE is a CSV, JSON Lines, Parquet or xlsx file, a SELECT, or a table or view in --db.
    """
    with output.open_session(database, [model, source]) as db:
        predictions = db.predict(load_model(model, db, database), source, **options)
        output.write_rows(db, predictions)


@click.command("explain")
@click.argument("model")
@click.argument("source")
@database_option
@click.option("--label", metavar="CLASS", help=f"The class to explain. {_DEFAULT_LABEL_HELP}")
@click.option("--reasons", type=int, help="How many top reasons to name.  [default: 3]")
@add_row_output_options
@related_option
@trace_option
@add_file_options
def explain_rows(
    model: str,
    source: str | File,
    database: str | None,
    output: RowOutput,
    **options: Any,
) -> None:
    """Add each row's prediction, rule and reasons to a source.

    Each feature's contribution is given too. With the baseline, they add up to the prediction or probability.
    """
    with output.open_session(database, [model, source]) as db:
        explanations = db.explain(load_model(model, db, database), source, **options)
        output.write_rows(db, explanations)


@click.command("drift")
@click.argument("model")
@click.argument("source")
@database_option
@click.option("--period", metavar="COLUMN", help="A column of dates, or of the periods' names.")
@click.option("--every", metavar="UNIT", help="day, week, month, quarter or year.  [default: month]")
@click.option("--baseline", metavar="SOURCE", help="Compare with these rows, not the training rows.")
@click.option("--label", metavar="CLASS", help="The positive class, for the actual and expected rates.")
@click.option("--by-leaf", is_flag=True, help="Give a row for each leaf, or each bin of an ensemble's score.")
@add_weight_options
@add_row_output_options
@related_option
@trace_option
@add_file_options
def measure_drift(
    model: str,
    source: str | File,
    database: str | None,
    baseline: str | File | None,
    output: RowOutput,
    **options: Any,
) -> None:
    """Measure how a source differs from the training rows.

    For each period: the stability index of the scores and of each column, NULL and unseen rates, and with labels the
    actual against the expected outcome and the AUC or RMSE.
    """
    with output.open_session(database, [model, source, baseline]) as db:
        output.write_rows(db, db.drift(load_model(model, db, database), source, baseline=baseline, **options))
