"""Select the columns that a fit reads under generated names, and copy a source that cannot be scanned twice."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial

from sqltree.engines.temp_tables import TempTableScope
from sqltree.model.schema import DataType, Feature, list_input_columns
from sqltree.sources.source import Source
from sqltree.sql.features import build_feature_sql
from sqltree.training.preprocessing.column_statistics import ColumnProfiler
from sqltree.training.preprocessing.columns import compile_training_value
from sqltree.training.preprocessing.star_recognition import recognize_star_join
from sqltree.training.preprocessing.star_tables import DimensionTable, join_dimensions, stage_star_join
from sqltree.training.preprocessing.value_ranges import check_integer_range


class SelectedRows:
    """The rows of `source` and of an optional `validation` source, with aliased columns.

    Both sources must have the columns `names`. The columns `training_names` are NULL in the validation rows.

    Attributes:
        relation_sql: Has the columns `column_0`, `column_1`, ... and `is_validation`. It reads a temporary copy
            of whatever may give other rows on a second scan.
        dimensions: The dimensions of a star join, whose columns are copied once for each of their rows, not for each
            fact. `relation_sql` also has their keys.
        reads_user_table: Whether `relation_sql` reads a table that other connections can change.
    """

    def __init__(
        self,
        temp_tables: TempTableScope,
        source: Source,
        validation: Source | None,
        names: Sequence[str],
        training_names: Sequence[str],
    ) -> None:
        self.temp_tables, engine = temp_tables, temp_tables.engine
        for name in names:
            check_integer_range(engine, source, source.get_column(name))
        self.source, self.has_validation, self._dialect = source, validation is not None, engine.dialect
        self._shared_names, all_names = set(names), list(dict.fromkeys([*names, *training_names]))
        self._aliases = {name: f"column_{index}" for index, name in enumerate(all_names)}
        self._reads_in_place = source.is_rescannable and not validation and engine.has_repeatable_reads()
        self.reads_user_table = self._reads_in_place and source.is_table
        self.dimensions: tuple[DimensionTable, ...] = ()
        query = self._select_columns(source, all_names, is_validation=False)
        if validation:
            query += "\nUNION ALL\n" + self._select_columns(validation, all_names, is_validation=True)
        if self._reads_in_place:
            self._facts_sql = f"({query})"
        elif not validation and (star_join := recognize_star_join(engine, source, all_names)):
            self._facts_sql, self.dimensions = stage_star_join(
                temp_tables, star_join, all_names, partial(self._compile_select_item, source)
            )
            self.reads_user_table = star_join.is_rescannable
        else:
            self._facts_sql, _ = temp_tables.create_table("source", query)
        self.relation_sql = join_dimensions(self._facts_sql, self.dimensions, all_names)

    def get_alias(self, name: str) -> str:
        """Return the alias of the column or derived feature `name`."""
        return self._aliases[name]

    def compile_column(self, name: str) -> str:
        """Return SQL for the training value of the column `name`. An unsupported type becomes text."""
        data_type = self.source.get_column(name).data_type or DataType.TEXT
        return compile_training_value(self._dialect, self._aliases[name], data_type)

    def select_features(self, features: Sequence[Feature]) -> str:
        """Return `relation_sql` with an aliased column added for each derived feature in `features`, and register the
        aliases.
        """
        for feature in features:
            self._aliases.setdefault(feature.name, f"column_{len(self._aliases)}")
        return self._add_derived_columns(self.relation_sql, features)

    def select_feature_subset(self, features: Collection[Feature], other_names: Sequence[str]) -> str:
        """Return SQL for a relation with the aliased columns of `features` and the columns `other_names`. It omits
        other columns where they would cost parsing or a join.
        """
        names = dict.fromkeys([*(column.name for column in list_input_columns(features)), *other_names])
        if self._reads_in_place:
            relation_sql = f"({self._select_columns(self.source, names, is_validation=False)})"
        else:
            relation_sql = join_dimensions(self._facts_sql, self.dimensions, names)
        return self._add_derived_columns(relation_sql, features)

    def select_dimension_features(self, dimension: DimensionTable, features: Iterable[Feature]) -> str:
        """Return SQL for the rows of `dimension`, with an aliased column added for each of its derived `features`."""
        return self._add_derived_columns(dimension.table, features)

    def find_dimension(self, feature: Feature) -> DimensionTable | None:
        """Return the dimension that has all the input columns of `feature`, if there is one."""
        names = {column.name for column in feature.input_columns}
        return next((dimension for dimension in self.dimensions if names <= dimension.column_names), None)

    def create_profiler(self, relation_sql: str, features: Iterable[Feature]) -> ColumnProfiler:
        """Return the profiler of `features` in `relation_sql`, which one of the `select_` methods returned."""
        reads_table = self.reads_user_table or not self._reads_in_place
        return ColumnProfiler(
            self.temp_tables.engine,
            relation_sql,
            {self.get_alias(feature.name): feature for feature in features},
            self._dialect.has_min_max_statistics and reads_table,
        )

    def describe_training_rows(self) -> Source:
        """Return a source of the training rows that is cheap to scan, with the columns' own names."""
        columns = tuple(column for column in self.source.columns if column.name in self._aliases)
        select_list = ", ".join(
            f"{self._aliases[column.name]} AS {self._dialect.quote_identifier(column.name)}"
            for column in columns
        )
        query = f"(SELECT {select_list} FROM {self.relation_sql} AS selected WHERE NOT is_validation)"
        return Source(query, self.source.description, columns, is_rescannable=True)

    def _add_derived_columns(self, relation_sql: str, features: Iterable[Feature]) -> str:
        derived_select_items = [
            f"{build_feature_sql(feature, self._dialect, lambda column: self._aliases[column.name])} "
            f"AS {self.get_alias(feature.name)}"
            for feature in features
            if feature.derivation
        ]
        return (
            f"(SELECT *, {', '.join(derived_select_items)} FROM {relation_sql} AS raw_rows)"
            if derived_select_items
            else relation_sql
        )

    def _select_columns(self, source: Source, names: Iterable[str], is_validation: bool) -> str:
        """Return a query for the columns `names` of `source`, aliased and cast to the training source's types."""
        select_items = [
            f"NULL AS {self._aliases[name]}"
            if is_validation and name not in self._shared_names
            else self._compile_select_item(source, name)
            for name in names
        ]
        flag_sql = "true" if is_validation else "false"
        return (
            f"SELECT {', '.join(select_items)}, {flag_sql} AS is_validation FROM {source.sql} AS source_rows"
        )

    def _compile_select_item(self, source: Source, name: str) -> str:
        """Return the select item for the column `name` of `source`, aliased and cast to the training source's type."""
        column, training_column = source.get_column(name), self.source.get_column(name)
        value_sql = self._dialect.quote_identifier(column.name)
        if column.data_type != training_column.data_type:
            value_sql = self._dialect.cast(value_sql, training_column.sql_type)
        if training_column.sql_type == "UHUGEINT" and name in self._shared_names:
            # DuckDB would compare it with a signed integer as a DOUBLE.
            value_sql = self._dialect.cast(value_sql, "HUGEINT")
        return f"{value_sql} AS {self._aliases[name]}"
