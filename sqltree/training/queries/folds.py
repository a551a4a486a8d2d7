"""Assign encoded rows to the folds with which one fit prunes, winnows or stops early.

The validation unit decides what may be divided:

- Rows with one `unit_hash`, which are copies or have one key, are in one fold.
- A row with a sample weight is in one fold, but rows that coincide fall independently.
- Otherwise identical rows fall independently too, and a weight of 3 falls like three rows.
"""

from dataclasses import dataclass, replace

from sqltree.engines.base import Engine
from sqltree.engines.temp_tables import TempTableScope
from sqltree.learn.objectives import Objective
from sqltree.sql.dialects import EngineDialect
from sqltree.training.preprocessing.bit_packing import EncodedTable
from sqltree.training.preprocessing.staging import compile_weight_sum
from sqltree.training.queries.forward_folds import ForwardFolds, plan_forward_folds
from sqltree.training.queries.row_hashing import (
    MIN_DISTINCT_FRACTION,
    compile_hash_fold,
    compile_observation_key,
    compile_target_key,
    compile_target_position,
    format_ascending_order,
    has_sample_weights,
)

VALIDATION_FOLD = 0  # the fold of a single holdout, or of a separate validation source's rows

_MAX_ROWS_TO_SORT = 200_000
_MIN_ROW_GROUPS_TO_HASH = 10_000  # this many units fill the folds evenly enough without sorting


@dataclass(frozen=True)
class FoldedRows:
    """A relation with the bit-packed feature columns, `target`, a `weight` if `is_weighted`, and each row's fold.

    The fold is the column `fold`, unless `forward_folds` defines it by date.
    """

    relation_sql: str
    is_weighted: bool
    forward_folds: ForwardFolds | None = None

    def compile_predicate(self, fold_sql: str, inside: bool) -> str:
        """Return a SQL predicate for the validation rows of the fold `fold_sql` if `inside`, and else for its
        training rows.
        """
        if self.forward_folds:
            return self.forward_folds.compile_predicate(fold_sql, inside)
        return f"fold {'=' if inside else '<>'} {fold_sql}"


@dataclass(frozen=True)
class FoldAssigner:
    """Divides tables among `fold_count` folds, balancing the classes of a small table if `stratified`."""

    temp_tables: TempTableScope
    objective: Objective
    fold_count: int
    seed: int
    stratified: bool

    def assign_folds(self, table: EncodedTable, is_holdout: bool) -> FoldedRows:
        """Return the rows of `table` with a fold each. `is_holdout` means that only one fold will be used for
        validation.
        """
        if folds := self.assign_declared_folds(table, is_holdout):
            return folds
        dialect, keeps_weights_whole = self._engine.dialect, has_sample_weights(table)
        if table.row_count > _MAX_ROWS_TO_SORT and (keeps_weights_whole or not table.is_weighted):
            columns = f"{table.word_columns}, {compile_target_position(dialect, table.target_range)}"
            row_hash = dialect.hash_values_twice(columns, str(self.seed))
            if self._estimate_distinct_count(table, row_hash) > MIN_DISTINCT_FRACTION * table.row_count:
                return self._assign_by_hash(table, columns)
        if keeps_weights_whole:
            observation_table, _ = self.temp_tables.create_table(
                "observations",
                f"SELECT {table.word_columns}, {table.target_columns}, weight, "
                f"{dialect.hash_values(compile_observation_key(table))} AS unit_hash "
                f"FROM {table.relation_sql} AS encoded",
            )
            return self._assign_folds_by_row_group(replace(table, relation_sql=observation_table))
        return self._divide_weights_among_folds(table)

    def assign_declared_folds(self, table: EncodedTable, is_holdout: bool) -> FoldedRows | None:
        """Return the folds that the validation rows, dates or row groups (`unit_hash`) of `table` determine, or None
        without any.

        The result keeps all the columns of `table`. Validation rows take precedence: they form `VALIDATION_FOLD`, and
        all other rows form one further fold. `is_holdout` says that only `VALIDATION_FOLD` will be validated.
        """
        if table.has_validation:
            return select_holdout(table, "is_validation", compile_known_target_filter(self.objective))
        forward_folds = plan_forward_folds(self._engine, table, self.fold_count, is_holdout)
        unit_folds = self._assign_folds_by_row_group(table) if table.has_unit_hash else None
        if not forward_folds:
            return unit_folds
        relation_sql = forward_folds.add_period_column((unit_folds or table).relation_sql)
        return FoldedRows(relation_sql, table.is_weighted, forward_folds)

    @property
    def _engine(self) -> Engine:
        return self.temp_tables.engine

    def _estimate_distinct_count(self, table: EncodedTable, value_sql: str) -> int:
        [(distinct_count,)] = self._engine.fetch_all(
            f"SELECT {self._engine.dialect.approx_count_distinct(value_sql)} FROM {table.relation_sql} AS encoded"
        )
        return int(distinct_count)

    def _assign_by_hash(self, table: EncodedTable, columns_sql: str) -> FoldedRows:
        fold_sql = compile_hash_fold(self._engine.dialect, columns_sql, self.seed, self.fold_count)
        return FoldedRows(
            f"(SELECT *, {fold_sql} AS fold FROM {table.relation_sql} AS encoded)", table.is_weighted
        )

    def _assign_folds_by_row_group(self, table: EncodedTable) -> FoldedRows:
        """Assign folds so that rows with equal `unit_hash`, which are duplicates or share an entity key, are in the
        same fold.
        """
        if (
            table.row_count > _MAX_ROWS_TO_SORT
            and self._estimate_distinct_count(table, "unit_hash") >= _MIN_ROW_GROUPS_TO_HASH
        ):
            return self._assign_by_hash(table, "unit_hash")
        order_by_sql = (
            f"{self._engine.dialect.hash_values_twice('unit_hash', str(self.seed))} ASC, unit_hash ASC"
        )
        if self.stratified:
            order_by_sql = f"avg(target) ASC, {order_by_sql}"
        fold_sql = f"CAST((row_number() OVER (ORDER BY {order_by_sql}) - 1) % {self.fold_count} AS INTEGER)"
        folded_table, _ = self.temp_tables.create_table(
            "folds",
            f"SELECT encoded.*, fold FROM {table.relation_sql} AS encoded JOIN (\n"
            f"  SELECT unit_hash AS folded_hash, {fold_sql} AS fold "
            f"FROM {table.relation_sql} AS unit_rows GROUP BY unit_hash\n) AS units ON unit_hash = folded_hash",
        )
        return FoldedRows(folded_table, table.is_weighted)

    def _divide_weights_among_folds(self, table: EncodedTable) -> FoldedRows:
        """Return a temporary table in which identical rows of `table` are merged, and each one's total weight is
        divided at random among the folds.
        """
        dialect, columns = self._engine.dialect, f"{table.word_columns}, target_key"
        row_hash = dialect.hash_values_twice(columns, str(self.seed))
        first_fold_sql = compile_hash_fold(dialect, columns, self.seed, self.fold_count)
        # round-robin assignment equalizes the folds' sizes and classes
        if table.row_count <= _MAX_ROWS_TO_SORT:
            order_by_sql = f"{row_hash} ASC, {format_ascending_order(columns)}"
            if self.stratified:
                order_by_sql = f"target ASC, {order_by_sql}"
            first_fold_sql = (
                f"CAST(row_number() OVER (ORDER BY {order_by_sql}) % {self.fold_count} AS INTEGER)"
            )
        undated_table = replace(table, has_date=False)
        query = _build_fold_weight_query(dialect, undated_table, row_hash, first_fold_sql, self.fold_count)
        return FoldedRows(self.temp_tables.create_table("folds", query)[0], True)


def is_holdout_too_small(table: EncodedTable) -> bool:
    """Return whether `table` is small and must be split both by date and by entity or duplicate group, which leaves a
    single holdout too few rows.
    """
    return table.has_date and table.has_unit_hash and table.row_count <= _MAX_ROWS_TO_SORT


def select_holdout(table: EncodedTable, predicate: str, where_clause: str = "") -> FoldedRows:
    """Put the rows for which `predicate` is true in `VALIDATION_FOLD`, and all others in one further fold."""
    return FoldedRows(
        f"(SELECT *, CASE WHEN {predicate} THEN {VALIDATION_FOLD} ELSE 1 END AS fold "
        f"FROM {table.relation_sql} AS encoded{where_clause})",
        table.is_weighted,
    )


def compile_known_target_filter(objective: Objective) -> str:
    """Return a WHERE clause that drops validation rows of a class absent from training; empty for regression."""
    predicate = objective.compile_known_target_predicate("target")
    return f" WHERE {predicate}" if predicate else ""


def _build_fold_weight_query(
    dialect: EngineDialect, table: EncodedTable, row_hash_sql: str, first_fold_sql: str, fold_count: int
) -> str:
    """Return a query that merges identical rows, and randomly divides their total weight among folds in pieces of
    about 1.

    The counts must vary as in a multinomial draw: folds with identical contents would validate every spurious split.
    A few pieces are drawn one by one, the first going to the fold `first_fold_sql`. Many are divided evenly, and each
    fold then transfers a random number to the next, which gives a binomial variance. `row_hash_sql` seeds the draws.
    """
    columns = f"{table.word_columns}, {table.target_columns}"

    def compile_random_integer(draw_index_sql: str) -> str:
        return dialect.hash_values_twice("row_hash", draw_index_sql)

    def compile_transfer(draw_index_sql: str) -> str:
        uniform_sql = (
            f"({dialect.cast(f'{compile_random_integer(draw_index_sql)} % 2001', 'DOUBLE')} / 1000 - 1)"
        )
        return f"round(sqrt(unit_count * {1.5 * (fold_count - 1)} / {fold_count**2}) * {uniform_sql})"

    even_share_sql = dialect.integer_divide(f"unit_count + {fold_count - 1} - draw_index", fold_count)
    fold_unit_count_sql = (
        f"{even_share_sql} + {compile_transfer('draw_index')} - "
        f"{compile_transfer(f'(draw_index + 1) % {fold_count}')}"
    )
    draw_series_sql = dialect.build_series(
        "0", f"CASE WHEN has_few_units THEN unit_count ELSE {fold_count} END"
    )
    total_weight = compile_weight_sum(dialect, table.is_weighted)
    return f"""SELECT {columns},
  CAST(CASE WHEN has_few_units AND draw_index > 0 THEN {compile_random_integer("draw_index")}
    ELSE first_fold + draw_index END % {fold_count} AS INTEGER) AS fold,
  sum(CASE WHEN has_few_units THEN 1 ELSE {fold_unit_count_sql} END) * min(total_weight / unit_count) AS weight
FROM (
  SELECT *, {draw_series_sql} AS draw_index FROM (
    SELECT *, unit_count < {10 * fold_count} AS has_few_units, {row_hash_sql} AS row_hash, {first_fold_sql} AS first_fold FROM (
      SELECT {columns}, {compile_target_key(table)} AS target_key,
        {total_weight} AS total_weight, greatest(CAST(ceil({total_weight}) AS BIGINT), 1) AS unit_count
      FROM {table.relation_sql} AS encoded GROUP BY {columns}) AS distinct_rows) AS hashed) AS draws
GROUP BY {columns}, fold"""
