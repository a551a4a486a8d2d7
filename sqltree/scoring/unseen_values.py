"""Warnings about a column whose values are mostly not the model's categories, such as 'YES' for 'Yes'."""

import contextlib
import os
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation

from sqltree.compile.tables.caching import cache_per_object
from sqltree.engines.base import Engine
from sqltree.errors import UnseenValuesWarning
from sqltree.model.model_data import ModelData
from sqltree.model.rule_set import RuleSet
from sqltree.model.schema import DataType, Feature, FeatureType, Value, format_value
from sqltree.model.split import Condition, InSet
from sqltree.sources.source import Source
from sqltree.sql.features import build_feature_sql

_SCREENED_ROW_COUNT = 10_000  # all rows are counted only for a column that looks wrong in these first rows
_MAX_FETCHED_VALUES = 500  # per column, the most frequent first
_MAX_CATEGORY_COUNT = 50  # in a column with more values, new ones are normal
_MIN_EXPECTED_ROWS = 10  # fewer rows can lack the model's categories by chance
_MIN_ROWS_PER_VALUE = 3
_MIN_COMPLETE_COVERAGE = 0.9
_LISTED_VALUE_COUNT = 3
# A warning is attributed to the first caller outside these files.
_INTERNAL_FILE_PREFIXES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)


@dataclass(frozen=True)
class _KnownValues:
    """The categories that a model lists for `feature`, as text.

    `coverage` is the fraction of the training rows that are known to have had one of them: a split lists only the
    categories that reached its node.
    """

    feature: Feature
    texts: frozenset[str]
    coverage: float


def warn_of_unseen_values(
    engine: Engine, model: ModelData, source: Source, with_target: bool = False
) -> tuple[str, ...]:
    """Issue an `UnseenValuesWarning` for each categorical feature of `model`, and its target if `with_target`, whose
    values in `source` were mostly not seen in training. Return the messages.

    `source` must have the model's input types. One query reads its first rows, and a second confirms any finding.
    """
    suspects, target = list(_list_known_values(model)), model.target
    if with_target and target.classes and _can_compare_as_text(target.data_type):
        target_feature = Feature(target.name, target.data_type, FeatureType.CATEGORICAL)
        suspects.append(_KnownValues(target_feature, frozenset(map(format_value, target.classes)), 1.0))
    messages: dict[_KnownValues, str] = {}
    for limit_clause in (f" LIMIT {_SCREENED_ROW_COUNT}", ""):
        value_counts = _count_values(engine, source, [suspect.feature for suspect in suspects], limit_clause)
        messages = {
            suspect: _format_message(suspect, row_counts, source)
            for suspect, row_counts in zip(suspects, value_counts, strict=True)
            if _is_mostly_unseen(suspect, row_counts)
        }
        suspects = list(messages)
    for message in messages.values():
        warnings.warn(message, UnseenValuesWarning, skip_file_prefixes=_INTERNAL_FILE_PREFIXES)
    return tuple(messages.values())


def _can_compare_as_text(data_type: DataType) -> bool:
    return data_type in (DataType.TEXT, DataType.INTEGER)


@cache_per_object
def _list_known_values(model: ModelData) -> list[_KnownValues]:
    """Return the categories of each text or integer categorical feature that `model` tests."""
    body = model.body
    # Conditions, and the share of the rows that they match.
    tests: list[tuple[Sequence[Condition], float]] = []
    if isinstance(body, RuleSet):
        tests += [(rule.conditions, rule.node.row_count / (body.root.row_count or 1)) for rule in body.rules]
    for tree in model.trees:
        root_row_count = tree.nodes[0].row_count or 1
        tests += [(node.split.branches, node.row_count / root_row_count) for node in tree.nodes if node.split]
    values: defaultdict[Feature, set[Value]] = defaultdict(set)
    coverages: defaultdict[Feature, float] = defaultdict(float)
    for conditions, coverage in tests:
        for condition in conditions:
            if isinstance(condition, InSet) and condition.values:
                values[condition.feature].update(condition.values)
                is_complete = not any(isinstance(other, InSet) and other.negated for other in conditions)
                coverages[condition.feature] = max(coverages[condition.feature], coverage * is_complete)
    return [
        _KnownValues(feature, frozenset(map(format_value, feature_values)), coverages[feature])
        for feature, feature_values in values.items()
        if feature.feature_type is not FeatureType.NUMERIC
        and _can_compare_as_text(feature.data_type)
        and not feature.derivation
    ]


def _count_values(
    engine: Engine, source: Source, features: Sequence[Feature], limit_clause: str
) -> list[Counter[str]]:
    """Return the row counts of the most frequent non-NULL values of each of `features`, as text.

    `limit_clause` restricts the rows of `source` that are read.
    """
    if not features:
        return []
    dialect, select_items, count_queries = engine.dialect, [], []
    for index, feature in enumerate(features):
        value_sql = build_feature_sql(
            feature, dialect, lambda column: dialect.quote_identifier(source.get_column(column.name).name)
        )
        select_items.append(f"{dialect.normalize_value(value_sql, DataType.TEXT)} AS value_{index}")
        count_queries.append(
            f"(SELECT {index}, value_{index}, count(*) FROM sqltree_values WHERE value_{index} IS NOT NULL "
            f"GROUP BY value_{index} ORDER BY count(*) DESC, value_{index} ASC LIMIT {_MAX_FETCHED_VALUES})"
        )
    row_counts = [Counter[str]() for _ in features]
    for index, text, row_count in engine.fetch_all(
        f"WITH sqltree_values AS (SELECT {', '.join(select_items)} FROM {source.sql} AS source_rows{limit_clause})\n"
        + "\nUNION ALL ".join(count_queries)
    ):
        # An integer category also matches the same number in a float column.
        row_counts[index][text if features[index].data_type is DataType.TEXT else _fold_text(text)] += (
            row_count
        )
    return row_counts


def _fold_text(text: str) -> str:
    """Return `text` without differences of letter case, surrounding spaces, Unicode form and number format."""
    text = unicodedata.normalize("NFKC", text).strip().casefold()
    with contextlib.suppress(InvalidOperation):
        if (number := Decimal(text)).is_finite() and abs(number.adjusted()) < 28:
            return format(number.normalize(), "f")
    return text


def _is_mostly_unseen(known: _KnownValues, row_counts: Counter[str]) -> bool:
    """Return whether `row_counts`, a column's rows by value, has too few of the `known` values to be due to chance."""
    row_count = row_counts.total()
    seen_count = sum(count for text, count in row_counts.items() if text in known.texts)
    absent_categories = {_fold_text(text) for text in known.texts - row_counts.keys()}
    respelled_count = sum(
        count
        for text, count in row_counts.items()
        if text not in known.texts and _fold_text(text) in absent_categories
    )
    if row_count > 1 and respelled_count > max(seen_count, known.coverage * row_count / 10):
        return True
    has_few_values = max(
        len(known.texts), len(row_counts)
    ) <= _MAX_CATEGORY_COUNT and row_count >= _MIN_ROWS_PER_VALUE * len(row_counts)
    max_seen_count = row_count / 2 if known.coverage >= _MIN_COMPLETE_COVERAGE else 1
    return has_few_values and known.coverage * row_count >= _MIN_EXPECTED_ROWS and seen_count < max_seen_count


def _format_message(known: _KnownValues, row_counts: Counter[str], source: Source) -> str:
    unseen_texts = [text for text, _ in row_counts.most_common() if text not in known.texts]
    unseen_examples, known_examples = (
        ", ".join(map(repr, texts[:_LISTED_VALUE_COUNT])) for texts in (unseen_texts, sorted(known.texts))
    )
    return (
        f"Most values of the column {known.feature.name!r} in {source.description}, such as {unseen_examples}, are "
        f"unseen: the model has values such as {known_examples}. Recode the column, or train again."
    )
