"""Adding a model's aggregates of related rows to the source that it scores."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from sqltree.compile.related.query import group_by_table, plan_related_join
from sqltree.compile.related.rows import MICROSECONDS_PER_SECOND, compile_time
from sqltree.engines.base import Engine
from sqltree.engines.temp_tables import TempTableScope
from sqltree.errors import SqltreeError
from sqltree.model.model_data import ModelData
from sqltree.model.related import SECONDS_PER_DAY, RelatedDerivation, RelatedTable
from sqltree.model.schema import InputColumn
from sqltree.sources.coercion import SQL_TYPES, coerce_columns, coerce_input_types, find_absent_date
from sqltree.sources.resolution import resolve_source
from sqltree.sources.source import Column, Source, describe_source

# Cases without a date are scored as of now only if a related row is this recent, or within the shortest window.
_MAX_STALENESS_SECONDS = 31 * SECONDS_PER_DAY


def attach_related_features(engine: Engine, model: ModelData, source: Source) -> Source:
    """Return `source`, which has the model's input types, with a hidden column for each related feature that `model`
    uses.

    If `source` lacks the cases' date, the current date becomes a hidden column too. The related sources are released
    with `source`.
    """
    derivations = model.related_derivations
    if not derivations:
        return source
    relations = {}
    for table, table_derivations in group_by_table(derivations).items():
        related_source = _resolve_related_source(engine, model, table)
        source.dependencies.append(related_source)
        relations[table.name] = select_related_columns(engine, related_source, table_derivations)
    if date := find_absent_date(model, source):
        source = _add_current_date(engine, model, source, date, relations)
    return add_output_columns(engine, source, derivations, relations)


@contextmanager
def open_model_inputs(
    engine: Engine, model: ModelData, source: Source, with_target: bool = False
) -> Iterator[Source]:
    """Yield `source` with the model's input types and related features, for an operation that scans it repeatedly.

    The related features are computed once, if the connection may create a temporary table.
    """
    source = coerce_input_types(engine, model, source, with_target)
    if not model.related_derivations:
        yield source
        return
    with TempTableScope(engine) as temp_tables:
        source = attach_related_features(engine, model, source)
        relation_sql, _ = temp_tables.cache_query("cases", f"SELECT * FROM {source.sql} AS source_rows")
        yield replace(source, sql=relation_sql)


def add_output_columns(
    engine: Engine, source: Source, derivations: Sequence[RelatedDerivation], relations: Mapping[str, str]
) -> Source:
    """Return `source` with the output columns of `derivations` as hidden columns. `relations` has the SQL of each
    related table, by name.
    """
    dialect, cases = engine.dialect, source.expose_hidden_columns()
    join = plan_related_join(
        dialect,
        derivations,
        source.sql,
        relations,
        lambda column: dialect.quote_identifier(cases.get_column(column.name).name),
    )
    output_columns = (
        Column(column.name, SQL_TYPES[column.data_type])
        for column in (derivation.output_column for derivation in derivations)
    )
    return replace(
        source,
        sql=f"(\n{join.build_query()}\n)",
        hidden_columns=(*source.hidden_columns, *output_columns),
        is_rescannable=False,
    )


def select_related_columns(engine: Engine, source: Source, derivations: Sequence[RelatedDerivation]) -> str:
    """Return a subquery of `source` with the columns that `derivations`, all of one table, read.

    They have the names and types that they had in training. Raise SqltreeError if one is absent or of another type.
    """
    table, quote = derivations[0].table, engine.dialect.quote_identifier
    columns = [*table.keys, *(column for derivation in derivations for column in derivation.value_columns)]
    columns += [table.timeline.time] if table.timeline else []
    source = coerce_columns(engine, source, columns)
    select_list = ", ".join(
        f"{quote(source.get_column(name).name)} AS {quote(name)}"
        for name in dict.fromkeys(column.name for column in columns)
    )
    return f"(SELECT {select_list} FROM {source.sql} AS source_rows)"


def get_related_source(engine: Engine, model: ModelData, table: RelatedTable) -> object:
    """Return the source that `model` is bound to for `table`, or else the name of the relation that training read."""
    if table.name in model.related_sources:
        return model.related_sources[table.name]
    if table.relation and (match := engine.find_relation(table.relation)):
        return engine.dialect.quote_qualified_name(match[0])
    cause = (
        f"there is no table or view {'.'.join(table.relation)!r}"
        if table.relation
        else "a stored model does not hold the query, file or data frame that training read"
    )
    raise SqltreeError(
        f"The model reads the related table {table.name!r}, and {cause}. "
        f"Give its rows with related={{{table.name!r}: source}} (--related {table.name}=SOURCE)."
    )


def _resolve_related_source(engine: Engine, model: ModelData, table: RelatedTable) -> Source:
    source = resolve_source(engine, get_related_source(engine, model, table))
    return replace(source, description=f"{source.description} (related as {table.name!r})")


def _add_current_date(
    engine: Engine, model: ModelData, source: Source, date: InputColumn, relations: Mapping[str, str]
) -> Source:
    """Return `source` with the hidden column `date`, which holds the time at which the query runs.

    Raise SqltreeError if the cases or the related rows are evidently historical.
    """
    dialect = engine.dialect
    now_sql = dialect.cast("CURRENT_TIMESTAMP", SQL_TYPES[date.data_type])
    if date.data_type.is_numeric:
        cause = "integer periods have no current value"
    elif source.find_column(model.target.name):
        cause = f"rows with the target {model.target.name!r} would see what happened after them"
    elif not _has_recent_row(engine, model.related_derivations, now_sql, relations):
        cause = "the related tables have no recent row to score as of now"
    else:
        relation_sql = (
            f"(SELECT *, {now_sql} AS {dialect.quote_identifier(date.name)} FROM {source.sql} AS source_rows)"
        )
        date_column = describe_source(engine, relation_sql, source.description, False).columns[-1]
        return replace(source, sql=relation_sql, hidden_columns=(*source.hidden_columns, date_column))
    raise SqltreeError(
        f"There is no column {date.name!r} in {source.description}, and {cause}. "
        f"Add {date.name!r}, the date before which each row sees its related rows."
    )


def _has_recent_row(
    engine: Engine, derivations: Sequence[RelatedDerivation], now_sql: str, relations: Mapping[str, str]
) -> bool:
    dialect = engine.dialect
    for table, table_derivations in group_by_table(derivations).items():
        if not (timeline := table.timeline):
            continue
        shortest_window = min(
            filter(None, (derivation.window for derivation in table_derivations)), default=0
        )
        max_age = max(shortest_window, _MAX_STALENESS_SECONDS) * MICROSECONDS_PER_SECOND
        time_sql = compile_time(
            dialect, timeline, timeline.time, dialect.quote_identifier(timeline.time.name)
        )
        if engine.fetch_all(
            f"SELECT 1 FROM {relations[table.name]} AS related_rows "
            f"WHERE {time_sql} >= {compile_time(dialect, timeline, timeline.date, now_sql)} - {max_age} LIMIT 1"
        ):
            return True
    return False
