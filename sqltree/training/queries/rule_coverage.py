"""Count the rows that candidate rules cover, from a table of bitmasks of the conditions that each row fails."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from sqltree.engines.temp_tables import TempTableScope
from sqltree.learn.arrays import Floats, Ints
from sqltree.learn.dataset import RowPartition
from sqltree.learn.rules.predicates import (
    WORD_BITS,
    BinCondition,
    FailedConditionCounts,
    RuleMask,
    RuleOverlaps,
)
from sqltree.training.preprocessing.bit_packing import EncodedTable
from sqltree.training.preprocessing.packing_queries import JOIN_BATCH_SIZE
from sqltree.training.queries.fragments import UNIT_WEIGHT

MAX_COVERAGE_PATTERNS = 100_000  # for a table with more rows, the combinations of matched rules are sampled
_SAMPLING_RESOLUTION = 2**20
_BITMASK_QUERY_BATCH_SIZE = 50


class SqlRuleCoverage:
    """Counts in SQL the training rows that candidate rules match, for `RuleCoverage` of `sqltree.learn.rules`.

    `condition_groups` lists the rules' conditions, in groups that each fit one 64-bit mask. The constructor evaluates
    them once into a temporary table, in which bit j of the column `failed_<i>` is set if the row fails
    `condition_groups[i][j]`. All of `rows` must be at the root node.
    """

    def __init__(
        self,
        temp_tables: TempTableScope,
        table: EncodedTable,
        rows: RowPartition,
        class_count: int,
        condition_groups: Sequence[Sequence[BinCondition]],
    ) -> None:
        self._engine, self._dialect = temp_tables.engine, temp_tables.engine.dialect
        self._table, self._class_count = table, class_count
        weight_columns = [column for column in rows.stat_expressions if column != UNIT_WEIGHT]
        self._weight_sum = f"sum({weight_columns[0]})" if weight_columns else "count(*)"
        self._failures_sql = rows.relation_sql

        pending_features = sorted(
            {condition.feature_index for condition_group in condition_groups for condition in condition_group}
        )
        bitmask_operands = [["CAST(0 AS BIGINT)"] for _ in condition_groups]
        while pending_features:
            batch_feature_indices, pending_features = (
                pending_features[:JOIN_BATCH_SIZE],
                pending_features[JOIN_BATCH_SIZE:],
            )
            joins = ""
            for feature_index in batch_feature_indices:
                failed_bits = self._compute_failed_bits(feature_index, condition_groups)
                joins += self._compile_lookup_join(feature_index, failed_bits)
                for bitmask_index in failed_bits:
                    bitmask_operands[bitmask_index].append(
                        f"lookup_{feature_index}.failed_bits_{bitmask_index}"
                    )
            select_items = ["node_key", *weight_columns]
            if pending_features:
                select_items.append(table.word_columns)
            select_items += [
                f"{' | '.join(operands)} AS failed_{column_index}"
                for column_index, operands in enumerate(bitmask_operands)
            ]
            self._failures_sql, _ = temp_tables.create_table(
                "failed_conditions",
                f"SELECT {',\n  '.join(select_items)} FROM {self._failures_sql} AS node_rows{joins}",
            )
            bitmask_operands = [[f"failed_{column_index}"] for column_index in range(len(condition_groups))]

    def count_failed_conditions(self, rules: Sequence[RuleMask], max_failed: int) -> FailedConditionCounts:
        def get_word_index(rule_index: int) -> int:
            return rules[rule_index].word_index

        queries = [
            self._build_failure_query(
                word_index, {index: rules[index].bits for index in rule_indices}, max_failed
            )
            for word_index, rule_indices in groupby(
                sorted(range(len(rules)), key=get_word_index), get_word_index
            )
        ]
        batch_results = [
            self._engine.fetch_numpy(
                "\nUNION ALL ".join(queries[batch_start : batch_start + _BITMASK_QUERY_BATCH_SIZE])
            )
            for batch_start in range(0, len(queries), _BITMASK_QUERY_BATCH_SIZE)
        ]
        *key_arrays, class_indices, weights = (
            np.concatenate(column) for column in zip(*batch_results, strict=True)
        )
        (rule_indices, failed_bits), stats = self._pivot_classes(key_arrays, class_indices, weights)
        return FailedConditionCounts(rule_indices, failed_bits, stats)

    def count_overlaps(self, rules: Sequence[RuleMask]) -> RuleOverlaps:
        match_bitmask_expressions = {
            f"matched_{first_rule_index // WORD_BITS}": " | ".join(
                f"CASE WHEN {_compile_rule_predicate(rule)} THEN CAST({1 << bit_index} AS BIGINT) ELSE 0 END"
                for bit_index, rule in enumerate(rules[first_rule_index : first_rule_index + WORD_BITS])
            )
            for first_rule_index in range(0, len(rules), WORD_BITS)
        }
        key_columns = [*match_bitmask_expressions, "node_key"]
        select_list = ",\n  ".join(f"{sql} AS {name}" for name, sql in match_bitmask_expressions.items())
        query = (
            f"SELECT {select_list},\n  node_key, {self._weight_sum} AS weight FROM {self._failures_sql} AS failures "
            f"GROUP BY {', '.join(str(column_index + 1) for column_index in range(len(key_columns)))}"
        )
        if self._table.row_count > MAX_COVERAGE_PATTERNS:
            query = self._sample_groups(query, key_columns)
        *match_bitmasks, class_indices, weights = self._engine.fetch_numpy(query)
        distinct_match_bitmasks, stats = self._pivot_classes(match_bitmasks, class_indices, weights)
        groups_by_rule = [
            np.flatnonzero((distinct_match_bitmasks[rule_index // WORD_BITS] >> (rule_index % WORD_BITS)) & 1)
            for rule_index in range(len(rules))
        ]
        rule_indices = np.repeat(np.arange(len(rules)), list(map(len, groups_by_rule)))
        return RuleOverlaps(np.concatenate(groups_by_rule), rule_indices, stats)

    def count_first_matches(self, rules: Sequence[RuleMask]) -> Floats:
        when_clauses = "".join(
            f"WHEN {_compile_rule_predicate(rule)} THEN {rule_index}\n"
            for rule_index, rule in enumerate(rules)
        )
        rule_indices, class_indices, weights = self._engine.fetch_numpy(
            f"SELECT CASE {when_clauses}END AS rule_index, node_key, {self._weight_sum} AS weight "
            f"FROM {self._failures_sql} AS failures GROUP BY 1, 2"
        )
        stats = np.zeros((self._class_count, len(rules)))
        stats[class_indices, rule_indices] = weights
        return stats

    def _compute_failed_bits(
        self, feature_index: int, condition_groups: Sequence[Sequence[BinCondition]]
    ) -> dict[int, Ints]:
        """Return, for each bin of the feature `feature_index`, a bitmask of the conditions on that feature that the
        bin fails.

        The result maps i to an array of one bitmask per bin, whose bit j stands for `condition_groups[i][j]`.
        """
        mapper = self._table.bin_mappers[feature_index]
        failed_bits: dict[int, Ints] = {}
        for group_index, conditions in enumerate(condition_groups):
            for bit_index, condition in enumerate(conditions):
                if condition.feature_index == feature_index:
                    condition_failure_bits = (~condition.get_bin_mask(mapper)).astype(np.int64) << bit_index
                    failed_bits[group_index] = failed_bits.get(group_index, 0) | condition_failure_bits
        return failed_bits

    def _compile_lookup_join(self, feature_index: int, failed_bits: dict[int, Ints]) -> str:
        """Return a JOIN clause that gives each row the bitmasks of the rule conditions that its bin of the feature
        `feature_index` fails.

        `failed_bits` maps each bitmask column's index to its value for each bin. The lookup table is run-length
        encoded in the SQL text.
        """
        bit_field, bin_count = (
            self._table.fields[feature_index],
            self._table.bin_mappers[feature_index].bin_count,
        )
        run_starts = np.flatnonzero(np.diff(list(failed_bits.values()), prepend=-1).any(axis=0))
        run_columns = {
            f"failed_bits_{bitmask_index}": ("BIGINT", bitmask_by_bin[run_starts])
            for bitmask_index, bitmask_by_bin in failed_bits.items()
        }
        run_columns |= {
            "start_bin": ("BIGINT", run_starts),
            "stop_bin": ("BIGINT", np.append(run_starts[1:], bin_count)),
        }
        lookup_sql = (
            f"(SELECT *, {self._dialect.build_series('start_bin', 'stop_bin')} AS bin_index "
            f"FROM {self._dialect.build_inline_table(run_columns)} AS bin_runs)"
        )
        return f"\nJOIN {lookup_sql} AS lookup_{feature_index} ON {bit_field.value_sql} = lookup_{feature_index}.bin_index"

    def _build_failure_query(self, word_index: int, bits_by_rule: dict[int, int], max_failed: int) -> str:
        """Return a query for the row weight by rule, bitmask of failed conditions and class.

        `bits_by_rule` maps each rule's index to its conditions' bits in the column `failed_<word_index>`. Only rows
        that fail at most `max_failed` of a rule's conditions are counted.
        """
        rule_table = self._dialect.build_inline_table(
            {
                "rule_index": ("INTEGER", list(bits_by_rule)),
                "rule_bits": ("BIGINT", list(bits_by_rule.values())),
            }
        )
        failed_sql = f"(failed_{word_index} & rule_bits)"
        return (
            f"SELECT rule_index, {failed_sql} AS failed_bits, node_key, {self._weight_sum} AS weight "
            f"FROM {self._failures_sql} AS failures CROSS JOIN {rule_table} AS rules "
            f"WHERE {self._dialect.count_set_bits(failed_sql)} <= {max_failed} GROUP BY 1, 2, 3"
        )

    def _sample_groups(self, groups_query: str, key_columns: Sequence[str]) -> str:
        """Return a query for a hash sample of at most about `MAX_COVERAGE_PATTERNS` of the weighted rows of
        `groups_query`, which `key_columns` identify.

        Weights are scaled to sum to that number. A row with a scaled weight w < 1 is kept with probability w, and
        gets the weight 1.
        """
        dialect, key_columns_sql = self._dialect, ", ".join(key_columns)
        total_weight = dialect.cast("sum(weight) OVER ()", "DOUBLE")
        scaled_weight = f"{dialect.cast('weight', 'DOUBLE')} * {MAX_COVERAGE_PATTERNS} / {total_weight}"
        return (
            f"SELECT {key_columns_sql}, greatest(scaled_weight, 1) AS weight\n"
            f"FROM (SELECT {key_columns_sql}, {scaled_weight} AS scaled_weight FROM ({groups_query}) AS patterns) AS scaled\n"
            f"WHERE {dialect.hash_values_twice(*key_columns)} % {_SAMPLING_RESOLUTION} "
            f"< scaled_weight * {_SAMPLING_RESOLUTION}"
        )

    def _pivot_classes(
        self, keys: Sequence[Ints], class_indices: Ints, weights: Floats
    ) -> tuple[Ints, Floats]:
        """Merge grouped rows that differ only in class. `keys` has one array per key column.

        Returns the sorted distinct keys, of shape (key columns, groups), and weights of shape (classes, groups).
        """
        sort_order = np.lexsort(keys[::-1])
        sorted_keys = np.array(keys, dtype=np.int64)[:, sort_order]
        starts_group = np.diff(sorted_keys, prepend=-1).any(axis=0)
        group_count = starts_group.sum()
        flat_indices = class_indices[sort_order].astype(np.int64) * group_count + np.cumsum(starts_group) - 1
        stats = np.bincount(flat_indices, weights[sort_order].astype(float), self._class_count * group_count)
        return sorted_keys[:, starts_group], stats.astype(float).reshape(self._class_count, -1)


def _compile_rule_predicate(rule: RuleMask) -> str:
    """Return a predicate that a row fails none of the conditions of `rule`."""
    return f"(failed_{rule.word_index} & {rule.bits}) = 0"
