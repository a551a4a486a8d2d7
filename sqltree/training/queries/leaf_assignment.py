"""Compile a tree under training to one CASE expression that gives each row the value of its leaf.

`compile_leaf_assignment` walks the tree. Its predicates read either staged values (`RawRowPredicates`) or
bit-packed bin indices (`EncodedRowPredicates`).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from sqltree.learn.arrays import Bools, Ints, find_true_runs
from sqltree.learn.tree_node import NO_BRANCH, BinSplit, TreeNode
from sqltree.model.schema import DataType, FeatureType, Value
from sqltree.sql.dialects import EngineDialect
from sqltree.training.preprocessing.bit_packing import BitField, EncodedTable, RowEncoder

_FLAGS_PER_BIGINT_COLUMN = 62
_MAX_IN_LIST_LENGTH = 1000
_MAX_BINS_IN_INTEGER_BITMAP = 256


class BranchPredicateWriter(Protocol):
    """Writes the predicates of split nodes. The branch `len(node.children)` means that a row stops at the node."""

    def order_branches(self, node: TreeNode) -> list[int]:
        """Return the branches that rows can take, in test order. The last takes all remaining rows."""

    def compile_predicate(self, node: TreeNode, branch: int) -> str:
        """Return a predicate that is true for the rows that take `branch`, which is not the last in test order."""


class _CaseExpression(NamedTuple):
    """A searched CASE, or only the expression `default` if there are no WHEN clauses."""

    when_clauses: tuple[str, ...]
    default: str

    @property
    def sql(self) -> str:
        return (
            f"CASE {' '.join(self.when_clauses)} ELSE {self.default} END"
            if self.when_clauses
            else self.default
        )


def compile_leaf_assignment(
    root: TreeNode, writer: BranchPredicateWriter, compile_value: Callable[[TreeNode], str | None]
) -> str:
    """Return SQL for `compile_value(node)` of the node at which a row ends, usually a leaf.

    Where `compile_value` returns None, the rows' result is unspecified, and the tests leading there are omitted.
    At least one node must have a value.
    """

    def compile_end_node(node: TreeNode) -> _CaseExpression | None:
        value_sql = compile_value(node)
        return None if value_sql is None else _CaseExpression((), value_sql)

    def compile_subtree(node: TreeNode) -> _CaseExpression | None:
        if not node.split:
            return compile_end_node(node)
        branch_expressions = {}
        for branch in writer.order_branches(node):
            is_child = branch < len(node.children)
            if (
                branch_expression := compile_subtree(node.children[branch])
                if is_child
                else compile_end_node(node)
            ):
                branch_expressions[branch] = branch_expression
        if not branch_expressions:
            return None
        _, else_expression = branch_expressions.popitem()
        when_clauses = tuple(
            f"WHEN {writer.compile_predicate(node, branch)} THEN {branch_expression.sql}"
            for branch, branch_expression in branch_expressions.items()
            if branch_expression != else_expression
        )
        # One CASE with more WHEN clauses runs faster than a CASE nested in another's ELSE.
        return _CaseExpression(when_clauses + else_expression.when_clauses, else_expression.default)

    expression = compile_subtree(root)
    assert expression
    return expression.sql


def compile_forest_assignment(
    roots: Sequence[TreeNode],
    root_index_sql: str,
    writer: BranchPredicateWriter,
    compile_value: Callable[[TreeNode], str],
) -> str:
    """Return SQL for `compile_value(node)` of the node at which a row ends in the tree `roots[root_index_sql]`."""
    return select_by_root_index(
        root_index_sql, [compile_leaf_assignment(root, writer, compile_value) for root in roots]
    )


def select_by_root_index(root_index_sql: str, values_sql: Sequence[str]) -> str:
    """Return SQL for the element of `values_sql` whose index is `root_index_sql`."""
    when_clauses = tuple(
        f"WHEN {root_index_sql} = {root_index} THEN {value_sql}\n"
        for root_index, value_sql in enumerate(values_sql[:-1])
    )
    return _CaseExpression(when_clauses, values_sql[-1]).sql


def compile_bin_assignment(bit_field: BitField, value_by_bin: Ints) -> str:
    """Return SQL for the element of `value_by_bin` at the bin index that is stored in `bit_field`."""
    *tested_values, last_value = np.unique(value_by_bin).tolist()
    when_clauses = tuple(
        f"WHEN {_compile_bin_membership(bit_field, value_by_bin == value)} THEN {value}"
        for value in tested_values
    )
    return _CaseExpression(when_clauses, str(last_value)).sql


class EncodedRowPredicates:
    """Predicates on the bit fields of `table`, for splits with no surrogates and no fractional routing."""

    def __init__(self, table: EncodedTable) -> None:
        self._table = table
        self._predicates: dict[TreeNode, dict[int, str]] = {}  # by branch, in test order

    def order_branches(self, node: TreeNode) -> list[int]:
        """Return the branches that have bins, ordered so that the one with the most bins needs no predicate."""
        if node not in self._predicates:
            self._predicates[node] = self._compile_predicates(node)
        return list(self._predicates[node])

    def compile_predicate(self, node: TreeNode, branch: int) -> str:
        return self._predicates[node][branch]

    def _compile_predicates(self, node: TreeNode) -> dict[int, str]:
        """Return the predicate of each branch that has bins, counting those of missing and unseen values."""
        assert node.split
        feature_index = node.split.feature_index
        bin_mapper = self._table.bin_mappers[feature_index]
        branch_by_bin = node.split.map_bins_to_branches(bin_mapper)
        for bins, destination in (
            (branch_by_bin[:1], node.missing_destination),
            (branch_by_bin, node.unseen_destination),
        ):
            bins[bins == NO_BRANCH] = destination if isinstance(destination, int) else len(node.children)
        if not bin_mapper.has_missing:  # no row is in bin 0, and one comparison is faster than two
            branch_by_bin[0] = branch_by_bin[1]
        bin_counts = np.bincount(branch_by_bin).tolist()
        *tested_branches, last_branch = sorted(
            (branch for branch, bin_count in enumerate(bin_counts) if bin_count), key=bin_counts.__getitem__
        )
        bit_field = self._table.fields[feature_index]
        return {
            branch: _compile_bin_membership(bit_field, branch_by_bin == branch) for branch in tested_branches
        } | {last_branch: "TRUE"}


def _compile_bin_membership(bit_field: BitField, bin_mask: Bools) -> str:
    """Return a SQL predicate that is true where `bin_mask` is True for the bin index stored in `bit_field`."""
    if len(bin_ranges := find_true_runs(bin_mask)) <= 2:
        return " OR ".join(
            _compile_bin_range(bit_field, start_bin, stop_bin, len(bin_mask))
            for start_bin, stop_bin in bin_ranges
        )
    if 16 * bin_mask.sum() < len(bin_mask) - 256:
        return f"{bit_field.value_sql} IN ({', '.join(map(str, np.flatnonzero(bin_mask).tolist()))})"
    # The planner may turn an IN list into a join, which all rows would pay for instead of only this node's.
    if len(bin_mask) <= _MAX_BINS_IN_INTEGER_BITMAP:
        return _compile_bitmap_test(bit_field, bin_mask)
    bitmap_text = (bin_mask.astype(np.uint8) + ord("0")).tobytes().decode()
    return f"substr('{bitmap_text}', CAST({bit_field.value_sql} AS INTEGER) + 1, 1) = '1'"


def _compile_bitmap_test(bit_field: BitField, bin_mask: Bools) -> str:
    """Return a SQL predicate that reads the bit of the bin index in `bit_field` from `bin_mask` as BIGINT constants.
    That is ten times as fast as reading a character of a string.
    """
    padded_mask = np.concatenate([bin_mask, np.zeros(-len(bin_mask) % 64, bool)])
    *lower_words, last_word = np.packbits(padded_mask, bitorder="little").view("<i8").tolist()
    when_clauses = tuple(
        f"WHEN {_compile_bin_range(bit_field, 0, 64 * word_number, len(bin_mask))} THEN {word}"
        for word_number, word in enumerate(lower_words, 1)
    )
    word_sql = _CaseExpression(when_clauses, str(last_word)).sql
    bit_index_sql = replace(bit_field, bit_count=min(bit_field.bit_count, 6)).value_sql
    return f"((CAST({word_sql} AS BIGINT) >> CAST({bit_index_sql} AS INTEGER)) & 1) = 1"


def _compile_bin_range(bit_field: BitField, start_bin: int, stop_bin: int, bin_count: int) -> str:
    """Return a SQL predicate that the bin index stored in `bit_field` is in [`start_bin`, `stop_bin`). It compares
    the bits without shifting them.
    """
    masked_column_sql = f"word_{bit_field.word_index} & {bit_field.mask << bit_field.shift}"
    if not start_bin:
        return f"{masked_column_sql} < {stop_bin << bit_field.shift}"
    if stop_bin == bin_count:
        return f"{masked_column_sql} >= {start_bin << bit_field.shift}"
    return (
        f"{masked_column_sql} BETWEEN {start_bin << bit_field.shift} AND {(stop_bin - 1) << bit_field.shift}"
    )


class RawRowPredicates:
    """Builds the predicates of binary splits on unbinned feature values, so that a large table need not be encoded.

    A numeric split compares the value with its threshold. Any other split reads a flag bit that is joined by value
    or, where joins are slow, tests an IN list. Call `join_flag_columns` after compiling all predicates.
    """

    def __init__(self, dialect: EngineDialect, encoder: RowEncoder) -> None:
        self._dialect, self._encoder = dialect, encoder
        self._staged_indices = list(encoder.encodings)  # by the learner's feature index
        # By staged feature: the bins for which each flag is set.
        self._flag_masks: dict[int, list[Bools]] = {}
        self._predicates: dict[TreeNode, str] = {}

    def order_branches(self, node: TreeNode) -> list[int]:
        """Return the branch for missing values last, because CASE treats a NULL predicate as false."""
        assert isinstance(node.missing_destination, int)
        return [1 - node.missing_destination, node.missing_destination]

    def compile_predicate(self, node: TreeNode, branch: int) -> str:
        if node not in self._predicates:
            self._predicates[node] = self._compile_split_with_surrogates(node, branch)
        return self._predicates[node]

    def join_flag_columns(self, relation_sql: str, columns: Sequence[str]) -> str:
        """Return a relation with `columns` of `relation_sql`, joined to the category bitmasks that compiled
        predicates read.

        Call this after compiling all predicates. If none reads a bitmask, `relation_sql` is returned unchanged.
        """
        if not self._flag_masks:
            return relation_sql
        select_items, joins = list(columns), ""
        for feature_index, bin_masks in self._flag_masks.items():
            packed_flag_columns = {
                f"flags_{feature_index}_{first_flag_index // _FLAGS_PER_BIGINT_COLUMN}": _pack_flags(
                    bin_masks[first_flag_index : first_flag_index + _FLAGS_PER_BIGINT_COLUMN]
                )
                for first_flag_index in range(0, len(bin_masks), _FLAGS_PER_BIGINT_COLUMN)
            }
            columns_by_bin = {"flagged_bin": range(len(bin_masks[0])), **packed_flag_columns}
            flag_table = self._dialect.build_inline_table(
                {name: ("BIGINT", values) for name, values in columns_by_bin.items()}
            )
            joins += self._encoder.compile_lookup_join(
                feature_index,
                f"(SELECT value, {', '.join(packed_flag_columns)} "
                f"FROM {self._encoder.encodings[feature_index].lookup_sql} AS bins "
                f"JOIN {flag_table} AS flags ON bin_index = flagged_bin)",
            )
            select_items += [
                f"{self._encoder.compile_lookup_column(feature_index, name, values[0])} AS {name}"
                for name, values in packed_flag_columns.items()
            ]
        return f"(SELECT {', '.join(select_items)} FROM {relation_sql} AS staged{joins})"

    def _compile_split_with_surrogates(self, node: TreeNode, branch: int) -> str:
        """Return a predicate that a row takes `branch` of `node`, by its primary split or else the first usable
        surrogate.
        """
        assert node.split
        splits, predicates = [node.split, *(surrogate.split for surrogate in node.surrogates)], []
        for split in splits:
            feature_index = self._staged_indices[split.feature_index]
            mapper = self._encoder.encodings[feature_index].bin_mapper
            branch_by_bin = split.map_bins_to_branches(mapper)
            if split is splits[-1] and node.unseen_destination == branch:
                branch_by_bin[1:][branch_by_bin[1:] == NO_BRANCH] = branch
            if mapper.feature.feature_type is FeatureType.NUMERIC:
                predicates.append(self._compile_threshold(feature_index, split, branch_by_bin == branch))
                if not mapper.has_missing:
                    break
                continue
            takes_branch_sql = self._compile_membership(feature_index, branch_by_bin == branch)
            occurring_branches = branch_by_bin if mapper.has_missing else branch_by_bin[1:]
            if split is splits[-1] or NO_BRANCH not in occurring_branches:
                predicates.append(takes_branch_sql)
                break
            has_branch_sql = self._compile_membership(feature_index, branch_by_bin != NO_BRANCH)
            predicates.append(f"CASE WHEN {has_branch_sql} THEN {takes_branch_sql} END")
        return f"coalesce({', '.join(predicates)})" if len(predicates) > 1 else predicates[0]

    def _compile_threshold(self, feature_index: int, split: BinSplit, bin_mask: Bools) -> str:
        """Return a predicate that the numeric feature `feature_index` is in a bin of `bin_mask`; NULL if it is
        missing.

        It compares the unbinned value with the threshold of `split`.
        """
        mapper, column = self._encoder.encodings[feature_index].bin_mapper, f"feature_{feature_index}"
        includes_lowest_bin = bin_mask[mapper.first_regular_bin]
        if split.range_ends:
            threshold = self._format_number(mapper.values[split.range_ends[0] - mapper.first_regular_bin])
            predicate = f"{column} {'<=' if includes_lowest_bin else '>'} {threshold}"
        else:  # all regular values take one branch
            predicate = f"{column} {'=' if includes_lowest_bin else '<>'} {column}"
        special_clauses = "".join(
            f"WHEN {column} = {self._format_number(special_value)} THEN {bin_mask[bin_index]} "
            for bin_index, special_value in enumerate(mapper.special_values, 1)
        )
        return f"CASE {special_clauses}ELSE {predicate} END" if special_clauses else predicate

    def _compile_membership(self, feature_index: int, bin_mask: Bools) -> str:
        """Return a never-NULL predicate that the non-numeric feature `feature_index` is in a bin of `bin_mask`."""
        mapper, column = self._encoder.encodings[feature_index].bin_mapper, f"feature_{feature_index}"
        text_categories = (
            [*mapper.values, *mapper.pooled_categories] if mapper.feature.data_type is DataType.TEXT else []
        )
        if not self._dialect.has_cheap_joins and 0 < len(text_categories) <= _MAX_IN_LIST_LENGTH:
            in_list = ", ".join(
                self._dialect.quote_string(category)
                for category_number, category in enumerate(text_categories, 1)
                if bin_mask[min(category_number, mapper.bin_count - 1)]
            )
            if not in_list:
                return f"({column} IS NULL AND {bin_mask[0]})"
            return f"coalesce({column} IN ({in_list}), {bin_mask[0]})"
        bin_masks = self._flag_masks.setdefault(feature_index, [])
        flag_column_index, bit_index = divmod(len(bin_masks), _FLAGS_PER_BIGINT_COLUMN)
        bin_masks.append(bin_mask)
        return f"(flags_{feature_index}_{flag_column_index} & CAST({1 << bit_index} AS BIGINT)) <> 0"

    def _format_number(self, value: Value) -> str:
        return self._dialect.format_literal(value, DataType.FLOAT)


def _pack_flags(bin_masks: Sequence[Bools]) -> list[int]:
    """Return one integer per bin, in which bit i is that bin's element of `bin_masks[i]`."""
    return list(((1 << np.arange(len(bin_masks))) @ np.array(bin_masks)).tolist())
