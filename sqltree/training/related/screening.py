"""Screening: rank the candidate aggregates by their gain in a short boosting fit to a sample of the cases."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from sqltree.engines.temp_tables import TempTableScope
from sqltree.model.related import RelatedDerivation
from sqltree.model.schema import DataType, FeatureType
from sqltree.sources.source import Source
from sqltree.training.prepared_source import PreparedSource
from sqltree.training.preprocessing.columns import ColumnRoles, compile_training_value
from sqltree.training.validation_unit import compile_value_hash

MAX_SCREENED_CASES = 10_000
MAX_SURVIVORS = 50

_MAX_ROUNDS = 10
_MAX_TREES = 30  # with many classes, each of which has a tree in every round
_BOOSTING_OPTIONS = {
    "algorithm": "boosting",
    "learning_rate": 0.4,
    "max_depth": 4,
    "bins": 15,
    "early_stopping": 0,
    "key": False,
}
_INHERITED_OPTIONS = ("weight", "weight_type", "objective", "exposure", "quantile", "tweedie_power")

# `prepare_source` on the fit's engine, given a source, the target's name and options.
type SourcePreparer = Callable[[str, str, Mapping[str, Any]], AbstractContextManager[PreparedSource]]


def sample_cases(
    temp_tables: TempTableScope, cases: Source, roles: ColumnRoles, is_regression: bool
) -> Source:
    """Return `MAX_SCREENED_CASES` of the `cases` that have a target, chosen by hash. Rare classes are oversampled."""
    dialect = temp_tables.engine.dialect
    values_sql = {
        column: compile_training_value(dialect, column.name, column.data_type)
        for column in cases.columns
        if column.data_type
    }
    target_sql = values_sql[cases.get_column(roles.target.name)]
    hash_sql = compile_value_hash(dialect, list(values_sql.values()))
    rank_sql = (
        hash_sql if is_regression else f"row_number() OVER (PARTITION BY {target_sql} ORDER BY {hash_sql})"
    )
    table_name, _ = temp_tables.create_table(
        "screened_cases",
        f"SELECT {', '.join(dialect.quote_identifier(column.name) for column in cases.columns)} "
        f"FROM (SELECT *, {rank_sql} AS sqltree_rank FROM {cases.sql} AS cases WHERE {target_sql} IS NOT NULL) "
        f"AS ranked_cases ORDER BY sqltree_rank, {target_sql} LIMIT {MAX_SCREENED_CASES}",
    )
    return replace(cases, sql=table_name)


def screen_candidates(
    prepare_source: SourcePreparer,
    sample: Source,
    candidates: Sequence[RelatedDerivation],
    roles: ColumnRoles,
    options: Mapping[str, Any],
    is_regression: bool,
) -> set[RelatedDerivation]:
    """Return the `MAX_SURVIVORS` `candidates` with the most gain beside the cases' own features, or fewer if the others
    have none. `sample` is a temporary table with their output columns.
    """
    # A key with many values would take the gain of its aggregates by memorizing the sample.
    key_names = {key.name for candidate in candidates for key in candidate.table.case_keys}
    case_features = [
        feature
        for feature in roles.features
        if not feature.derivation and (feature.name not in key_names or feature.name in roles.declared_names)
    ]
    screening_options = {
        **_BOOSTING_OPTIONS,
        **{name: options[name] for name in _INHERITED_OPTIONS if name in options},
        "task": "regression" if is_regression else "classification",
        "features": [
            *(feature.name for feature in case_features),
            *(candidate.output_column.name for candidate in candidates),
        ],
        "categorical": [
            feature.name
            for feature in case_features
            if feature.feature_type is FeatureType.CATEGORICAL and feature.data_type is not DataType.TEXT
        ],
    }
    with prepare_source(sample.sql, roles.target.name, screening_options) as prepared:
        round_count = min(_MAX_TREES // max(len(prepared.target.classes), 1), _MAX_ROUNDS)
        fit_options = {**prepared.options, "n_trees": max(round_count, 2)}
        parameters, _ = prepared.resolve_options(fit_options)
        runner = prepared.create_runner(fit_options, parameters)
        body = runner.fit_rows(prepared.encode_rows(parameters)).body
    gains: defaultdict[str, float] = defaultdict(float)
    for split in body.splits:
        gains[split.feature.name] += split.improvement
    ranked_candidates = sorted(candidates, key=lambda candidate: -gains[candidate.output_column.name])
    survivors = [candidate for candidate in ranked_candidates if gains[candidate.output_column.name] > 0]
    return set(survivors[:MAX_SURVIVORS] or candidates[:1])
