"""The GROUP BY query that reduces scored rows to groups with the same leaf and scores.

Every group starts with four check columns, from which `filter_groups` validates the weights and excludes the rows
that have no target or no weight.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqltree.errors import SqltreeError
from sqltree.scoring.scored_rows import ScoredRows
from sqltree.sources.weights import validate_weights
from sqltree.sql.dialects import format_select_list

# With more groups than this, the database merges groups with close scores into bins before they are fetched.
MAX_FETCHED_GROUPS = 50_000
_SCORES_PER_GROUP = 20  # the limit is reduced in proportion for groups with more scores than this

IS_USABLE_GROUP = "target_count > 0 AND min_weight > 0"
_CHECK_COLUMNS = {
    "row_count": "count(*)",
    "target_count": "count(actual)",
    "min_weight": "min(weight)",
    "max_weight": "max(weight)",
}
_MERGED_CHECK_COLUMNS = "sum(row_count), sum(target_count), min(min_weight), max(max_weight)"


def can_fetch_groups(group_count: int, score_count: int = 1) -> bool:
    """Return whether a GROUP BY result of `group_count` rows, with `score_count` scores each, is small enough to
    fetch whole.
    """
    return group_count * max(score_count, _SCORES_PER_GROUP) <= MAX_FETCHED_GROUPS * _SCORES_PER_GROUP


def build_group_query(
    scored_rows: ScoredRows,
    input_sql_by_name: Mapping[str, str],
    grouping_keys: Sequence[str],
    output_sql_by_name: Mapping[str, str],
) -> str:
    """Return a query that groups `scored_rows` by leaf id and `grouping_keys`.

    Its columns are the row count, non-NULL target count, minimum and maximum weight, `leaf`, then
    `output_sql_by_name`. `input_sql_by_name` defines per-row values, and must include `actual`, the target. The keys
    and outputs can refer to those names and to `leaf` and `weight`.
    """
    leaf_sql = (
        scored_rows.plan.render_expression(scored_rows.plan.compile_leaf())
        if scored_rows.plan.has_leaf
        else "0"
    )
    input_sql_by_name = {"leaf": leaf_sql, "weight": scored_rows.weight_sql or "1", **input_sql_by_name}
    grouping_keys = (
        ["leaf", *grouping_keys, "sign(weight)"] if scored_rows.weight_name else ["leaf", *grouping_keys]
    )
    return (
        f"SELECT {format_select_list(_CHECK_COLUMNS)}, leaf, {format_select_list(output_sql_by_name)}\n"
        f"FROM {build_input_relation(scored_rows, input_sql_by_name)}\nGROUP BY {', '.join(grouping_keys)}"
    )


def build_input_relation(scored_rows: ScoredRows, sql_by_name: Mapping[str, str]) -> str:
    """Return an aliased relation with the columns `sql_by_name` for each of `scored_rows`."""
    # An alias in the subquery's select list could shadow a feature, so its columns are named outside it.
    return (
        f"(SELECT {', '.join(sql_by_name.values())}\nFROM {scored_rows.from_clause}) "
        f"AS scored ({', '.join(sql_by_name)})"
    )


def build_merge_query(
    groups_sql: str, grouping_keys: Sequence[str], select_expressions: Sequence[str]
) -> str:
    """Return a query that re-aggregates the unaliased relation `groups_sql` by leaf id and `grouping_keys`.

    Both relations start with the row count, non-NULL target count, minimum and maximum weight, and `leaf`. In the
    result, `select_expressions` follow.
    """
    grouping_keys = ["leaf", "target_count > 0", "sign(min_weight)", *grouping_keys]
    return (
        f"SELECT {_MERGED_CHECK_COLUMNS}, leaf, {', '.join(select_expressions)}\n"
        f"FROM {groups_sql} AS score_groups\nGROUP BY {', '.join(grouping_keys)}"
    )


def filter_groups(
    scored_rows: ScoredRows, fetched_groups: Iterable[Sequence[Any]]
) -> tuple[list[tuple[Any, ...]], dict[str, int]]:
    """Return the GROUP BY result rows `fetched_groups` that have a target and a weight, and the excluded row counts
    by reason.

    The first four columns (row count, target count, minimum and maximum weight) are removed. Raise `SqltreeError` if
    a weight is negative or infinite, or if every group is excluded.
    """
    usable_groups, excluded_counts, source_description = [], Counter[str](), scored_rows.source.description
    for row_count, target_count, min_weight, max_weight, *output_values in fetched_groups:
        if scored_rows.weight_name:
            validate_weights(scored_rows.weight_name, source_description, min_weight, max_weight)
        if not target_count:
            excluded_counts["no target"] += int(row_count)
        elif not min_weight:
            excluded_counts["no weight"] += int(row_count)
        else:
            usable_groups.append(tuple(output_values))
    if not usable_groups:
        requirement_text = ""
        if excluded_counts:
            requirement_text = (
                " with a target and a weight above 0" if scored_rows.weight_name else " with a target"
            )
        raise SqltreeError(f"There are no rows{requirement_text} in {source_description} to evaluate on.")
    return usable_groups, dict(sorted(excluded_counts.items()))
