"""The text columns of a CSV, JSON or Excel file, and the SQL that converts them to typed columns.

Each column is typed separately, so `NA` is a missing value in a numeric column and a country code in a text column.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Self

from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.model.schema import TextNormalization
from sqltree.sources.files.options import format_option_usage
from sqltree.sources.files.type_inference import InferredType, TypeAmbiguity
from sqltree.sources.files.value_formats import POINT_FLOAT, UNAMBIGUOUS_FORMATS, build_na_to_null_sql
from sqltree.sql.dialects import EMBEDDED_DIALECT

_SUBMICROSECOND_PATTERN = "[.][0-9]{7}"


def replace_columns_sql(relation_sql: str, replacements: Mapping[str, str]) -> str:
    """Return `relation_sql` with each column named in `replacements` replaced by its SQL expression."""
    if not replacements:
        return relation_sql
    replace_list = ", ".join(
        f"{value_sql} AS {EMBEDDED_DIALECT.quote_identifier(name)}"
        for name, value_sql in replacements.items()
    )
    return f"(SELECT * REPLACE ({replace_list}) FROM {relation_sql})"


def build_cell_sql(name: str, na_markers: Sequence[str]) -> str:
    """Return SQL for the text of the column `name`, or NULL where that is one of `na_markers`."""
    cell_sql = EMBEDDED_DIALECT.quote_identifier(name)
    if not na_markers:
        return cell_sql
    na_list = ", ".join(EMBEDDED_DIALECT.quote_string(na_marker.strip()) for na_marker in na_markers)
    return f"CASE WHEN trim({cell_sql}) NOT IN ({na_list}) THEN {cell_sql} END"


@dataclass(frozen=True)
class TextColumns:
    """A file's raw text columns, with the inferred type and the parsing expression of each."""

    raw_sql: str  # a relation in which these columns are text, as written
    inferred_types: dict[str, InferredType]  # by column name
    na_markers: tuple[str, ...] = ()  # the option `na`
    json_string_names: frozenset[str] = frozenset()  # the columns that a JSON file stores as strings
    # `expressions` that do not give the inferred type
    overrides: dict[str, str] = field(default_factory=dict)

    @cached_property
    def expressions(self) -> dict[str, str]:
        """By column name, SQL over `raw_sql` that gives the typed value."""
        return {
            name: _build_column_sql(build_cell_sql(name, self.na_markers), inferred_type)
            for name, inferred_type in self.inferred_types.items()
        } | self.overrides

    @property
    def sql(self) -> str:
        """SQL for the file as a relation in which each text column is parsed to its type."""
        return replace_columns_sql(self.raw_sql, self.expressions)

    @property
    def ambiguities(self) -> dict[str, TypeAmbiguity]:
        """The warning or error message of each column whose type could not be inferred with certainty, by column
        name.
        """
        return {
            name: inferred_type.ambiguity
            for name, inferred_type in self.inferred_types.items()
            if inferred_type.ambiguity
        }

    def has_unambiguous_format(self, name: str) -> bool:
        """Return whether the column `name` has a locale-independent format, which for dates is ISO 8601."""
        return self.inferred_types[name].value_format in UNAMBIGUOUS_FORMATS

    def is_readable_without_options(self, name: str) -> bool:
        """Return whether the text of the column `name` gives the same values in any file, with no `File` option."""
        value_format = self.inferred_types[name].value_format
        return not self.na_markers and value_format in (None, POINT_FLOAT, *UNAMBIGUOUS_FORMATS)

    def find_applied_normalizations(
        self, engine: Engine, names: Sequence[str]
    ) -> dict[str, tuple[TextNormalization, ...]]:
        """Return, for each of the text columns `names`, the normalizations that change some value. Scan the file once."""
        predicates = {}
        for name in names:
            cell_sql = build_cell_sql(name, self.na_markers)
            for normalization in TextNormalization:
                normalized_sql = EMBEDDED_DIALECT.normalize_text(cell_sql, [normalization])
                predicates[name, normalization] = f"bool_or({cell_sql} IS DISTINCT FROM {normalized_sql})"
        applied_pairs = self._find_true_aggregates(engine, predicates)
        return {
            name: tuple(kind for kind in TextNormalization if (name, kind) in applied_pairs) for name in names
        }

    def find_rewritten_columns(self, engine: Engine, names: Iterable[str]) -> set[str]:
        """Return the columns among `names` in which parsing loses some text, as from 250.10 to 250.1. Scan the file once.

        An NA marker, padding, an added ".0" and the spelling of a boolean or an ISO 8601 date do not count as a loss.
        """
        predicates, text_names = {}, set()
        for name in names:
            value_format = self.inferred_types[name].value_format
            text_sql = f"lower(trim({EMBEDDED_DIALECT.quote_identifier(name)}))"
            if value_format is None or name in self.json_string_names:
                text_names.add(name)
            elif self.has_unambiguous_format(name) and value_format.sql_type not in ("BIGINT", "TIMESTAMPTZ"):
                predicates[name] = f"bool_or(regexp_matches({text_sql}, '{_SUBMICROSECOND_PATTERN}'))"
            else:
                parsed_text_sql = f"CAST({self.expressions[name]} AS VARCHAR)"
                predicates[name] = f"bool_or({parsed_text_sql} NOT IN ({text_sql}, {text_sql} || '.0'))"
        return text_names | self._find_true_aggregates(engine, predicates)

    def find_merging_columns(self, engine: Engine, names: Iterable[str]) -> set[str]:
        """Return the numeric columns among `names` in which different texts, such as 250.1 and 250.10, parse to one
        value. Scan the file once.
        """
        predicates = {
            name: f"count(DISTINCT {build_na_to_null_sql(build_cell_sql(name, self.na_markers))}) "
            f"> count(DISTINCT {self.expressions[name]})"
            for name in names
            if (value_format := self.inferred_types[name].value_format) and value_format.sql_type == "DOUBLE"
        }
        return self._find_true_aggregates(engine, predicates)

    def _find_true_aggregates[Key](self, engine: Engine, predicates: Mapping[Key, str]) -> set[Key]:
        """Return the keys of those aggregate `predicates` that are true over `raw_sql`."""
        if not predicates:
            return set()
        [results] = engine.fetch_all(f"SELECT {', '.join(predicates.values())} FROM {self.raw_sql}")
        return set(compress(predicates, results))

    def parse_as_text(self, name: str, verbatim: bool = False) -> Self:
        """Return a copy in which the column `name` is text, trimmed and normalized unless `verbatim`."""
        cell_sql = build_cell_sql(name, self.na_markers)
        return self._override_expression(name, cell_sql if verbatim else _normalize_text_sql(cell_sql))

    def parse_as_type(self, engine: Engine, name: str, sql_type: str) -> Self:
        """Return a copy in which the column `name` has `sql_type` instead of its inferred type.

        Scan the file once, and raise SqltreeError if a value cannot be converted.
        """
        inferred_type = self.inferred_types[name]
        if (
            inferred_type.ambiguity
            and inferred_type.ambiguity.is_fatal
            and inferred_type.unparsable_value is None
        ):
            raise SqltreeError(inferred_type.ambiguity.message)
        value_sql = build_na_to_null_sql(build_cell_sql(name, self.na_markers))
        # DuckDB's date cast is too lenient for other formats: it reads 01-02-03 as a date in the year 1.
        is_iso_timestamp = self.has_unambiguous_format(name) and sql_type == "TIMESTAMP_NS"
        if is_iso_timestamp or sql_type in ("DOUBLE", "BOOLEAN"):
            is_parsable_sql = f"TRY_CAST({value_sql} AS {sql_type}) IS NOT NULL"
        else:
            is_parsable_sql = "false"
        [(unparsable_value,)] = engine.fetch_all(
            f"SELECT min({value_sql}) FILTER (WHERE NOT ({is_parsable_sql})) FROM {self.raw_sql}"
        )
        if unparsable_value is not None:
            unparsable_value = inferred_type.unparsable_value or unparsable_value
            raise SqltreeError(
                f"The column {name!r} holds {unparsable_value!r}, where the model needs a {sql_type}. Correct it, "
                f"or if it means missing, pass {format_option_usage('na', unparsable_value)}."
            )
        return self._override_expression(name, f"CAST({value_sql} AS {sql_type})")

    def _override_expression(self, name: str, value_sql: str) -> Self:
        """Return a copy that computes the column `name` as `value_sql`, and drops any type-inference warning for it."""
        inferred_types = self.inferred_types | {name: self.inferred_types[name]._replace(ambiguity=None)}
        return replace(self, inferred_types=inferred_types, overrides=self.overrides | {name: value_sql})


def _normalize_text_sql(cell_sql: str) -> str:
    return EMBEDDED_DIALECT.normalize_text(cell_sql, list(TextNormalization))


def _build_column_sql(cell_sql: str, inferred_type: InferredType) -> str:
    """Return SQL that converts the raw text `cell_sql` to `inferred_type`."""
    if inferred_type.value_format is None:
        return _normalize_text_sql(cell_sql)
    value_sql = inferred_type.value_format.build_parse_sql(cell_sql, inferred_type.is_clean)
    return f"CAST({value_sql} AS {inferred_type.narrowed_type})" if inferred_type.narrowed_type else value_sql
