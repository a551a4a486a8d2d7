"""Each aggregate function in terms of counts, exact sums and extremes, and their query for a table without times."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from sqltree.compile.related.rows import RelatedRows
from sqltree.model.related import AggregateFunction, RelatedDerivation
from sqltree.model.schema import DataType

# A scaled value of more digits counts as NULL, as an infinite one does. Sums then fit in 38 digits.
_MAX_SCALED_DIGITS = 28


class Aggregator(ABC):
    """Builds the query that computes `derivations` of one table from its `rows`.

    `lookups_name` is a relation with the result of `rows.build_lookup_query`.
    """

    def __init__(
        self, rows: RelatedRows, derivations: Sequence[RelatedDerivation], lookups_name: str
    ) -> None:
        self._rows, self._derivations, self._dialect = rows, derivations, rows.dialect
        self._lookups_name = lookups_name
        self._visible_rows_sql = rows.build_visible_rows(lookups_name)

    @abstractmethod
    def build_query(self) -> str:
        """Return a query for the keys, the cutoff if the table has times, and each derivation's output column."""

    @abstractmethod
    def _aggregate(self, function_name: str, value_sql: str, window: int | None) -> str:
        """Return SQL for the COUNT, SUM, MIN or MAX of `value_sql` over a case's rows in `window`."""

    @abstractmethod
    def _count_distinct(self, value_sql: str, window: int | None) -> str:
        """Return SQL for the number of distinct values of `value_sql` among a case's rows in `window`."""

    def _compile_outputs(self) -> str:
        """Return a select list with the output column of each derivation."""
        outputs = []
        for derivation in self._derivations:
            value_sql = self._compile_derivation(derivation)
            if derivation.data_type is DataType.BOOLEAN:
                value_sql = f"({value_sql} > 0)"
            outputs.append(f"{value_sql} AS {derivation.output_column.name}")
        return ",\n  ".join(outputs)

    def _compile_derivation(self, derivation: RelatedDerivation) -> str:
        """Return SQL for the value of `derivation`, in which a boolean is a number."""
        dialect, window = self._dialect, derivation.window
        column_sql = self._rows.value_names[derivation.column] if derivation.column else "1"
        value_sql = self._apply_filter(derivation, column_sql)
        match derivation.function:
            case AggregateFunction.COUNT | AggregateFunction.EXISTS:
                return self._aggregate("COUNT", value_sql, window)
            case AggregateFunction.COUNT_DISTINCT:
                return self._count_distinct(value_sql, window)
            case AggregateFunction.MIN | AggregateFunction.MAX:
                return self._aggregate(derivation.function.upper(), value_sql, window)
        # A sum of integers does not depend on the order of the rows, and running totals subtract exactly.
        factor_sql = dialect.format_double(float(f"1e{derivation.scale}"))
        limit_sql = dialect.format_double(float(f"1e{_MAX_SCALED_DIGITS - derivation.scale}"))
        double_sql = dialect.cast(value_sql, "DOUBLE")
        is_finite_sql = f"ABS({double_sql}) < {limit_sql}"
        term_sql = (
            f"CASE WHEN {is_finite_sql} THEN {dialect.cast(f'{double_sql} * {factor_sql}', 'HUGEINT')} END"
        )
        sum_sql = f"{dialect.cast(self._aggregate('SUM', term_sql, window), 'DOUBLE')} / {factor_sql}"
        if derivation.function is AggregateFunction.SUM:
            return sum_sql
        count_sql = self._aggregate("COUNT", f"CASE WHEN {is_finite_sql} THEN 1 END", window)
        return f"{sum_sql} / NULLIF({count_sql}, 0)"

    def _apply_filter(self, derivation: RelatedDerivation, value_sql: str) -> str:
        """Return SQL that is `value_sql` for the rows that `derivation` selects, and otherwise NULL."""
        if not derivation.filter:
            return value_sql
        return f"CASE WHEN {self._rows.compile_filter(derivation.filter)} THEN {value_sql} END"


class KeyAggregator(Aggregator):
    """Aggregates a table without times, in one GROUP BY."""

    def build_query(self) -> str:
        keys_sql = self._rows.keys_sql
        return (
            f"SELECT {keys_sql},\n  {self._compile_outputs()}\n"
            f"FROM {self._visible_rows_sql} AS visible_rows GROUP BY {keys_sql}"
        )

    def _aggregate(self, function_name: str, value_sql: str, window: int | None) -> str:
        return f"{function_name}({value_sql})"

    def _count_distinct(self, value_sql: str, window: int | None) -> str:
        return f"COUNT(DISTINCT {value_sql})"
