"""The command `rank-features`."""

from functools import partial
from typing import Any

import click

from sqltree.cli.options import (
    add_file_options,
    add_training_options,
    collect_options,
    database_option,
    trace_option,
)
from sqltree.cli.outputs import RowOutput, add_row_output_options
from sqltree.dmx.result import build_frame_query
from sqltree.sources.files.options import File
from sqltree.sources.result import Result
from sqltree.training.feature_ranking import SOURCE_OPTIONS


@click.command("rank-features")
@click.argument("source")
@click.option("--target", required=True, metavar="COLUMN", help="The column to predict.")
@database_option
@click.option("--by-bin", is_flag=True, help="Give a row for each bin, with its weight of evidence.")
@click.option("--bins", type=int, help="The most bins of a numeric column.  [default: 10]")
@click.option(
    "--monotone",
    is_flag=False,
    flag_value="true",
    metavar="[JSON]",
    help="Merge bins until their rates only rise or only fall; or give {column: 1 or -1}.",
)
@click.option("--min-category", type=float, help="Categories with fewer rows than this share a bin.")
@add_row_output_options
@trace_option
@partial(add_training_options, option_names=SOURCE_OPTIONS)
@add_file_options
def rank_features(
    source: str | File, target: str, database: str | None, output: RowOutput, **flag_values: Any
) -> None:
    """Rank columns by how well each alone predicts the target.

    For each: the information value, AUC, NULL rate and a flag for target leakage. SOURCE is as in train.
    """
    with output.open_session(database, [source]) as db:
        ranking = db.rank_features(source, target, **collect_options(flag_values))
        output.write_rows(db, Result(db.engine, build_frame_query(db.engine.dialect, ranking)))
