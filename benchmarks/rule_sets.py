"""c50 against c45, and rule sets against their trees: test accuracy, and the time on a large table."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import tables
from benchmarks.datasets import FoldedDataset, load_public_datasets, load_reference_datasets
from benchmarks.harness import BenchmarkOptions, TableRow, print_table, time_call
lazy import sqltree

_TREE_PRESETS = ("c45", "c50", "auto", "cart")
_CONTENDERS = {
    **{name: {"algorithm": name} for name in _TREE_PRESETS},
    **{f"{name} rules": {"algorithm": name, "rules": True} for name in _TREE_PRESETS},
    "c50 winnowed": {"algorithm": "c50", "winnow": True},
    "c50 10 trials": {"algorithm": "c50", "n_trees": 10},
}
_DEFAULT_CONTENDERS = ("c45", "c50", "c45 rules", "c50 rules")


class ModelQuality(NamedTuple):
    accuracy: float
    size: float  # leaves, or rules without the default rule


def benchmark_rule_sets(options: BenchmarkOptions) -> None:
    """Run the contenders that `--only` names. The public tables are slow, and run only if `--tables` names them."""
    names = [name for name in _CONTENDERS if options.includes_contender(name, name in _DEFAULT_CONTENDERS)]
    groups = {
        "reference": load_reference_datasets(options),
        "public": load_public_datasets(options) if options.table_names else (),
    }
    with sqltree.connect() as db:
        for group, datasets in groups.items():
            results = {
                dataset.name: {name: _cross_validate(db, dataset, _CONTENDERS[name]) for name in names}
                for dataset in datasets
                if dataset.is_classification
            }
            if results:
                title = f"Accuracy (leaves or rules), {group} tables"
                print_table(title, ("Table", *names), _format_results(results, names))
    if options.includes_table("generated"):
        for row_count in options.row_counts or (1_000_000,):
            header = ("Model", "Seconds", "Leaves or rules", "Accuracy")
            print_table(f"From table to model, {row_count:,} rows", header, _time_training(row_count))


def _cross_validate(db: sqltree.Session, dataset: FoldedDataset, options: dict[str, Any]) -> ModelQuality:
    fold_results = []
    for train, test in dataset.iter_splits():
        model = db.train(train, dataset.target, task="classification", **options)
        scored = db.predict(model, test).df()
        fold_results.append(((scored[dataset.target] == scored.prediction).mean(), _get_model_size(model)))
    return ModelQuality(*np.mean(fold_results, axis=0))


def _get_model_size(model: sqltree.Model) -> int:
    return model.n_leaves - 1 if model.options.get("rules") else model.n_leaves


def _format_results(results: dict[str, dict[str, ModelQuality]], names: list[str]) -> Iterator[TableRow]:
    def compare_with_tree(name: str) -> str:
        tree_name = name.removesuffix(" rules")
        if tree_name == name or tree_name not in names:
            return ""
        points = np.mean([100 * (row[name].accuracy - row[tree_name].accuracy) for row in results.values()])
        size_ratio = np.mean([row[name].size / row[tree_name].size for row in results.values()])
        return f"{points:+.2f} points, {size_ratio:.2f} rules per leaf"

    means = {name: ModelQuality(*np.mean([row[name] for row in results.values()], axis=0)) for name in names}
    for label, row in {**results, "**Mean**": means}.items():
        yield label, *(f"{row[name].accuracy:.2%} ({row[name].size:.1f})" for name in names)
    if any(map(compare_with_tree, names)):
        yield "**Mean against its tree**", *map(compare_with_tree, names)


def _time_training(row_count: int) -> Iterator[TableRow]:
    deep_cart = {"algorithm": "cart", "prune": "none", "max_depth": 9, "surrogates": 0}
    models = {
        "cart, depth 9": deep_cart,
        "cart, depth 9, rules": deep_cart | {"rules": True},
        "c50, min_leaf 200": {"algorithm": "c50", "min_leaf": 200},
    }
    with sqltree.connect(tables.get_generated_database("plain", row_count), read_only=True) as db:
        for name, options in models.items():
            seconds, model = time_call(partial(db.train, "train", "y", **options))
            yield name, f"{seconds:.1f}", _get_model_size(model), f"{db.evaluate(model, 'test').accuracy:.2%}"
