"""The portable SQL that maps a row's feature values to bin indices, and the tables that it joins.

A constant is stored in a table only if every database loads it unchanged from a CSV file. The others, and all constants
of a feature that has few, are literals in the query.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

from sqlglot import exp

from sqltree.compile.predicates import InputResolver, compile_condition
from sqltree.compile.tables.feature_bins import FeatureBins
from sqltree.export.tables.table import ExportTable
from sqltree.model.schema import DataType, Value
from sqltree.model.split import Bound, Condition, InSet, Interval, make_missing_condition
from sqltree.sql.builders import make_integer, make_raw_sql, render_sql
from sqltree.sql.dialects import Dialect
from sqltree.sql.expressions import make_case

_MAX_LITERAL_ROWS = 8  # a feature with no more table rows than this has literals instead of a join
# MySQL joins at most 61 tables, and on Trino each join takes 2 of a query's 150 stages.
_MAX_JOINED_FEATURES = 30
# Text that a loader can read as NULL, trim, unquote or unescape, or that would make an INSERT too long.
_UNSTORABLE_TEXT_PATTERN = re.compile(r"""^(null)?$|^[ ']| $|["\\]|.{200}""", re.IGNORECASE)
_THRESHOLD_TYPES = {DataType.FLOAT: "DOUBLE", DataType.INTEGER: "BIGINT", DataType.DECIMAL: "DECIMAL(18, 6)"}


class _Threshold(NamedTuple):
    """A constant of an ordered feature, with the bin of the values just below it and its own bin."""

    value: Value
    lower_bin: int
    own_bin: int


@dataclass(frozen=True)
class BinLookup:
    """The computation of the bin index of the feature of `bins`, by a join with a table if `is_joined`.

    A table of categories has a row for each value. A table of thresholds has a row for each range `(low, high]`
    between adjacent thresholds, with the bin of its interior and that of `high`.
    """

    feature_id: int
    bins: FeatureBins
    resolve_input: InputResolver
    is_joined: bool = True

    @property
    def table_name(self) -> str:
        return "categories" if self.bins.is_text else f"{self._data_type}_thresholds"

    @property
    def column_types(self) -> dict[str, str]:
        if self.bins.is_text:
            return {"feature_id": "INTEGER", "bin_id": "INTEGER", "category": "VARCHAR"}
        threshold_types = dict.fromkeys(("low_value", "high_value"), _THRESHOLD_TYPES[self._data_type])
        return dict.fromkeys(("feature_id", "bin_id", "high_value_bin_id"), "INTEGER") | threshold_types

    @cached_property
    def rows(self) -> list[tuple[Value, ...]]:
        """The feature's rows of the table. The last value of each is the constant for which it replaces literals."""
        if not self.is_joined:
            return []
        if self.bins.is_text:
            return [
                (self.feature_id, bin_index, category)
                for bin_index, category in enumerate(self.bins.values, 1)
                if self._is_storable(category)
            ]
        return [
            (self.feature_id, high.lower_bin, high.own_bin, low.value, high.value)
            for low, high in pairwise(self._iter_thresholds())
            if self._is_storable(low.value) and self._is_storable(high.value)
        ]

    def build_join(self, table_sql: str, dialect: Dialect) -> str:
        """Return the LEFT JOIN that adds to each source row at most one row of the table `table_sql`."""
        alias, value_sql = self._alias, render_sql(self.resolve_input(self.bins.feature), dialect)
        if self.bins.is_text:
            category_sql = f"{alias}.category"
            if DataType.TEXT in dialect.normalized_literal_types:
                category_sql = dialect.normalize_value(category_sql, DataType.TEXT)
            value_sql = dialect.normalize_uuid(value_sql, self.bins.values)
            condition_sql = f"{self.feature_id} AND {category_sql} = {value_sql}"
        else:
            # BigQuery's LEFT JOIN needs an equality that reads both sides.
            condition_sql = (
                f"CASE WHEN {value_sql} IS NOT NULL THEN {self.feature_id} END\n"
                f"  AND {value_sql} > {alias}.low_value AND {value_sql} <= {alias}.high_value"
            )
        return f"LEFT JOIN {table_sql} AS {alias} ON {alias}.feature_id = {condition_sql}"

    def build_bin_sql(self, dialect: Dialect) -> str:
        """Return the SQL expression for a source row's bin index, which reads the join if there is one."""
        alias, value = self._alias, self.resolve_input(self.bins.feature)
        arms: list[tuple[exp.Expr, exp.Expr]] = [
            (compile_condition(condition, lambda _: value), make_integer(bin_index))
            for condition, bin_index in self._iter_literal_arms()
        ]
        if self.is_joined:
            arms.insert(0, (make_raw_sql(f"{alias}.bin_id IS NOT NULL"), make_raw_sql(f"{alias}.bin_id")))
            if not self.bins.is_text:
                is_high_value = exp.EQ(this=value, expression=make_raw_sql(f"{alias}.high_value"))
                arms.insert(0, (is_high_value, make_raw_sql(f"{alias}.high_value_bin_id")))
        default_bin = 0 if self.bins.is_text else len(self.bins.bounds)
        return render_sql(make_case(arms, make_integer(default_bin)), dialect)

    @property
    def _alias(self) -> str:
        return f"bins_{self.feature_id}"

    @property
    def _data_type(self) -> DataType:
        return self.bins.feature.data_type

    def _iter_thresholds(self) -> Iterator[_Threshold]:
        lower_bin = 0
        for value, bounds in groupby(self.bins.bounds, key=lambda bound: bound.value):
            strict_flags = [bound.strict for bound in bounds]
            yield _Threshold(value, lower_bin, lower_bin + sum(strict_flags))
            lower_bin += len(strict_flags)

    def _iter_literal_arms(self) -> Iterator[tuple[Condition, int]]:
        """Yield a condition and its bin for the values that match no row of the table. The first match applies."""
        feature, stored_values = self.bins.feature, {row[-1] for row in self.rows}
        yield make_missing_condition(feature), self.bins.missing_bin
        for bin_index, category in enumerate(self.bins.values, 1):
            if category not in stored_values:
                yield InSet(feature, (category,)), bin_index
        for value, lower_bin, own_bin in self._iter_thresholds():
            if value not in stored_values:
                if lower_bin != own_bin:
                    yield Interval(feature, high=Bound(value, strict=True)), lower_bin
                yield Interval(feature, high=Bound(value)), own_bin

    def _is_storable(self, value: Value) -> bool:
        """Return whether the constant `value` fits the table's column, and survives every database's CSV loader."""
        match self._data_type, value:
            case DataType.TEXT, str(text):
                return text.isprintable() and not _UNSTORABLE_TEXT_PATTERN.search(text)
            case DataType.FLOAT, float(number):
                return number == 0 or sys.float_info.min <= abs(number) <= sys.float_info.max
            case DataType.INTEGER, int(number):
                return abs(number) < 2**63
            case DataType.DECIMAL, Decimal() as number:
                return abs(number) < 10**12 and number == round(number, 6)
        return False


def plan_bin_lookups(
    feature_bins: Sequence[FeatureBins], resolve_input: InputResolver, dialect: Dialect
) -> list[BinLookup]:
    """Return a lookup for each of `feature_bins`, which reads its feature by `resolve_input`.

    The features with the most constants get the joins, except text where a join would see the padding of CHAR(n).
    """
    lookups = [BinLookup(feature_id, bins, resolve_input) for feature_id, bins in enumerate(feature_bins)]
    joinable_lookups = [
        lookup for lookup in lookups if not (lookup.bins.is_text and dialect.keeps_char_padding)
    ]
    largest_lookups = sorted(joinable_lookups, key=lambda lookup: -len(lookup.rows))[:_MAX_JOINED_FEATURES]
    joined_ids = {lookup.feature_id for lookup in largest_lookups if len(lookup.rows) > _MAX_LITERAL_ROWS}
    return [
        lookup if lookup.feature_id in joined_ids else replace(lookup, is_joined=False) for lookup in lookups
    ]


def build_bin_tables(lookups: Sequence[BinLookup]) -> list[ExportTable]:
    """Return the tables that `lookups` join: one for each data type."""
    joined_lookups = sorted(
        (lookup for lookup in lookups if lookup.is_joined), key=lambda lookup: lookup.table_name
    )
    tables = []
    for table_name, lookup_group in groupby(joined_lookups, key=lambda lookup: lookup.table_name):
        table_lookups = list(lookup_group)
        rows = [*lookup.rows for lookup in table_lookups]
        tables.append(ExportTable(table_name, table_lookups[0].column_types, rows))
    return tables
