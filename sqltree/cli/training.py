"""The commands that produce a model: `train`, `tune`, `import`, `refresh`, `calibrate` and those of `guide`."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
lazy from rich.console import Console
lazy from rich.progress import Progress, TimeElapsedColumn

from sqltree.cli.inputs import find_importer, load_model, open_session
from sqltree.cli.options import (
    CommandDecorator,
    CommandFunction,
    GroupedCommand,
    add_file_options,
    add_training_options,
    add_weight_options,
    apply_decorators,
    collect_options,
    database_option,
    related_option,
    trace_option,
)
from sqltree.cli.outputs import ModelOutput, add_model_output_options
from sqltree.errors import SqltreeError
from sqltree.sources.files.options import File
from sqltree.text.node import format_candidate_frame

_PROGRESS_DELAY_SECONDS = 1.0


@click.command("train", cls=GroupedCommand)
@click.argument("source")
@click.option("--target", required=True, metavar="COLUMN", help="The column to predict.")
@database_option
@add_model_output_options
@click.option("--sql", "prints_sql", is_flag=True, help="Print the model's SQL after the tree.")
@trace_option
@add_training_options
@add_file_options
def train_model(
    source: str | File,
    target: str,
    database: str | None,
    output: ModelOutput,
    prints_sql: bool,
    **flag_values: Any,
) -> None:
    """Train a model and print it.

    SOURCE is a CSV, JSON Lines, Parquet or xlsx file, a SELECT, or a table or view in --db.
    """
    training_options = collect_options(flag_values)
    with output.open_session(database, [source, training_options.get("validation")]) as db:
        with _show_progress_bar() as progress_callback:
            model = db.train(source, target, progress=progress_callback, **training_options)
        output.write_model(db, model, source)
    if prints_sql:
        click.echo(f"\n{model.to_sql(pretty=True)}")


@click.command("tune", cls=GroupedCommand)
@click.argument("source")
@click.option("--target", required=True, metavar="COLUMN", help="The column to predict.")
@click.option(
    "--space",
    "space_items",
    multiple=True,
    metavar="OPTION=VALUES",
    help="An option and the values to try, such as max_depth=3,6. Repeat the flag for more options.",
)
@click.option("--n-trials", type=int, help="The most combinations to try.  [default: 20]")
@database_option
@add_model_output_options
@trace_option
@add_training_options
@add_file_options
def tune_model(
    source: str | File,
    target: str,
    space_items: tuple[str, ...],
    database: str | None,
    output: ModelOutput,
    **flag_values: Any,
) -> None:
    """Search for the best training options, and print that model and the trials.

    SOURCE is as in train. The training flags apply to every trial.
    """
    options, space = collect_options(flag_values), _parse_space_items(space_items)
    with output.open_session(database, [source, options.get("validation")]) as db:
        with _show_progress_bar() as progress_callback:
            search = db.tune(source, target, space=space or None, progress=progress_callback, **options)
        output.write_model(db, search.model, source)
    click.echo(f"\n{search}")


def _parse_space_items(space_items: Sequence[str]) -> dict[str, list[str | None]]:
    """Return the search space that items such as "max_depth=3,6" give. The value "default" becomes None."""
    space: dict[str, list[str | None]] = {}
    for item in space_items:
        name, _, values_text = item.partition("=")
        if not values_text:
            raise SqltreeError(
                f"--space takes an option and its values, such as max_depth=3,6, not {item!r}."
            )
        values = map(str.strip, values_text.split(","))
        space.setdefault(name.strip().replace("-", "_"), []).extend(
            None if value == "default" else value for value in values
        )
    return space


@contextmanager
def _show_progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yield a callback `(stage, completed_fraction)` that updates a progress bar on stderr.

    The bar appears only if stderr is a terminal, and only once a second has passed.
    """
    console = Console(stderr=True)
    progress_bar = Progress(
        *Progress.get_default_columns()[:3],
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    task_id = progress_bar.add_task("starting", total=1)
    start_time = time.monotonic()

    def update_progress(stage: str, completed_fraction: float) -> None:
        progress_bar.update(task_id, description=stage, completed=completed_fraction)
        if time.monotonic() - start_time > _PROGRESS_DELAY_SECONDS:
            progress_bar.start()

    try:
        yield update_progress
    finally:
        if progress_bar.live.is_started:
            progress_bar.stop()


@click.command("import")
@click.argument("path", metavar="FILE", type=click.Path(exists=True, dir_okay=False))
@click.option("--target", required=True, metavar="COLUMN", help="The column that the model predicts.")
@click.option(
    "--class", "classes", multiple=True, help="The text label of a class. Repeat it, from class 0 up."
)
@click.option("--feature", "features", multiple=True, help="An input column. Repeat it, in training order.")
@database_option
@add_model_output_options
def import_model(
    path: str,
    target: str,
    classes: tuple[str, ...],
    features: tuple[str, ...],
    database: str | None,
    output: ModelOutput,
) -> None:
    """Convert a model that LightGBM or XGBoost saved, and print it."""
    content = Path(path).read_bytes()
    if not (importer := find_importer(content)):
        raise SqltreeError(f"The file {path!r} was not written by LightGBM's or XGBoost's save_model.")
    model = importer(content, target, classes=classes, features=features or None)
    with output.open_session(database, [path]) as db:
        output.write_model(db, model)


@click.command("refresh")
@click.argument("model")
@click.argument("source")
@database_option
@add_weight_options
@add_model_output_options
@related_option
@trace_option
@add_file_options
def refresh_model(
    model: str, source: str | File, database: str | None, output: ModelOutput, **options: Any
) -> None:
    """Keep a model's splits, and refit its predictions on new rows."""
    with output.open_session(database, [source]) as db:
        output.write_model(db, db.refresh(load_model(model, db, database), source, **options), source)


@click.command("calibrate")
@click.argument("model")
@click.argument("source")
@database_option
@add_weight_options
@add_model_output_options
@related_option
@trace_option
@add_file_options
def calibrate_model(
    model: str, source: str | File, database: str | None, output: ModelOutput, **options: Any
) -> None:
    """Give a regression model prediction intervals.

    SOURCE has the target. It is either rows that the model was not trained on, or exactly its training rows.
    """
    with output.open_session(database, [source]) as db:
        output.write_model(db, db.calibrate(load_model(model, db, database), source, **options), source)


guide_group = click.Group(
    "guide",
    help="""Edit a tree manually: force splits and cut branches.

    Each command reads a MODEL and prints a new one, which --out or --save keeps.
    """,
)

_node_option = click.option(
    "--node", type=int, default=0, help="The node's id in the printed tree.  [default: 0]"
)


def _register_guide_command(
    command_name: str, *option_decorators: CommandDecorator
) -> Callable[[CommandFunction], click.Command]:
    """Return a decorator that registers a function as the tree-editing command `sqltree guide <command_name> MODEL
    SOURCE`.

    `option_decorators` add the command's own flags. It also accepts the file-parsing and training flags, and the
    latter override the model's training options.
    """
    decorators = [
        click.argument("model"),
        click.argument("source"),
        database_option,
        *option_decorators,
        trace_option,
        add_training_options,
        add_file_options,
    ]

    def register_command(command: CommandFunction) -> click.Command:
        return guide_group.command(command_name, cls=GroupedCommand)(apply_decorators(command, decorators))

    return register_command


@_register_guide_command("candidates", _node_option)
def list_candidates(
    model: str, source: str | File, database: str | None, node: int, **flag_values: Any
) -> None:
    """List every feature's best split at a node."""
    with open_session(database) as db:
        candidate_splits = db.candidates(
            load_model(model, db, database), source, node, **collect_options(flag_values)
        )
    click.echo(format_candidate_frame(candidate_splits))


@_register_guide_command(
    "force",
    _node_option,
    click.option("--column", required=True, metavar="COLUMN", help="The column to split on."),
    click.option(
        "--at",
        "thresholds",
        multiple=True,
        metavar="VALUE",
        help="The last value of a branch. Repeat it for more.",
    ),
    click.option(
        "--groups",
        "groups_json",
        metavar="JSON",
        help='The values of each branch, such as [["car", "van"], ["bike"]].',
    ),
    click.option("--grow/--no-grow", default=True, help="Whether to keep growing the tree below the split."),
    add_model_output_options,
)
def force_split(
    model: str,
    source: str | File,
    database: str | None,
    node: int,
    column: str,
    thresholds: tuple[str, ...],
    groups_json: str | None,
    grow: bool,
    output: ModelOutput,
    **flag_values: Any,
) -> None:
    """Split a node on a column of your choice."""
    try:
        groups = None if groups_json is None else json.loads(groups_json)
    except ValueError as error:
        raise SqltreeError(f"--groups must be valid JSON ({error}), not {groups_json!r}.") from error
    options = collect_options(flag_values)
    options.update(at=thresholds or None, groups=groups, grow=grow)
    with output.open_session(database, [source, options.get("validation")]) as db:
        output.write_model(
            db, db.force(load_model(model, db, database), source, node, column, **options), source
        )


@guide_group.command("cut")
@click.argument("model")
@database_option
@click.option("--node", type=int, required=True, help="The node's id in the printed tree.")
@add_model_output_options
def cut_node(model: str, database: str | None, node: int, output: ModelOutput) -> None:
    """Make a node a leaf."""
    with output.open_session(database, []) as db:
        output.write_model(db, load_model(model, db, database).cut(node))


@_register_guide_command("grow", _node_option, add_model_output_options)
def grow_subtree(
    model: str, source: str | File, database: str | None, node: int, output: ModelOutput, **flag_values: Any
) -> None:
    """Regrow the subtree under a node, keeping manual edits."""
    training_options = collect_options(flag_values)
    with output.open_session(database, [source, training_options.get("validation")]) as db:
        output.write_model(
            db, db.grow(load_model(model, db, database), source, node, **training_options), source
        )


@_register_guide_command("replay", add_model_output_options)
def replay_edits(
    model: str, source: str | File, database: str | None, output: ModelOutput, **flag_values: Any
) -> None:
    """Train on new rows with a model's options and edits."""
    training_options = collect_options(flag_values)
    with output.open_session(database, [source, training_options.get("validation")]) as db:
        output.write_model(db, db.replay(load_model(model, db, database), source, **training_options), source)
