"""The default tree against scikit-learn's, tuned over `ccp_alpha` and the criterion, by five-fold cross-validation.

`--tables` selects groups or tables. The UCI tables are Parquet files whose target is `Class`, in `data/uci` beside the
reference directory. In order of name, they alternate between the groups `development` and `held-out`.
"""

from collections.abc import Iterable
from pathlib import Path

lazy import pandas as pd

from benchmarks.datasets import FoldedDataset, assign_folds, load_rdataset
from benchmarks.harness import BenchmarkOptions
from benchmarks.quality import (
    DatasetResults,
    average_metrics,
    evaluate_sklearn,
    evaluate_sqltree,
    print_metric,
)

# By R package and table: the target, then any columns that identify a row or restate the target.
_REGRESSION_TABLES = {
    "modeldata/concrete": ("compressive_strength",),
    "ISLR/Carseats": ("Sales",),
    "ISLR/Wage": ("wage", "logwage"),
    "ISLR/Hitters": ("Salary",),
    "ISLR/Auto": ("mpg", "name"),
    "ISLR/College": ("Outstate",),
    "ISLR/Credit": ("Balance", "ID"),
    "modeldata/Sacramento": ("price",),
    "MASS/Boston": ("medv",),
    "datasets/quakes": ("mag",),
    "AER/HousePrices": ("price",),
    "Ecdat/Computers": ("price",),
}
_MIN_REPEATED_ROW_FRACTION = 0.1  # from which a table is also measured without its repeated rows
_CLASSIFICATION_FORMAT = "{accuracy:.2%} ({leaves:.1f}), {log_loss:.3f}"


def benchmark_default_tree(options: BenchmarkOptions) -> None:
    """Print the accuracy, leaves and log loss on the UCI tables, and the RMSE and leaves on the regression tables."""
    reference_directory = options.reference_directory or Path(__file__).parents[2] / "shared" / "reference"
    paths = sorted((reference_directory.parent / "data" / "uci").glob("*.parquet"))
    if not paths:
        print("\nThe UCI tables are skipped. They belong in data/uci, beside the directory of --reference.")
    for group, group_paths in {"development": paths[::2], "held-out": paths[1::2]}.items():
        frames = {
            path.stem: pd.read_parquet(path)
            for path in group_paths
            if options.includes_table(path.stem, group)
        }
        distinct_frames = {
            name: frame.drop_duplicates()
            for name, frame in frames.items()
            if frame.duplicated().mean() >= _MIN_REPEATED_ROW_FRACTION
        }
        for title, tables in {f"{group} tables": frames, "without repeated rows": distinct_frames}.items():
            results = _evaluate_datasets(
                assign_folds(name, frame, "Class", True) for name, frame in tables.items()
            )
            print_metric(f"Accuracy (leaves), log loss: {title}", results, "accuracy", _CLASSIFICATION_FORMAT)
    results = _evaluate_datasets(
        load_rdataset(path, *columns)
        for path, columns in _REGRESSION_TABLES.items()
        if options.includes_table(path.split("/")[1], "regression")
    )
    print_metric("RMSE (leaves)", results, "rmse", "{rmse:.5g} ({leaves:.1f})")


def _evaluate_datasets(datasets: Iterable[FoldedDataset]) -> DatasetResults:
    search_options = {"fold_count": 5, "tunes_criterion": True, "job_count": -1}
    return [
        (
            dataset,
            {
                "sqltree": average_metrics(evaluate_sqltree(dataset, None)),
                "sklearn": average_metrics(evaluate_sklearn(dataset, **search_options)),
            },
        )
        for dataset in datasets
    ]
