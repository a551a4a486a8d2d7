"""How scoring time grows with the rows and the categories together, for one split of each preset."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import (
    BenchmarkOptions,
    TableRow,
    connect_duckdb,
    format_ratio,
    print_table,
    time_call,
)
lazy import sqltree
lazy from sqltree.learn.presets import PRESETS
lazy from sqltree.model.split import InSet

_ROWS_PER_CATEGORY = 4
_MEMORY_LIMIT = "2GB"
_PRESET_OPTIONS = {
    "c50": {"prune": "none"},
    "forest": {"n_trees": 3},
    "boosting": {"n_trees": 3, "early_stopping": 0},
}


def benchmark_categories(options: BenchmarkOptions) -> None:
    """Time db.predict at a tenth of `--rows` and at all of them. `--only` selects presets."""

    def measure_presets(row_count: int) -> Iterator[TableRow]:
        for preset in filter(options.includes_contender, PRESETS):
            (_, small_seconds), (category_count, large_seconds) = (
                _time_scoring(preset, size) for size in (row_count // 10, row_count)
            )
            time_ratio = format_ratio(large_seconds, small_seconds)
            yield (
                preset,
                f"{category_count:,}",
                f"{small_seconds:.2f} s",
                f"{large_seconds:.2f} s",
                time_ratio,
            )

    header = ("Preset", "Categories in the model", "A tenth", "All", "Time ratio")
    for row_count in options.row_counts or (40_000,):
        title = (
            f"Scoring {row_count:,} rows with {row_count // _ROWS_PER_CATEGORY:,} categories, and a tenth of both, "
            f"with memory_limit = {_MEMORY_LIMIT}"
        )
        print_table(title, header, measure_presets(row_count))


def _time_scoring(preset: str, row_count: int) -> tuple[int, float]:
    """Return the number of categories that a trained model lists, and the seconds of its first db.predict."""
    with (
        tempfile.TemporaryDirectory() as directory,
        connect_duckdb(Path(directory) / "rows.duckdb") as connection,
    ):
        connection.execute(f"""
            CREATE TABLE train AS
            SELECT 'category ' || code AS category, if(hash(code) % 2 = 0, 'yes', 'no') AS y
            FROM (SELECT range % {row_count // _ROWS_PER_CATEGORY} AS code FROM range({row_count}))
        """)
        db = sqltree.connect(connection)
        training_options = {"max_depth": 1, "min_leaf": 1, "key": False, **_PRESET_OPTIONS.get(preset, {})}
        model = db.train("train", "y", algorithm=preset, **training_options)
        connection.execute(f"SET memory_limit = '{_MEMORY_LIMIT}'")
        seconds, _ = time_call(
            lambda: connection.sql(
                f"SELECT prediction, sum(probability) FROM ({db.predict(model, 'train').sql}) GROUP BY prediction"
            ).fetchall()
        )
    conditions = (condition for condition in model.body.conditions if isinstance(condition, InSet))
    return len({*condition.values for condition in conditions}), seconds
