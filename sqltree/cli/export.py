"""The `export` command, which writes a model as SQL, for dbt, or as PMML or JSON."""

from pathlib import Path
from typing import Any

import click

from sqltree.cli.inputs import load_model, open_session
from sqltree.cli.options import collect_options, database_option, interval_option, related_option
from sqltree.cli.outputs import write_text_file
from sqltree.compile.intervals import BOUND_NAMES
from sqltree.compile.outputs import OUTPUT_NAMES
from sqltree.errors import SqltreeError
from sqltree.model.model_data import ModelData
from sqltree.model.schema import format_value
from sqltree.model.tree import Tree
from sqltree.sources.output_files import check_output_file
from sqltree.sql.dialects import DIALECTS
from sqltree.trained_model import Model

_SQL_OPTIONS = ("interval", "dialect", "no_check_limits")
_OPTIONS_BY_FORMAT = {
    "sql": ("output", "label", *_SQL_OPTIONS),
    "script": ("source", "schema", "probabilities", *_SQL_OPTIONS),
    "dbt": ("ref", "related", "seeds", "probabilities", *_SQL_OPTIONS),
    "pmml": (),
    "json": (),
}
# The option that a format needs, and that also selects it, with its description.
_REQUIRED_OPTIONS = {
    "script": ("source", "the table or view whose rows are scored"),
    "dbt": ("ref", "the name of the dbt model whose rows are scored"),
}
_FORMATS_BY_SUFFIX = {".json": "json", ".pmml": "pmml", ".xml": "pmml"}


@click.command("export")
@click.argument("model")
@database_option
@click.option(
    "--format",
    "export_format",
    type=click.Choice(list(_OPTIONS_BY_FORMAT)),
    help="By default script with --source, dbt with --ref, json or pmml for an --out with that extension, and "
    "otherwise sql.",
)
@click.option(
    "--output",
    type=click.Choice([*OUTPUT_NAMES, *BOUND_NAMES]),
    help="What the SQL computes; by default the prediction.",
)
@click.option("--label", metavar="CLASS", help="The class whose probability the SQL computes.")
@interval_option
@click.option("--dialect", metavar="NAME", help=f"The SQL dialect: {', '.join(DIALECTS)}.")
@click.option("--source", metavar="NAME", help="The table or view that a script scores.")
@click.option("--schema", metavar="NAME", help="The schema in which a script creates the model's tables.")
@click.option("--ref", metavar="NAME", help="The dbt model whose rows are scored.")
@click.option(
    "--seeds",
    metavar="DIRECTORY",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="In dbt, write the model's tables here as seeds, and query them.",
)
@click.option(
    "--probabilities", is_flag=True, default=None, help="In a script or dbt, add a column for each class."
)
@click.option(
    "--no-check-limits", is_flag=True, default=None, help="Write SQL beyond the dialect's size limits."
)
@related_option
@click.option("--out", "output_path", metavar="FILE", help="Write to this file, not to stdout.")
def export_model(
    model: str, database: str | None, export_format: str | None, output_path: str | None, **flag_values: Any
) -> None:
    """Print a model as SQL, a dbt model, PMML or JSON.

    MODEL is a JSON file, or a name in --db. The format sql is one expression. For a large model, a script creates
    tables and queries them, and --seeds does the same in dbt.
    """
    options = collect_options(flag_values)
    export_format = export_format or _infer_format(options, output_path)
    _check_options(export_format, options)
    with open_session(database) as db:
        loaded_model = load_model(model, db, database)
        if output_path is not None:
            check_output_file(db.engine, output_path, [model])
    exported_text = f"{_export_text(loaded_model, export_format, options)}\n"
    if output_path is None:
        # As bytes, because text mode would alter a line break or an escape sequence inside a SQL literal.
        click.echo(exported_text.encode(), nl=False)
    else:
        write_text_file(output_path, exported_text)


def _infer_format(options: dict[str, Any], output_path: str | None) -> str:
    for export_format, (option_name, _) in _REQUIRED_OPTIONS.items():
        if option_name in options:
            return export_format
    return (
        "dbt" if "seeds" in options else _FORMATS_BY_SUFFIX.get(Path(output_path or "").suffix.lower(), "sql")
    )


def _check_options(export_format: str, options: dict[str, Any]) -> None:
    """Raise SqltreeError if one of `options` does not apply to `export_format`, or a required one is missing."""
    if invalid_option_names := options.keys() - _OPTIONS_BY_FORMAT[export_format]:
        invalid_option_name = min(invalid_option_names)
        valid_formats = [
            other_format
            for other_format, option_names in _OPTIONS_BY_FORMAT.items()
            if invalid_option_name in option_names
        ]
        raise SqltreeError(
            f"--{invalid_option_name.replace('_', '-')} has a meaning only with --format {' or '.join(valid_formats)}."
        )
    if export_format in _REQUIRED_OPTIONS:
        option_name, description = _REQUIRED_OPTIONS[export_format]
        if option_name not in options:
            raise SqltreeError(f"--format {export_format} needs --{option_name}, {description}.")


def _export_text(model: Model, export_format: str, options: dict[str, Any]) -> str:
    """Return `model` in `export_format`, and write its seeds if `options` has a directory for them."""
    if options.pop("no_check_limits", False):
        options["check_limits"] = False
    match export_format:
        case "sql":
            if options.get("output", "prediction") == "prediction":
                _warn_if_prediction_is_constant(model)
            return model.to_sql(pretty=True, **options)
        case "script":
            return str(model.to_sql_script(**options))
        case "dbt" if seeds_directory := options.pop("seeds", None):
            options.pop("related", None)  # seeds are refused for a model that reads related tables
            seeds = model.to_dbt_seeds(**options)
            for file_name, text in seeds.files.items():
                write_text_file(seeds_directory / file_name, text)
            return seeds.model
        case "dbt":
            return model.to_dbt(**options)
        case "pmml":
            return model.to_pmml()
    return model.to_json()


def _warn_if_prediction_is_constant(model: ModelData) -> None:
    """Print a hint to stderr if every node of a classification tree predicts the same class.

    This is common with imbalanced classes, and reduces the exported SQL to a single literal.
    """
    if isinstance(model.body, Tree) and model.n_leaves > 1 and not model.target.is_regression:
        distinct_predictions = {model.get_prediction(node) for node in model.nodes}
        if len(distinct_predictions) == 1:
            ranking_hint = "To rank the rows, use --output probability --label CLASS."
            click.echo(
                f"Every leaf predicts {format_value(distinct_predictions.pop())!r}. {ranking_hint}", err=True
            )
