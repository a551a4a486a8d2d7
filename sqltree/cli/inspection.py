"""The commands that present an existing model: `show` and `report`."""

from pathlib import Path
from typing import Any

import click

from sqltree.cli.inputs import load_model, open_session
from sqltree.cli.options import (
    add_file_options,
    collect_options,
    database_option,
    related_option,
    threshold_option,
)
from sqltree.cli.outputs import print_model, write_text_file
from sqltree.errors import SqltreeError
from sqltree.model.model_data import select_tree
from sqltree.scoring.decision_options import DECISION_OPTIONS
from sqltree.sources.files.options import File
from sqltree.sources.output_files import check_output_file
from sqltree.text.formatting import format_label, format_percent, format_quantity, format_significant
from sqltree.text.model import describe_importance, describe_subtrees
from sqltree.text.node import describe_node
from sqltree.text.rule_table import iter_segments
from sqltree.text.tree_selection import select_displayed_tree
from sqltree.trained_model import Model

_HTML_SUFFIXES = (".html", ".htm")
_DIAGRAM_SUFFIXES = (".svg", ".dot", ".gv")


@click.command("show")
@click.argument("model")
@database_option
@click.option(
    "--node", "node_ids", type=int, multiple=True, metavar="ID", help="One node, with its competing splits."
)
@click.option("--subtrees", is_flag=True, help="The subtrees that pruning chose among.")
@click.option("--rules", is_flag=True, help="An IF-THEN rule for each leaf.")
@click.option("--importance", is_flag=True, help="Each feature's share of the improvement.")
@click.option("--tree", "tree_index", type=int, metavar="N", help="One tree of an ensemble, from 0.")
def show_model(
    model: str,
    database: str | None,
    node_ids: tuple[int, ...],
    subtrees: bool,
    rules: bool,
    importance: bool,
    tree_index: int | None,
) -> None:
    """Print a model's tree, or the parts asked for.

    MODEL is a JSON file, or a name in --db.
    """
    with open_session(database) as db:
        loaded_model = load_model(model, db, database)
    output_sections = [describe_node(loaded_model, node_id, tree_index) for node_id in node_ids]
    if subtrees:
        output_sections.append(describe_subtrees(loaded_model))
    if rules:
        leaf_rules = iter_segments(select_displayed_tree(loaded_model, tree_index))
        output_sections.append("\n".join(_format_rule_line(leaf_rule.statistics) for leaf_rule in leaf_rules))
    if importance:
        selected_model = loaded_model if tree_index is None else select_tree(loaded_model, tree_index)
        output_sections.append(describe_importance(selected_model))
    if output_sections:
        click.echo("\n\n".join(output_sections))
    else:
        print_model(loaded_model, tree_index)


def _format_rule_line(rule_statistics: dict[str, Any]) -> str:
    """Return one line of `show --rules`: `[<leaf id>] IF <conditions> THEN <prediction>  (<row count>, <class
    rate>)`.

    `rule_statistics` holds one leaf's or rule's values, under keys such as "leaf", "rule" (the conditions),
    "prediction" and "rows".
    """
    is_classification = "rate" in rule_statistics
    statistic_texts = [format_quantity(rule_statistics["rows"], "row", "rows")]
    if is_classification and rule_statistics["rows"]:
        statistic_texts.append(
            f"{format_percent(rule_statistics['rate'])} {format_label(rule_statistics['label'])}"
        )
    if rule_statistics["kind"] == "blend":
        outcome_text = "a blend of the branches"
    elif "step" in rule_statistics:  # a tree of a boosted ensemble
        outcome_text = f"add {format_significant(rule_statistics['step'])}"
    elif is_classification:
        outcome_text = format_label(rule_statistics["prediction"])
    else:
        outcome_text = format_significant(rule_statistics["prediction"])
    condition_text = (
        "OTHERWISE" if rule_statistics["kind"] == "default" else f"IF {rule_statistics['rule']} THEN"
    )
    return f"[{rule_statistics['leaf']}] {condition_text} {outcome_text}  ({', '.join(statistic_texts)})"


@click.command("report")
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option(
    "--out", "output_path", required=True, metavar="FILE", help="A page (.html), or a picture (.svg, .dot)."
)
@database_option
@click.option(
    "--test", "source", default="", metavar="SOURCE", help="Rows with the target, to evaluate the models on."
)
@click.option(
    "--period", metavar="COLUMN", help="With --test: show drift by this column of dates or periods."
)
@click.option("--every", metavar="UNIT", help="The length of a period, as in the drift command.")
@click.option("--title", metavar="TEXT", help="The page's heading.")
@click.option("--label", metavar="CLASS", help="The positive class, for shading, rates and curves.")
@click.option("--table", metavar="NAME", help="The table that each node's SQL reads.")
@click.option("--dialect", metavar="NAME", help="The dialect of that SQL.  [default: that of --db]")
@click.option("--profit", metavar="JSON", help="With --test: {actual class: {decision: profit}}.")
@click.option("--loss", metavar="JSON", help="With --test: {actual class: {decision: loss}}.")
@click.option("--decide", is_flag=True, default=None, help="Let --profit or --loss choose the predictions.")
@threshold_option
@click.option(
    "--tree", "tree_indices", type=int, multiple=True, metavar="N", help="A tree of an ensemble, from 0."
)
@click.option("--max-depth", type=int, metavar="N", help="The depth at which a picture stops.")
@related_option
@add_file_options
def write_report(
    models: tuple[str, ...],
    output_path: str,
    database: str | None,
    source: str | File,
    tree_indices: tuple[int, ...],
    max_depth: int | None,
    **flag_values: Any,
) -> None:
    """Write a model as a web page or a picture.

    MODEL is a JSON file, or a name in --db. The page shows the first, and compares any others with it on
    the rows of --test. It holds counts, but no rows, and needs no network.
    """
    report_options, output_extension = collect_options(flag_values), Path(output_path).suffix.lower()
    if output_extension in _DIAGRAM_SUFFIXES:
        if report_options or source:
            option_name = next(iter(report_options), "test")
            raise SqltreeError(f"--{option_name} has a meaning only for a page. Name an .html file in --out.")
        if len(models) > 1 or len(tree_indices) > 1:
            raise SqltreeError(
                "A picture shows one tree of one MODEL. For more, name an .html file in --out."
            )
    elif output_extension not in _HTML_SUFFIXES:
        raise SqltreeError(
            f"Cannot tell what to write to {output_path!r}. End its name in .html, .svg or .dot."
        )
    elif max_depth is not None:
        raise SqltreeError("--max-depth has a meaning only for a picture. A page has its own depth control.")
    elif not source and (
        len(models) > 1 or report_options.keys() & {*DECISION_OPTIONS, "period", "every", "related"}
    ):
        raise SqltreeError(
            "Several models, --related, --period, --threshold, --profit and --loss need rows to measure on. Give --test."
        )
    with open_session(database) as db:
        check_output_file(db.engine, output_path, [*models, source])
        loaded_models = {name: load_model(name, db, database) for name in models}
        first_model = loaded_models[models[0]]
        if output_extension in _DIAGRAM_SUFFIXES:
            render_diagram = first_model.to_svg if output_extension == ".svg" else first_model.to_dot
            report_text = render_diagram(max_depth, tree_indices[0] if tree_indices else None)
        elif source:
            report_text = db.report(
                _shorten_model_names(loaded_models), source, trees=tree_indices, **report_options
            ).html
        else:
            report_options.setdefault("dialect", db.engine.dialect.name)
            report_text = first_model.report(trees=tree_indices, **report_options).html
    write_text_file(output_path, report_text)


def _shorten_model_names(models_by_path: dict[str, Model]) -> dict[str, Model]:
    """Return the models keyed by file name without directory or `.json`, unless two names would collide.

    A report is often shared, and should not reveal its author's directories.
    """
    models_by_name = {Path(path).name.removesuffix(".json"): model for path, model in models_by_path.items()}
    return models_by_name if len(models_by_name) == len(models_by_path) else models_by_path
