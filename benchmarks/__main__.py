"""The command line of the benchmarks."""

import os
import platform
from importlib.metadata import version
from pathlib import Path

import click

from benchmarks import (
    boosting,
    categories,
    default_tree,
    dmx,
    ensembles,
    evaluation,
    interfaces,
    intervals,
    large_models,
    monitoring,
    objectives,
    optimism,
    quality,
    related,
    rule_sets,
    scoring,
    shapes,
    star,
    training,
    tuning,
    warehouses,
)
from benchmarks.harness import BenchmarkOptions

SUITES = {
    "shapes": shapes.benchmark_shapes,
    "sampling": shapes.benchmark_subsampling,
    "star": star.benchmark_star_joins,
    "presets": training.benchmark_presets,
    "pruning": training.benchmark_pruning,
    "auto": training.benchmark_default_learner,
    "scale": training.benchmark_memory,
    "interfaces": interfaces.benchmark_interfaces,
    "startup": interfaces.benchmark_startup,
    "large-tree": interfaces.benchmark_large_tree,
    "quality": quality.benchmark_quality,
    "default-tree": default_tree.benchmark_default_tree,
    "optimism": optimism.benchmark_optimism,
    "ensembles": ensembles.benchmark_ensemble_speed,
    "boosting": boosting.benchmark_boosting,
    "ensemble-quality": ensembles.benchmark_ensemble_quality,
    "objectives": objectives.benchmark_objectives,
    "tuning": tuning.benchmark_tuning,
    "related": related.benchmark_related,
    "rule-sets": rule_sets.benchmark_rule_sets,
    "scoring": scoring.benchmark_scoring,
    "large-models": large_models.benchmark_large_models,
    "categories": categories.benchmark_categories,
    "evaluation": evaluation.benchmark_evaluation,
    "intervals": intervals.benchmark_intervals,
    "monitoring": monitoring.benchmark_monitoring,
    "dmx": dmx.count_dmx_statements,
    "warehouses": warehouses.benchmark_warehouses,
}


@click.command()
@click.argument("suites", nargs=-1, required=True, type=click.Choice(list(SUITES)))
@click.option(
    "--rows", type=click.IntRange(1000), multiple=True, help="Row count of generated tables. May repeat."
)
@click.option("--only", default="", help="Contenders to run, separated by commas. Slow peers run if named.")
@click.option("--tables", default="", help="Tables, shapes or groups to run, separated by commas.")
@click.option("--repeat", type=click.IntRange(1), default=1, help="Keep the fastest of this many fits.")
@click.option(
    "--reference", type=click.Path(exists=True, path_type=Path), help="Directory of the reference tables."
)
def main(
    suites: tuple[str, ...],
    rows: tuple[int, ...],
    only: str,
    tables: str,
    repeat: int,
    reference: Path | None,
) -> None:
    """Print each suite's results as Markdown tables.

    Generated tables are cached in $SQLTREE_BENCHMARK_DATA, by default under ~/.cache.
    """
    options = BenchmarkOptions(rows, _split_names(only), _split_names(tables), repeat, reference)
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, DuckDB {version('duckdb')}")
    for suite in suites:
        SUITES[suite](options)


def _split_names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


if __name__ == "__main__":
    main()
