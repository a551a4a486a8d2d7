"""Decorators that add the flags shared by several commands."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import click

from sqltree.engines.base import logger
from sqltree.errors import SqltreeError
from sqltree.learn.parameters import OPTIONS
from sqltree.sources.files.options import (
    FILE_OPTIONS,
    File,
    detect_file_format,
    format_option_flag,
    is_file_name,
)

type CommandFunction = Callable[..., Any]
type CommandDecorator = Callable[[CommandFunction], CommandFunction]

# The heading in --help of each run of training options, by the first option of the run.
_HEADING_BY_FIRST_OPTION = {
    "algorithm": "Task and columns",
    "criterion": "Split search",
    "max_depth": "Stopping rules",
    "prune": "Pruning and validation",
    "n_trees": "Ensembles",
    "priors": "Costs, reporting and randomness",
}


class GroupedCommand(click.Command):
    """A command whose --help lists the training and file options under headings, after its own options."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        heading, heading_by_name = "", {}
        for option_name in OPTIONS:
            heading = heading_by_name[option_name] = _HEADING_BY_FIRST_OPTION.get(option_name, heading)
        heading_by_name |= dict.fromkeys(FILE_OPTIONS, "Reading a file")
        records_by_heading: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                records_by_heading.setdefault(heading_by_name.get(str(parameter.name), "Options"), []).append(
                    record
                )
        for heading, records in records_by_heading.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def _enable_sql_logging(context: click.Context, _parameter: click.Parameter, is_enabled: bool) -> None:
    """Log each SQL statement to stderr until the command ends, if `is_enabled`."""
    if is_enabled:
        stderr_handler, previous_log_level = logging.StreamHandler(), logger.level
        logger.addHandler(stderr_handler)
        logger.setLevel(logging.DEBUG)
        context.call_on_close(lambda: logger.removeHandler(stderr_handler))
        context.call_on_close(lambda: logger.setLevel(previous_log_level))


database_option = click.option(
    "--db",
    "database",
    metavar="FILE|URL",
    help="The DuckDB file, or the postgresql:// URL, that holds the tables and saved models.",
)
trace_option = click.option(
    "--trace",
    is_flag=True,
    callback=_enable_sql_logging,
    expose_value=False,
    help="Print every SQL statement to stderr.",
)
threshold_option = click.option(
    "--threshold", type=float, help="Predict the positive class where its probability is at least this."
)
interval_option = click.option(
    "--interval",
    type=float,
    metavar="LEVEL",
    help="The level of a regression's prediction interval, such as 0.9.",
)
related_option = click.option(
    "--related",
    metavar="NAME=SOURCE",
    help="What to read for one of the model's related tables. For several, give JSON.",
)
unweighted_option = click.option(
    "--unweighted", is_flag=True, help="Count each row once, whatever the model was trained with."
)


def apply_decorators(command: CommandFunction, decorators: Sequence[CommandDecorator]) -> CommandFunction:
    """Return `command` decorated as if `decorators` were written above it, from top to bottom."""
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def add_training_options(command: CommandFunction, option_names: Iterable[str] = OPTIONS) -> CommandFunction:
    """Return the click `command` with a flag for each of the training options `option_names`, whose value `command`
    receives as a keyword argument.
    """
    decorators: list[CommandDecorator] = []
    for option_name in option_names:
        option_field = OPTIONS[option_name]
        is_list = option_field.metadata["is_list"]
        click_settings: dict[str, Any] = {
            "multiple": is_list,
            "metavar": "VALUE",
            "help": option_field.metadata["help"],
        }
        if is_list:
            click_settings["help"] += " Repeat the flag, or give JSON."
        if isinstance(option_field.default, bool):  # the value is optional: `--rules` means `--rules true`
            click_settings |= {"is_flag": False, "flag_value": "true"}
        decorators.append(click.option(format_option_flag(option_name), option_name, **click_settings))
    return apply_decorators(command, decorators)


def collect_options(flag_values: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that the user set, as keyword arguments for a method such as `Session.train`.

    Values remain strings. A repeatable flag that is given once becomes a single string, which may be JSON.
    """
    return {
        option_name: flag_value[0] if isinstance(flag_value, tuple) and len(flag_value) == 1 else flag_value
        for option_name, flag_value in flag_values.items()
        if flag_value not in (None, ())
    }


def add_file_options(command: CommandFunction) -> CommandFunction:
    """Return the click `command` with a flag for each file-parsing option, such as --delimiter.

    If any such flag is set, `command` receives its `source` argument as a `File` (the path with those options)
    instead of a string. The same applies to a `validation` or `baseline` argument that is a file of the same format.
    """

    @wraps(command)
    def call_with_files(**arguments: Any) -> Any:
        flag_values = {option_name: arguments.pop(option_name) for option_name in FILE_OPTIONS}
        if file_options := {
            option_name: flag_value
            for option_name, flag_value in flag_values.items()
            if flag_value not in (None, ())
        }:
            source_path = arguments["source"]
            if not (is_file_name(source_path) or os.path.isfile(source_path)):
                flag_name = format_option_flag(next(iter(file_options)))
                raise SqltreeError(f"{flag_name} says how to read a file, and SOURCE is not one.")
            arguments["source"] = File(source_path, **file_options)
            for name in arguments.keys() & {"validation", "baseline"}:
                arguments[name] = share_file_options(arguments["source"], arguments[name])
        return command(**arguments)

    decorators: list[CommandDecorator] = []
    for option_name, file_option in FILE_OPTIONS.items():
        scalar_type = click.INT if file_option.is_integer else click.STRING
        repeat_hint = " Repeat the flag for more." if file_option.is_list else ""
        decorators.append(
            click.option(
                format_option_flag(option_name),
                multiple=file_option.is_list,
                type=click.Choice(file_option.choices) if file_option.choices else scalar_type,
                help=f"In a file: {file_option.help}{repeat_hint}",
            )
        )
    return apply_decorators(call_with_files, decorators)


def share_file_options(source: str | File | None, other_source: str | None) -> str | File | None:
    """Return `other_source` with the file options of `source`, if both are files of the same format."""
    if isinstance(source, File) and other_source and detect_file_format(other_source) is source.format:
        return replace(source, path=other_source)
    return other_source


def add_weight_options(command: CommandFunction) -> CommandFunction:
    """Decorate `command` with the flags --weight and --unweighted, which it receives as one argument, `weight`.

    That is a column name, False for no weights, or None for the column that training used.
    """

    @click.option(
        "--weight", metavar="COLUMN", help="The row weights; by default the column that training used."
    )
    @unweighted_option
    @wraps(command)
    def call_with_weight(weight: str | None, unweighted: bool, **arguments: Any) -> Any:
        return command(weight=resolve_weight_flags(weight, unweighted), **arguments)

    return call_with_weight


def resolve_weight_flags(weight: str | None, unweighted: bool) -> str | bool | None:
    """Combine the flags --weight and --unweighted into one value, and raise SqltreeError if both are set.

    Return a column name, False for no weights, or None for the weight column that training used.
    """
    if unweighted and weight is not None:
        raise SqltreeError("Give --weight or --unweighted, not both.")
    return False if unweighted else weight
