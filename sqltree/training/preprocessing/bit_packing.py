"""Encode staged rows as a temporary table in which all bin indices are packed into a few BIGINT words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from sqltree.engines.temp_tables import TempTableScope
from sqltree.learn.arrays import Floats
from sqltree.learn.bin_mapper import BinMapper
from sqltree.learn.dataset import make_source_changed_error
from sqltree.training.preprocessing.feature_encoding import FeatureEncoding
from sqltree.training.preprocessing.packing_queries import (
    JOIN_BATCH_SIZE,
    WordTerm,
    list_word_columns,
    open_packing_query,
)
from sqltree.training.preprocessing.staged_dimensions import StagedDimension
from sqltree.training.preprocessing.staging import (
    StagedRows,
    format_target_columns,
    list_unit_columns,
)
from sqltree.training.preprocessing.target import TargetEncoding

_WORD_BITS = 63
_MAX_BITS_PER_FEATURE_GROUP = 8


@dataclass(frozen=True)
class BitField:
    """A run of `bit_count` bits, starting at bit `shift`, in the bit-packed BIGINT column `word_<word_index>`."""

    word_index: int
    shift: int
    bit_count: int

    @property
    def mask(self) -> int:
        """The largest value that the field can hold."""
        return (1 << self.bit_count) - 1

    @property
    def value_sql(self) -> str:
        """SQL that extracts this bit field's value from its bit-packed BIGINT column."""
        return f"((word_{self.word_index} >> {self.shift}) & {self.mask})"


@dataclass(frozen=True)
class FeatureBundle:
    """Features whose adjacent bit fields together form `field`, so that one GROUP BY aggregates them all."""

    field: BitField
    feature_indices: tuple[int, ...]


@dataclass(frozen=True)
class EncodedTable:
    """A relation whose rows hold all features' bin indices packed into BIGINT columns, and each feature's bit
    location.

    `relation_sql` has the packed columns `word_0`, `word_1`, ..., `target` (a class index or a number), `weight` if
    `is_weighted`, `is_validation` if `has_validation`, `unit_hash` (equal in rows that must share a fold) if
    `has_unit_hash`, `date_value` if `has_date`, and `exposure` if `has_exposure`.
    `bin_mappers` and `fields` have one item per feature.
    `keeps_rows_whole` forbids dividing a row's weight among folds. `target_range` is a numeric target's minimum and
    maximum. If the rows are a weighted sample, `source_stats` are the objective's exact sums over all the training rows.
    """

    relation_sql: str
    row_count: int
    is_weighted: bool
    has_validation: bool
    bin_mappers: tuple[BinMapper, ...]
    fields: tuple[BitField, ...]
    bundles: tuple[FeatureBundle, ...]
    keeps_rows_whole: bool = False
    has_unit_hash: bool = False
    has_date: bool = False
    has_exposure: bool = False
    target_range: tuple[float, float] | None = None
    source_stats: Floats | None = None

    @property
    def target_columns(self) -> str:
        """The comma-separated names of `target` and any `exposure`, which the objective reads together."""
        return format_target_columns(self.has_exposure)

    @property
    def unit_columns(self) -> tuple[str, ...]:
        """The names of the optional columns that determine folds, `unit_hash` and `date_value`, where the table has
        them.
        """
        return list_unit_columns(self.has_unit_hash, self.has_date)

    @property
    def word_columns(self) -> str:
        """The comma-separated names of the BIGINT columns that hold the bit-packed bin indices."""
        return ", ".join(
            f"word_{packed_column_index}"
            for packed_column_index in range(self.bundles[-1].field.word_index + 1)
        )

    def select_features(self, feature_indices: Sequence[int]) -> EncodedTable:
        """Return the same rows with only the given features, renumbered from 0."""
        new_indices = {old_index: new_index for new_index, old_index in enumerate(feature_indices)}
        bundles = (
            FeatureBundle(
                bundle.field,
                tuple(
                    new_indices[feature_index]
                    for feature_index in bundle.feature_indices
                    if feature_index in new_indices
                ),
            )
            for bundle in self.bundles
        )
        return replace(
            self,
            bin_mappers=tuple(self.bin_mappers[feature_index] for feature_index in feature_indices),
            fields=tuple(self.fields[feature_index] for feature_index in feature_indices),
            bundles=tuple(bundle for bundle in bundles if bundle.feature_indices),
        )

    def exclude_validation_rows(self) -> EncodedTable:
        """Return only the training rows. `row_count` is unchanged, and so becomes an upper bound."""
        if not self.has_validation:
            return self
        return replace(
            self, relation_sql=f"(SELECT * FROM {self.relation_sql} AS encoded WHERE NOT is_validation)"
        )


def compute_bit_layout(bin_counts: Sequence[int]) -> tuple[tuple[BitField, ...], tuple[FeatureBundle, ...]]:
    """Assign each feature a bit field in a row of BIGINT columns, given its number of bins.

    Return the fields, and the bundles: features with few bins are packed first-fit into groups of at most one byte,
    which one GROUP BY can aggregate. No bundle spans two columns.
    """
    bit_counts = [max((bin_count - 1).bit_length(), 1) for bin_count in bin_counts]

    def count_bits(feature_indices: Sequence[int]) -> int:
        return sum(bit_counts[feature_index] for feature_index in feature_indices)

    feature_groups: list[list[int]] = []
    for feature_index in sorted(range(len(bit_counts)), key=lambda feature_index: -bit_counts[feature_index]):
        groups_with_space = (
            feature_group
            for feature_group in feature_groups
            if count_bits(feature_group) + bit_counts[feature_index] <= _MAX_BITS_PER_FEATURE_GROUP
        )
        if feature_group := next(groups_with_space, None):
            feature_group.append(feature_index)
        else:
            feature_groups.append([feature_index])

    bit_fields, bundles, packed_column_index, bit_offset = {}, [], 0, 0
    for feature_group in feature_groups:
        if bit_offset + count_bits(feature_group) > _WORD_BITS:
            packed_column_index, bit_offset = packed_column_index + 1, 0
        bundles.append(
            FeatureBundle(
                BitField(packed_column_index, bit_offset, count_bits(feature_group)), tuple(feature_group)
            )
        )
        for feature_index in feature_group:
            bit_fields[feature_index] = BitField(packed_column_index, bit_offset, bit_counts[feature_index])
            bit_offset += bit_counts[feature_index]
    return tuple(bit_fields[feature_index] for feature_index in range(len(bit_counts))), tuple(bundles)


class RowEncoder:
    """Creates temporary tables of bit-packed bin indices from the normalized feature values in `staged`.

    `encodings` maps the index of each feature to encode to its bins and binning SQL.
    """

    def __init__(
        self,
        temp_tables: TempTableScope,
        staged: StagedRows,
        encodings: Mapping[int, FeatureEncoding],
        target_encoding: TargetEncoding,
    ) -> None:
        self.staged, self.encodings, self.target_encoding = staged, encodings, target_encoding
        self._temp_tables, self._engine, self._dialect = (
            temp_tables,
            temp_tables.engine,
            temp_tables.engine.dialect,
        )
        self._bin_mappers = tuple(encoding.bin_mapper for encoding in encodings.values())
        bit_fields, self._bundles = compute_bit_layout([mapper.bin_count for mapper in self._bin_mappers])
        self._fields = dict(zip(encodings, bit_fields, strict=True))
        self._indices_by_dimension: dict[StagedDimension | None, list[int]] = {}
        for feature_index in encodings:
            dimension = staged.dimensions_by_feature.get(feature_index)
            self._indices_by_dimension.setdefault(dimension, []).append(feature_index)
        lookup_count = sum(bool(encoding.lookup_sql) for encoding in encodings.values())
        # DuckDB 2 tries moving every expression across each inner join, which takes minutes for hundreds of joins.
        self._uses_left_joins = (
            max([lookup_count, *map(len, self._indices_by_dimension.values())]) > JOIN_BATCH_SIZE
        )

    @property
    def feature_columns(self) -> list[str]:
        """The staged columns from which features are encoded: their values, and the keys of any dimensions."""
        keys = [dimension.key_column for dimension in self._indices_by_dimension if dimension]
        return [*(f"feature_{feature_index}" for feature_index in self.encodings), *keys]

    def encode_all_rows(self) -> EncodedTable:
        """Bin and bit-pack all training and validation rows into a temporary table, and return it."""
        staged, extra_columns = self.staged, [*self.staged.unit_columns]
        if staged.is_weighted:
            extra_columns.append("weight")
        if staged.has_validation:
            extra_columns.append("is_validation")
        table, row_count = self.create_encoded_table(staged.relation_sql, extra_columns)
        if row_count != staged.row_count:
            raise make_source_changed_error()
        return self.describe_table(table, row_count)

    def describe_table(self, table: str, row_count: int) -> EncodedTable:
        """Return an `EncodedTable` for the existing bit-packed `table`, with this encoder's bins and bit layout."""
        return EncodedTable(
            relation_sql=table,
            row_count=row_count,
            is_weighted=self.staged.is_weighted,
            has_validation=self.staged.has_validation,
            bin_mappers=self._bin_mappers,
            fields=tuple(self._fields.values()),
            bundles=self._bundles,
            keeps_rows_whole=self.staged.keeps_rows_whole,
            has_unit_hash=self.staged.has_unit_hash,
            has_date=self.staged.has_date,
            has_exposure=self.staged.has_exposure,
            target_range=self.target_encoding.target_range,
        )

    def create_encoded_table(
        self, relation_sql: str, extra_columns: Sequence[str], select_list: str | None = None
    ) -> tuple[str, int]:
        """Bin and bit-pack the `feature_columns` of `relation_sql` into a temporary table. Return its name and row
        count.

        The table has the packed BIGINT columns, `target` and `extra_columns`, or else `select_list` computed from
        those.
        """
        target_select_item, target_join = self.compile_target()
        with open_packing_query(
            self._temp_tables,
            relation_sql,
            self._word_terms,
            [target_select_item, *extra_columns],
            [self.staged.target_columns, *extra_columns],
        ) as packing_query:
            query = packing_query + target_join
            if select_list:
                query = f"SELECT {select_list} FROM ({query}) AS encoded"
            table, row_count = self._temp_tables.create_table("encoded", query)

        if not self._engine.has_snapshots:
            self.staged.check_source_unchanged()
        # A value without a bin gives a NULL word, where an inner join drops the row.
        if self._uses_left_joins:
            aggregates = ", ".join(f"count({word})" for word in list_word_columns(self._word_terms))
            [non_null_counts] = self._engine.fetch_all(f"SELECT {aggregates} FROM {table}")
            if min(non_null_counts) < row_count:
                raise make_source_changed_error()
        return table, row_count

    def compile_target(self) -> tuple[str, str]:
        """Return the select items for the encoded `target` and any `exposure`, and the JOIN clause that they need,
        which may be empty.
        """
        if lookup_sql := self.target_encoding.class_lookup_sql:
            return (
                "classes.class_index AS target",
                f"\nJOIN {lookup_sql} AS classes ON target = classes.value",
            )
        if self.staged.has_exposure:
            return self.staged.target_columns, ""
        return f"{self._dialect.cast('target', 'DOUBLE')} AS target", ""

    def compile_lookup_join(self, feature_index: int, lookup_sql: str) -> str:
        """Return a JOIN clause that matches the column `feature_<feature_index>` with `value` in the relation
        `lookup_sql`.

        That relation must have a row for every value of the feature.
        """
        join_type, operator = "LEFT JOIN" if self._uses_left_joins else "JOIN", "="
        if self._has_unmatched_nulls(feature_index):
            join_type = "LEFT JOIN"
        elif self.encodings[feature_index].bin_mapper.has_missing:
            operator = "IS NOT DISTINCT FROM"
        return (
            f"\n{join_type} {lookup_sql} AS lookup_{feature_index} "
            f"ON feature_{feature_index} {operator} lookup_{feature_index}.value"
        )

    def compile_lookup_column(self, feature_index: int, column: str, value_for_null: int) -> str:
        """Return SQL for `column` of the lookup table joined to the feature at `feature_index`.

        Where the join cannot match a NULL feature value, the result is `value_for_null`.
        """
        column_sql = f"lookup_{feature_index}.{column}"
        return (
            f"coalesce({column_sql}, {value_for_null})"
            if self._has_unmatched_nulls(feature_index)
            else column_sql
        )

    def _has_unmatched_nulls(self, feature_index: int) -> bool:
        """Return whether a feature has NULLs that this engine cannot match in a hash join."""
        return (
            self.encodings[feature_index].bin_mapper.has_missing and not self._dialect.has_null_safe_hash_join
        )

    @cached_property
    def _word_terms(self) -> list[WordTerm]:
        """The terms of all words. The first use packs the dimensions' features into temporary tables."""
        terms = []
        for dimension, feature_indices in self._indices_by_dimension.items():
            feature_terms = [self._compile_feature_term(feature_index) for feature_index in feature_indices]
            terms += self._pack_dimension(dimension, feature_terms) if dimension else feature_terms
        return terms

    def _compile_feature_term(self, feature_index: int) -> WordTerm:
        """Return the bin index of the feature at `feature_index`, shifted to its bit field."""
        encoding, bit_field = self.encodings[feature_index], self._fields[feature_index]
        multiplier_sql, join_sql = f"CAST({1 << bit_field.shift} AS BIGINT)", ""
        if encoding.lookup_sql:
            join_sql = self.compile_lookup_join(
                feature_index,
                f"(SELECT *, bin_index * {multiplier_sql} AS shifted_bin FROM {encoding.lookup_sql} AS bins)",
            )
        return WordTerm(
            bit_field.word_index,
            f"feature_{feature_index}",
            encoding.compile_shifted_bin(
                multiplier_sql, self.compile_lookup_column(feature_index, "shifted_bin", 0)
            ),
            join_sql,
            f"{encoding.bin_column_sql} AS bin_{feature_index}" if encoding.bin_column_sql else "",
            encoding.arrays,
        )

    def _pack_dimension(
        self, dimension: StagedDimension, feature_terms: Sequence[WordTerm]
    ) -> list[WordTerm]:
        """Evaluate `feature_terms` once for each row of `dimension`, and return terms that look them up by its key."""
        key = dimension.key_column
        with open_packing_query(self._temp_tables, dimension.table, feature_terms, [key], [key]) as query:
            table, _ = self._temp_tables.create_table("packed_dimension", query)
        words = list_word_columns(feature_terms)
        word_items = ", ".join(f"{word} AS {key}_{word}" for word in words)
        lookup_sql = self._dialect.build_lookup_relation(table, [key, *words])
        join_sql = (
            f"\nJOIN (SELECT {key} AS {key}_id, {word_items} FROM {lookup_sql} AS words) AS packed_{key} "
            f"ON {key} = {key}_id"
        )
        return [
            WordTerm(word_index, key, f"{key}_word_{word_index}", join_sql)
            for word_index in sorted({term.word_index for term in feature_terms})
        ]
