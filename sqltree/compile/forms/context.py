"""What every table form is built from, and the SQL of a feature's bin that they share."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqltree.compile.predicates import InputResolver
from sqltree.compile.tables.exit_table import ExitTable
from sqltree.compile.tables.feature_bins import FeatureBins
from sqltree.compile.tables.node_table import get_node_table
from sqltree.compile.tables.routing import RoutingTable
from sqltree.compile.tables.storage import ModelTable, TableStorage
from sqltree.sql.builders import normalize_for_comparison, render_sql
from sqltree.sql.dialects import EngineDialect


@dataclass(frozen=True)
class FormContext:
    """The tables of one scoring query, and how it reads them. The names that it adds to a row start with `prefix`."""

    routing: RoutingTable
    exits: ExitTable
    dialect: EngineDialect
    storage: TableStorage
    resolve_input: InputResolver
    prefix: str

    def read_relation(self, table: ModelTable) -> str:
        return self.storage.build_relation(table, self.dialect)

    def read_array(self, table: ModelTable, column_name: str) -> str:
        return self.storage.build_array(table, column_name, self.dialect)

    def render_inputs(self) -> list[str]:
        """Return the SQL of each feature's value, normalized for comparison, in the order of `routing.feature_bins`."""
        features = (bins.feature for bins in self.routing.feature_bins)
        return [
            render_sql(normalize_for_comparison(self.resolve_input(feature), feature.data_type), self.dialect)
            for feature in features
        ]


def build_bin_sql(
    bins: FeatureBins, value_sql: str, position_sql: str | None, dialect: EngineDialect, missing_sql: str
) -> str:
    """Return SQL for the bin of the normalized `value_sql`, or `missing_sql` if it is NULL.

    `position_sql` is the value's 1-based position among the categories of a text feature, or NULL if it is absent.
    """

    def search_bounds(first_bin: int, last_bin: int) -> str:
        if first_bin == last_bin:
            return str(first_bin)
        middle_bin = (first_bin + last_bin) // 2
        bound = bins.bounds[middle_bin]
        is_below = dialect.build_comparison(
            value_sql, "<" if bound.strict else "<=", bound.value, bins.feature.data_type
        )
        lower_sql, upper_sql = search_bounds(first_bin, middle_bin), search_bounds(middle_bin + 1, last_bin)
        return f"CASE WHEN {is_below} THEN {lower_sql} ELSE {upper_sql} END"

    bin_sql = f"COALESCE({position_sql}, 0)" if position_sql else search_bounds(0, len(bins.bounds))
    return f"CASE WHEN {value_sql} IS NULL THEN {missing_sql} ELSE {bin_sql} END"


def build_keys_sql(
    context: FormContext, values_sql: Sequence[str], positions_sql: Sequence[str | None]
) -> str:
    """Return SQL for the array of a row's keys in the node table.

    `values_sql` and `positions_sql` have the arguments of `build_bin_sql` for each feature.
    """
    dialect, keys_sql = context.dialect, []
    for feature_index, is_missing_low in get_node_table(context.routing).keys:
        bins, value_sql = context.routing.feature_bins[feature_index], values_sql[feature_index]
        missing_sql = dialect.cast("'-Infinity'" if is_missing_low else "'NaN'", "DOUBLE")
        if bins.double_thresholds is None:
            keys_sql.append(
                build_bin_sql(bins, value_sql, positions_sql[feature_index], dialect, missing_sql)
            )
        else:
            keys_sql.append(f"COALESCE({dialect.cast(value_sql, 'DOUBLE')}, {missing_sql})")
    return dialect.build_array(keys_sql)
