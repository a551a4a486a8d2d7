"""The commands on saved versions: `list`, `activate` and `drop`."""

import click

from sqltree.cli.inputs import open_session
from sqltree.cli.result_printer import ResultPrinter

_required_database_option = click.option(
    "--db",
    "database",
    required=True,
    metavar="FILE|URL",
    help="The DuckDB file, or the postgresql:// URL, that holds the saved models.",
)


@click.command("list")
@click.argument("name", required=False)
@_required_database_option
def list_models(name: str | None, database: str) -> None:
    """List the saved models, or every version of the model NAME."""
    with open_session(database) as db:
        subject = "MODELS" if name is None else f"MODEL {db.engine.dialect.quote_identifier(name)}"
        ResultPrinter(db, "table", max_rows=0).run_script(f"SHOW MINING {subject}")


@click.command("activate")
@click.argument("model", metavar="NAME@VERSION")
@_required_database_option
def activate_version(model: str, database: str) -> None:
    """Promote a saved version, or roll back to one.

    VERSION is a number, latest or previous, as in risk@3.
    """
    with open_session(database, writable=True) as db:
        click.echo(f"Version {db.activate(model)} is active.", err=True)


@click.command("drop")
@click.argument("model", metavar="NAME[@VERSION]")
@_required_database_option
def drop_model(model: str, database: str) -> None:
    """Drop one inactive version, or a saved model with all its versions."""
    with open_session(database, writable=True) as db:
        db.drop(model)
