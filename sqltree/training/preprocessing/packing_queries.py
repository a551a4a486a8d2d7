"""Build the queries that combine shifted bin indices into the BIGINT columns `word_0`, `word_1`, ..."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import attrgetter

from sqltree.engines.temp_tables import TempTableScope
from sqltree.sql.dialects import EngineDialect, InlineColumns

JOIN_BATCH_SIZE = 40  # planning time grows faster than linearly with the number of joins in a query


@dataclass(frozen=True)
class WordTerm:
    """Some bits, `value_sql`, of the word `word_index`, which are computed from a row's `input_column`.

    Attributes:
        join_sql: A JOIN clause that `value_sql` needs. Terms with the same clause share one join.
        bin_select_item: A select item to evaluate before the join, for `value_sql` to read.
        arrays: The constant arrays that `bin_select_item` reads, by column name.
    """

    word_index: int
    input_column: str
    value_sql: str
    join_sql: str = ""
    bin_select_item: str = ""
    arrays: InlineColumns = field(default_factory=dict)


@contextmanager
def open_packing_query(
    temp_tables: TempTableScope,
    relation_sql: str,
    terms: Iterable[WordTerm],
    select_items: Sequence[str],
    carried_columns: Sequence[str],
) -> Iterator[str]:
    """Yield a query for the words of `terms` over `relation_sql`, and then `select_items`, which read `carried_columns`.

    The query ends with its FROM clause. It may read temporary tables, which are dropped after the `with` block.
    """
    *early_batches, last_batch = _split_into_batches(terms)
    early_words: list[str] = []
    batch_tables: list[str] = []
    if early_batches:
        relation_sql, batch_tables = _pack_early_batches(
            temp_tables, relation_sql, early_batches, last_batch, carried_columns
        )
        early_words = list_word_columns(chain(*early_batches))
    yield _build_query(temp_tables.engine.dialect, relation_sql, last_batch, early_words, select_items)
    for batch_table in batch_tables:
        temp_tables.drop_table(batch_table)


def list_word_columns(terms: Iterable[WordTerm]) -> list[str]:
    """Return the names of the words to which `terms` contribute, in ascending order."""
    return [f"word_{word_index}" for word_index in sorted({term.word_index for term in terms})]


def _list_input_columns(terms: Iterable[WordTerm]) -> list[str]:
    return list(dict.fromkeys(term.input_column for term in terms))


def _list_joins(terms: Iterable[WordTerm]) -> list[str]:
    return list(dict.fromkeys(term.join_sql for term in terms if term.join_sql))


def _split_into_batches(terms: Iterable[WordTerm]) -> list[list[WordTerm]]:
    """Return `terms` in batches that each need about `JOIN_BATCH_SIZE` joins. A word's terms are in one batch."""
    batches: list[list[WordTerm]] = [[]]
    for _, word_terms in groupby(sorted(terms, key=attrgetter("word_index")), attrgetter("word_index")):
        if len(_list_joins(batches[-1])) >= JOIN_BATCH_SIZE:
            batches.append([])
        batches[-1] += word_terms
    return batches


def _pack_early_batches(
    temp_tables: TempTableScope,
    relation_sql: str,
    batches: Sequence[Sequence[WordTerm]],
    last_batch: Sequence[WordTerm],
    carried_columns: Sequence[str],
) -> tuple[str, list[str]]:
    """Pack each of `batches` into a temporary table of its own, and join those tables by a row id.

    A join takes time for every column that passes through it, so later batches read only their own inputs. Return the
    joined relation, which also has `carried_columns` and the inputs of `last_batch`, and the tables.
    """
    dialect = temp_tables.engine.dialect
    first_batch, *other_batches = batches
    other_items = [
        *_list_input_columns(chain(*other_batches, last_batch)),
        *carried_columns,
        f"{dialect.row_id_sql} AS row_id",
    ]
    first_table, _ = temp_tables.create_table(
        "encoded", _build_query(dialect, relation_sql, first_batch, [], other_items)
    )
    tables, joins = [first_table], ""
    for batch in other_batches:
        batch_sql = f"(SELECT row_id, {', '.join(_list_input_columns(batch))} FROM {first_table})"
        table, _ = temp_tables.create_table(
            "encoded", _build_query(dialect, batch_sql, batch, [], ["row_id"])
        )
        tables.append(table)
        joins += f"\nLEFT JOIN {table} USING (row_id)"
    columns = [*list_word_columns(chain(*batches)), *_list_input_columns(last_batch), *carried_columns]
    return f"(SELECT {', '.join(columns)} FROM {first_table}{joins})", tables


def _build_query(
    dialect: EngineDialect,
    relation_sql: str,
    terms: Sequence[WordTerm],
    items_before: Sequence[str],
    items_after: Sequence[str],
) -> str:
    """Return a query that selects the words of `terms`, which are sorted by word, between `items_before` and
    `items_after`. It ends with its FROM clause.
    """
    from_clause = f"FROM {relation_sql} AS staged"
    arrays = {name: array for term in terms for name, array in term.arrays.items()}
    if arrays and (constant_arrays_sql := dialect.build_array_row(arrays)):
        from_clause += f"\nCROSS JOIN {constant_arrays_sql} AS bin_arrays"
    word_items = (
        f"{' | '.join(f'({term.value_sql})' for term in word_terms)} AS word_{word_index}"
        for word_index, word_terms in groupby(terms, attrgetter("word_index"))
    )
    select_list = ",\n  ".join([*items_before, *word_items, *items_after])
    bin_select_items = "".join(f", {term.bin_select_item}" for term in terms if term.bin_select_item)
    return f"SELECT {select_list}\nFROM (SELECT *{bin_select_items} {from_clause}) AS binned{''.join(_list_joins(terms))}"
