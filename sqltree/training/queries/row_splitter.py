"""Divide a source's own rows among folds, for train/test splits and cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqltree.engines.temp_tables import TempTableScope, make_unique_name
from sqltree.model.schema import DataType
from sqltree.sources.source import Column, Source
from sqltree.sources.weights import build_weight_sql
from sqltree.sql.dialects import EngineDialect
from sqltree.training.validation_unit import ValidationUnit, compile_value_hash

_MIN_VARIANCE_FOR_NORMAL_APPROXIMATION = (
    9  # from this variance, a binomial draw uses the normal approximation
)


@dataclass(frozen=True)
class FoldAssignment:
    """A temporary copy of a source in which each row is in one fold, or has its integer weight divided among the
    folds.

    `columns` are the source's columns. `unit_counts` has, for each fold, SQL for how many of a row's copies are in
    that fold. A row counts as one copy, or as `weight` copies if that column is set and holds an integer.
    """

    table: str
    dialect: EngineDialect
    columns: tuple[Column, ...]
    unit_counts: tuple[str, ...]
    weight: Column | None = None

    def select_folds(self, folds: Sequence[int]) -> str:
        """Return a query for the rows in `folds`, with the source's columns and each row's share of its weight."""
        copy_count_sql = " + ".join(self.unit_counts[fold] for fold in folds)
        select_items = []
        for column in self.columns:
            select_item = name = self.dialect.quote_identifier(column.name)
            if column == self.weight:
                is_unbounded_decimal = column.sql_type == "DECIMAL"  # PostgreSQL's, with any number of digits
                fold_weight_sql = (
                    copy_count_sql
                    if is_unbounded_decimal
                    else self.dialect.cast(copy_count_sql, column.sql_type)
                )
                select_item = (
                    f"CASE WHEN {_compile_observation_count(column, self.dialect)} > 1 "
                    f"THEN {fold_weight_sql} ELSE {name} END AS {name}"
                )
            select_items.append(select_item)
        return f"SELECT {', '.join(select_items)} FROM {self.table} WHERE {copy_count_sql} > 0"


@dataclass(frozen=True)
class ShuffledUnits:
    """A relation of a source's rows, and an ORDER BY list that shuffles them while tying the rows that must share a
    fold.
    """

    relation_sql: str
    order_sql: str

    @property
    def unit_index_sql(self) -> str:
        """SQL for the 0-based index, in shuffled order, of a row's unit (the group of rows that must share a fold)."""
        return f"(dense_rank() OVER (ORDER BY {self.order_sql}) - 1)"

    @property
    def cumulative_row_count_sql(self) -> str:
        """SQL for the running row count in shuffled order, through the end of the group of rows that share the row's
        fold.
        """
        return f"count(*) OVER (ORDER BY {self.order_sql})"


def make_rescannable(temp_tables: TempTableScope, source: Source) -> Source:
    """Return `source`, or a temporary copy of it if a second scan may be slow or give other rows."""
    if source.is_rescannable:
        return source
    table, _ = temp_tables.create_table("source", f"SELECT * FROM {source.sql} AS source_rows")
    return replace(source, sql=table, is_rescannable=True)


class RowSplitter:
    """Divides the rows of `source` among folds, reproducibly for a given `seed`. Each assignment reads it once.

    The rows of one `unit` share a random number. An independent row's is a hash of its values and of its row number
    among identical rows. Identical rows are interchangeable, so the result does not depend on how they are numbered.
    The columns `quantities` order that numbering and are not hashed, so that their scale has no effect.
    """

    def __init__(
        self,
        temp_tables: TempTableScope,
        source: Source,
        seed: int,
        unit: ValidationUnit,
        quantities: Sequence[Column] = (),
    ) -> None:
        self._temp_tables, self._dialect = temp_tables, temp_tables.engine.dialect
        self._source, self._seed, self._unit, self._quantities = source, seed, unit, quantities
        self._stored_columns = source.expose_hidden_columns().columns
        self._columns = ", ".join(
            self._dialect.quote_identifier(column.name) for column in self._stored_columns
        )

    def compile_column(self, column: Column) -> str:
        """Return SQL for `column`, normalized for comparison as in training. An unsupported type becomes text."""
        return self._dialect.normalize_value(
            self._dialect.quote_identifier(column.name), column.data_type or DataType.TEXT
        )

    def compile_key_sample_predicate(self, key: Column, fraction: float) -> str:
        """Return a predicate that is true for about `fraction` of the values of `key`, and of the rows without one.

        It compares an MD5 of the seed and the key, which is the same on every engine and version.
        """
        dialect = self._dialect
        key_text, row_text = (
            dialect.cast(sql, "VARCHAR") for sql in (self.compile_column(key), self._compile_content_hash())
        )
        key_hash = f"md5(concat('{self._seed}:', coalesce({key_text}, {row_text})))"
        return f"{dialect.normalize_value(key_hash, DataType.TEXT)} < '{int(fraction * 16**13):013x}'"

    def shuffle_units(self, stratum: Column | None = None) -> ShuffledUnits:
        """Return an ordering of the units (groups of rows that must share a fold), by the column `stratum` and then
        at random.

        A unit's stratum is the lowest among its rows.
        """
        if not self._unit.has_clustered_rows:
            relation_sql, row_hash = self._add_row_hash()
            stratum_order_items = [f"{self.compile_column(stratum)} ASC NULLS LAST"] if stratum else []
            return ShuffledUnits(relation_sql, ", ".join([*stratum_order_items, f"{row_hash} ASC"]))

        grouping_columns = [self._source.get_column(name) for name in self._unit.column_names]
        unit_hash = self._compile_seeded_hash(grouping_columns)
        if self._unit.key is not None:
            is_null = f"{self.compile_column(grouping_columns[0])} IS NULL"
            unit_hash = f"CASE WHEN {is_null} THEN {self._compile_content_hash()} ELSE {unit_hash} END"
        hash_column, stratum_column = make_unique_name("unit_hash"), make_unique_name("stratum")
        relation_sql = f"(SELECT *, {unit_hash} AS {hash_column} FROM {self._source.sql} AS sqltree_rows)"
        if not stratum:
            return ShuffledUnits(relation_sql, f"{hash_column} ASC")
        stratum_sql = self.compile_column(stratum)
        min_stratum_sql = f"first_value({stratum_sql}) OVER (PARTITION BY {hash_column} ORDER BY {stratum_sql} ASC NULLS LAST)"
        return ShuffledUnits(
            f"(SELECT *, {min_stratum_sql} AS {stratum_column} FROM {relation_sql} AS sqltree_hashed)",
            f"{stratum_column} ASC NULLS LAST, {hash_column} ASC",
        )

    def assign_by_expression(
        self, fold_sql: str, fold_count: int, relation_sql: str | None = None
    ) -> FoldAssignment:
        """Put each row in the fold `fold_sql`, which is evaluated on `relation_sql` or by default on the source."""
        fold_column = make_unique_name("fold")
        table, _ = self._temp_tables.create_table(
            "folds",
            f"SELECT {self._columns}, CAST({fold_sql} AS INTEGER) AS {fold_column} "
            f"FROM {relation_sql or self._source.sql} AS sqltree_rows",
        )
        unit_counts = tuple(f"CAST({fold_column} = {fold} AS INTEGER)" for fold in range(fold_count))
        return FoldAssignment(table, self._dialect, self._stored_columns, unit_counts)

    def assign_by_weight(self, weight: Column, fractions: Sequence[float]) -> FoldAssignment:
        """Divide each integer `weight` among the folds by a multinomial draw with the probabilities `fractions`.

        A row whose weight is not an integer goes to one fold.
        """
        relation_sql, row_hash = self._add_row_hash()
        total_column = make_unique_name("units")
        fold_columns = [f"{total_column}_{fold_index}" for fold_index in range(len(fractions))]
        projections = [{total_column: _compile_observation_count(weight, self._dialect)}]
        for fold_index, fold_fraction in enumerate(fractions):
            copy_count_sql = f"({' - '.join([total_column, *fold_columns[:fold_index]])})"  # the last fold takes all the rest
            if fold_index < len(fractions) - 1:
                fold_hash = self._dialect.hash_values_twice(row_hash, str(fold_index))
                copy_count_sql = self._compile_binomial_draw(
                    copy_count_sql, fold_fraction / sum(fractions[fold_index:]), fold_hash
                )
            projections.append({fold_columns[fold_index]: copy_count_sql})
        from_item = self._dialect.add_projections(relation_sql, projections)
        table, _ = self._temp_tables.create_table(
            "folds", f"SELECT {self._columns}, {', '.join(fold_columns)} FROM {from_item}"
        )
        return FoldAssignment(table, self._dialect, self._stored_columns, tuple(fold_columns), weight)

    def _add_row_hash(self) -> tuple[str, str]:
        """Return a relation of the source's rows with an independent random integer each, and that column's name."""
        dialect = self._dialect
        content_column, hash_column = make_unique_name("content_hash"), make_unique_name("row_hash")
        hashed_sql = f"(SELECT *, {self._compile_content_hash()} AS {content_column} FROM {self._source.sql} AS sqltree_rows)"
        order_by_sql = (
            ", ".join(f"{self.compile_column(column)} ASC NULLS LAST" for column in self._quantities)
            or f"{content_column} ASC"
        )
        duplicate_number = f"row_number() OVER (PARTITION BY {content_column} ORDER BY {order_by_sql})"
        row_hash = dialect.hash_values_twice(content_column, duplicate_number)
        return f"(SELECT *, {row_hash} AS {hash_column} FROM {hashed_sql} AS sqltree_hashed)", hash_column

    def _compile_content_hash(self) -> str:
        return self._compile_seeded_hash(
            [column for column in self._source.columns if column not in self._quantities]
        )

    def _compile_seeded_hash(self, columns: Sequence[Column]) -> str:
        value_hash = compile_value_hash(
            self._dialect, [self.compile_column(column) for column in columns] or ["0"]
        )
        return self._dialect.hash_values_twice(str(self._seed + 1), value_hash)

    def _compile_binomial_draw(self, trials_sql: str, probability: float, hash_sql: str) -> str:
        """Return SQL for a draw from Binomial(`trials_sql`, `probability`), seeded by `hash_sql`."""
        dialect = self._dialect

        def compile_uniform(draw_index: str) -> str:
            random_bits = f"{dialect.hash_values_twice(hash_sql, draw_index)} % {2**52}"
            return f"(({dialect.cast(random_bits, 'DOUBLE')} + 0.5) / {2**52})"

        trial_variable, probability_sql = make_unique_name("trial"), dialect.format_double(probability)
        exact_draw_sql = dialect.count_range_matches(
            trial_variable, trials_sql, f"{compile_uniform(trial_variable)} < {probability_sql}"
        )
        variance_sql = f"{trials_sql} * {dialect.format_double(probability * (1 - probability))}"
        # The Box-Muller transform.
        standard_normal_sql = (
            f"sqrt(-2 * ln({compile_uniform('1')})) * cos(2 * pi() * {compile_uniform('2')})"
        )
        approximate_draw_sql = (
            f"CAST(floor({trials_sql} * {probability_sql} + "
            f"sqrt({variance_sql}) * {standard_normal_sql} + 0.5) AS BIGINT)"
        )
        return (
            f"CASE WHEN {variance_sql} < {_MIN_VARIANCE_FOR_NORMAL_APPROXIMATION} THEN {exact_draw_sql} "
            f"ELSE least({trials_sql}, greatest(0, {approximate_draw_sql})) END"
        )


def _compile_observation_count(weight: Column, dialect: EngineDialect) -> str:
    """Return SQL for the number of observations that a row counts as: its `weight` if that is a positive integer,
    else 1.
    """
    weight_sql = build_weight_sql(weight, dialect)
    is_integer = f"{weight_sql} BETWEEN 1 AND 1e15 AND {weight_sql} = floor({weight_sql})"
    return f"CASE WHEN {is_integer} THEN CAST({weight_sql} AS BIGINT) ELSE 1 END"
