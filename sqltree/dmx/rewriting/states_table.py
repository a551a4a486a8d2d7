"""`SELECT DISTINCT column FROM model`: the states of a discrete column, or the buckets of a numeric one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from sqltree.catalog.schema import ModelVersion
from sqltree.catalog.store import Catalog
from sqltree.dmx.cases import IS_TEST_COLUMN, build_model_cases_query
from sqltree.dmx.definitions import MiningColumn, read_model_definition
from sqltree.dmx.nested_tables import build_nested_rows_query
from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.parsing.tokenizer import Token, iter_tokens, replace_output
from sqltree.dmx.rewriting.bindings import list_model_columns
from sqltree.dmx.rewriting.model_table import ModelTable, ModelTableFunction
from sqltree.errors import SqltreeError
from sqltree.sql.dialects import format_select_list

_RANGE_COLUMNS = {"RANGEMIN": "range_min", "RANGEMID": "state", "RANGEMAX": "range_max"}


@dataclass
class StatesTable(ModelTable):
    """A row for each state of the column `column_name`, and a row of NULL for the missing state."""

    column_name: str
    states_query: str  # selects the state, its minimum and its maximum

    @property
    def column_names(self) -> list[str]:
        return [self.column_name]

    @property
    def functions(self) -> Mapping[str, ModelTableFunction]:
        return {name: partial(self._read_range, column) for name, column in _RANGE_COLUMNS.items()}

    def build_query(self) -> str:
        select_list = format_select_list(
            {self.dialect.quote_identifier(self.column_name): "state"} | self.hidden_columns
        )
        return (
            f"SELECT {select_list} FROM ({self.states_query} UNION SELECT NULL, NULL, NULL) "
            "AS states (state, range_min, range_max) ORDER BY state ASC NULLS FIRST"
        )

    def _read_range(self, range_column: str, arguments: TokenStream) -> str:
        arguments.read_name("a column")
        while arguments.accept_keys("."):
            arguments.read_name("a column")
        return self.add_hidden_column(f"sqltree_{range_column}", range_column)


def bind_states(
    catalog: Catalog, model_version: ModelVersion, alias: str, tokens: Sequence[Token]
) -> StatesTable:
    """Return the states of the one column of `model_version` that the select list `tokens` names.

    A nested column is written `table.column`. Its table's name is removed from the output of `tokens`.
    """
    dialect, definition = catalog.engine.dialect, read_model_definition(model_version)
    name_by_key = {name.lower(): name for name in list_model_columns(model_version)}
    table_by_key = {table.name.lower(): table for table in definition.nested_tables}
    named_columns: dict[str, MiningColumn | None] = {}  # each column's nested table
    all_tokens = list(iter_tokens(tokens))
    for index, token in enumerate(all_tokens):
        if not token.is_name or all_tokens[index - 1].key == "AS":
            continue
        table = (
            table_by_key.get(all_tokens[index - 2].value.lower())
            if all_tokens[index - 1].key == "."
            else None
        )
        if table:
            named_columns[table.record_type.get_field(token.value)] = table
            replace_output(all_tokens[index - 2 : index], "")
        elif token.value.lower() in name_by_key.keys() - table_by_key.keys():
            named_columns[name_by_key[token.value.lower()]] = None
    if len(named_columns) != 1:
        raise SqltreeError(
            f"SELECT DISTINCT lists the states of one column of the mining model {model_version.name!r}. "
            f"Name one of {', '.join(map(repr, name_by_key.values()))}."
        )
    [(column_name, table)] = named_columns.items()
    return StatesTable(
        alias, dialect, column_name, _build_states_query(catalog, model_version, column_name, table)
    )


def _build_states_query(
    catalog: Catalog, model_version: ModelVersion, column_name: str, table: MiningColumn | None
) -> str:
    """Return a query for each state of a column, with its minimum and maximum. `table` is its nested table, if any."""
    dialect, definition = catalog.engine.dialect, read_model_definition(model_version)
    targets = {model.target.name: model.target for model in model_version.get_trained_models()}
    if not table and (edges := definition.bucket_edges.get(column_name)):
        return " UNION ".join(
            f"SELECT {', '.join(map(dialect.format_double, (lower / 2 + upper / 2, lower, upper)))}"
            for lower, upper in pairwise(edges)
        )
    if not table and (target := targets.get(column_name)) and target.classes:
        labels = (dialect.format_literal(label, target.data_type) for label in target.classes)
        return " UNION ".join(
            f"SELECT {', '.join([dialect.cast(label, target.sql_type)] * 3)}" for label in labels
        )
    column = next(
        (c for c in (table.nested_columns if table else definition.columns) if c.name == column_name), None
    )
    if not (column and model_version.structure) or (column.content_type == "KEY" and not table):
        raise SqltreeError(
            f"The mining model {model_version.name!r} keeps no states of {column_name!r}: it has those of a target's "
            "classes and of declared columns other than the KEY. Select the column from the source."
        )
    cases_table = catalog.get_structure(model_version.structure).cases_table
    query = build_model_cases_query(definition, cases_table, dialect, f"NOT {IS_TEST_COLUMN}")
    if table:
        query = build_nested_rows_query(query, table.name, table.record_type, {}, dialect)
    value_sql = dialect.quote_identifier(column_name)
    if column.content_type != "CONTINUOUS":
        return f"SELECT {value_sql}, {value_sql}, {value_sql} FROM ({query}) AS cases"
    minimum_sql, maximum_sql = f"min({value_sql})", f"max({value_sql})"
    divisor_sql = "2" if column.dmx_type == "DATE" else dialect.format_double(2)
    midpoint_sql = f"{minimum_sql} + ({maximum_sql} - {minimum_sql}) / {divisor_sql}"
    return f"SELECT {midpoint_sql}, {minimum_sql}, {maximum_sql} FROM ({query}) AS cases"
