"""The `sqltree` command line. Each command calls the `Session` or `Model` method of the same name.

The commands are in `training`, `scoring`, `evaluation`, `inspection`, `export`, `releases` and `sql`. They share `options`
(flags), `inputs` (the database and models) and `outputs` (files, tables and stdout).
"""

import atexit
import gc
import io
import sys
import warnings
from typing import Any

import click

from sqltree.cli.evaluation import run_evaluation
from sqltree.cli.export import export_model
from sqltree.cli.feature_ranking import rank_features
from sqltree.cli.inspection import show_model, write_report
from sqltree.cli.releases import activate_version, drop_model, list_models
from sqltree.cli.scoring import explain_rows, measure_drift, predict_rows
from sqltree.cli.sql import run_sql
from sqltree.cli.training import (
    calibrate_model,
    guide_group,
    import_model,
    refresh_model,
    train_model,
    tune_model,
)
from sqltree.errors import SqltreeError
from sqltree.keywords import find_equivalent_option
from sqltree.sources.files.options import format_option_flag


class _ErrorReportingGroup(click.Group):
    """A command group that reports warnings and expected errors as messages, the latter with exit code 1."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
                return super().invoke(ctx)
        except click.NoSuchOption as error:
            raise _name_equivalent_flag(error) from None
        except BrokenPipeError:  # click exits silently on this, as on Ctrl-C
            raise
        except (SqltreeError, OSError) as error:
            raise click.ClickException(str(error)) from error


def _name_equivalent_flag(error: click.NoSuchOption) -> click.UsageError:
    """Return an error that names sqltree's flag if the unknown one is another library's option, or else `error`."""
    option_names = [str(parameter.name) for parameter in error.ctx.command.params] if error.ctx else []
    option_name = find_equivalent_option(error.option_name.lstrip("-").replace("-", "_"), option_names)
    if option_name is None:
        return error
    return click.UsageError(
        f"There is no option {error.option_name}. sqltree's option for that is {format_option_flag(option_name)}.",
        error.ctx,
    )


@click.group(
    cls=_ErrorReportingGroup,
    commands=[
        train_model,
        tune_model,
        rank_features,
        import_model,
        predict_rows,
        show_model,
        write_report,
        export_model,
        run_evaluation,
        explain_rows,
        measure_drift,
        guide_group,
        refresh_model,
        list_models,
        activate_version,
        drop_model,
        calibrate_model,
        run_sql,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="sqltree-mining")
def main() -> None:
    """Train decision trees inside a database, and use them as SQL."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # legacy code pages lack the box-drawing characters
        sys.stdout.reconfigure(encoding="utf-8")
    # Skip the garbage collection at exit, which takes a tenth of a short command's run time.
    atexit.register(gc.freeze)
