"""Forward-chaining folds for the option `date`: each tree is validated on rows later than those it was grown on."""

from dataclasses import dataclass

from sqltree.engines.base import Engine
from sqltree.training.preprocessing.bit_packing import EncodedTable
from sqltree.training.preprocessing.staging import compile_weight_sum

_VALIDATED_FRACTION = 0.5  # of the rows, which several folds share. The earlier rows are only trained on.


@dataclass(frozen=True)
class ForwardFolds:
    """Forward-chaining validation folds, defined by periods of consecutive dates. Period 0 is the latest.

    Fold i trains on the rows before period i, and validates on that period. With `separates_units`, related rows also
    share a value of the column `fold`: fold i then trains without those whose value is i, and validates on their rows
    from that period on.

    Attributes:
        period_starts: The first `date_value` of each period, in descending order. Some rows precede them all.
        fold_count: The number of folds that are validated.
    """

    period_starts: tuple[int, ...]
    fold_count: int
    separates_units: bool

    def add_period_column(self, relation_sql: str) -> str:
        """Return `relation_sql` with a column `period_index`: the period of each row's `date_value`, where 0 is the
        latest.
        """
        when_clauses = " ".join(
            f"WHEN date_value >= {period_start} THEN {period_index}"
            for period_index, period_start in enumerate(self.period_starts)
        )
        return (
            f"(SELECT *, CASE {when_clauses} ELSE {len(self.period_starts)} END AS period_index "
            f"FROM {relation_sql} AS dated)"
        )

    def compile_predicate(self, fold_sql: str, inside: bool) -> str:
        """Return a SQL predicate for the validation rows of the fold `fold_sql` if `inside`, and else for its
        training rows.
        """
        if not self.separates_units:
            return f"period_index {'=' if inside else '>'} {fold_sql}"
        period_sql = f"least({fold_sql}, {len(self.period_starts) - 1})"
        if inside:
            return f"fold = {fold_sql} AND period_index <= {period_sql}"
        return f"fold <> {fold_sql} AND period_index > {period_sql}"


def plan_forward_folds(
    engine: Engine, table: EncodedTable, fold_count: int, is_holdout: bool
) -> ForwardFolds | None:
    """Divide the later half of `table` into at most `fold_count` periods with about equally many rows.

    If `is_holdout`, there is one period, with the latest 1 / `fold_count` of the rows. Rows of one date are in
    the same period. Returns None if the table has no dates, or only one.
    """
    if not table.has_date:
        return None
    dialect = engine.dialect
    period_count = 1 if is_holdout else fold_count
    periods_per_table = fold_count if is_holdout else fold_count / _VALIDATED_FRACTION
    date_weight_sql = compile_weight_sum(dialect, table.is_weighted and not table.keeps_rows_whole)
    later_weight_sql = "sum(date_size) OVER (ORDER BY date_value DESC ROWS UNBOUNDED PRECEDING) - date_size"
    period_index_sql = f"floor(later_size * {dialect.format_double(float(periods_per_table))} / total_size)"
    period_start_rows = engine.fetch_all(
        f"""SELECT min(date_value) FROM (
  SELECT date_value, {period_index_sql} AS period_index FROM (
    SELECT date_value, {later_weight_sql} AS later_size,
      sum(date_size) OVER () AS total_size, min(date_value) OVER () AS first_date
    FROM (SELECT date_value, {date_weight_sql} AS date_size FROM {table.relation_sql} AS encoded GROUP BY date_value) AS dates
  ) AS ranked WHERE date_value > first_date) AS periods
WHERE period_index < {period_count} GROUP BY period_index"""
    )
    if not period_start_rows:
        return None
    period_starts = tuple(sorted((int(period_start) for (period_start,) in period_start_rows), reverse=True))
    return ForwardFolds(
        period_starts, period_count if table.has_unit_hash else len(period_starts), table.has_unit_hash
    )
