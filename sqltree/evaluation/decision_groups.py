"""The decision and the profit of each evaluated row, where the probabilities alone do not determine them."""

from collections.abc import Sequence
from typing import Any

from sqlglot import exp

from sqltree.compile.decisions import (
    DecisionRule,
    compile_actual_profit,
    compile_decision_position,
    compile_has_null_payoff,
)
from sqltree.errors import SqltreeError
from sqltree.evaluation.grouping import filter_groups
from sqltree.scoring.scored_rows import ScoredRows
from sqltree.sql.builders import make_double, make_integer
from sqltree.sql.expressions import make_case

NO_DECISION = -1  # the decision index of a row with a NULL payoff
_DECISION_POSITION = 5  # in a fetched group: after the four check columns and the leaf


def build_decision_sql(scored_rows: ScoredRows, rule: DecisionRule) -> dict[str, str]:
    """Return the SQL of a row's 0-based `decision` and of its actual `profit`, by name, as far as `rule` needs them."""
    if rule.is_defined_by_target:
        return {}
    plan = scored_rows.plan
    decision = exp.Sub(this=compile_decision_position(plan, rule), expression=make_integer(1))
    if not rule.has_row_payoffs:
        return {"decision": plan.render_expression(decision)}
    class_profits = [
        (scored_rows.compile_is_class(class_index), compile_actual_profit(plan, rule, class_index))
        for class_index in range(len(rule.target.classes))
    ]
    null_payoff_arm = (compile_has_null_payoff(rule), make_integer(NO_DECISION))
    return {
        "decision": plan.render_expression(make_case([null_payoff_arm], decision)),
        "profit": plan.render_expression(make_case(class_profits, make_double(0))),
    }


def filter_decision_groups(
    scored_rows: ScoredRows, fetched_groups: Sequence[Sequence[Any]]
) -> tuple[list[tuple[Any, ...]], dict[str, int]]:
    """Return the result of `filter_groups`, which also leaves out and counts the groups that have no decision."""
    decided_groups = [group for group in fetched_groups if group[_DECISION_POSITION] != NO_DECISION]
    undecided_count = sum(
        int(group[0]) for group in fetched_groups if group[_DECISION_POSITION] == NO_DECISION
    )
    if undecided_count and not decided_groups:
        raise SqltreeError(
            f"An entry of the matrix is NULL in every row of {scored_rows.source.description}."
        )
    usable_groups, rows_left_out = filter_groups(scored_rows, decided_groups)
    return usable_groups, rows_left_out | ({"NULL in the matrix": undecided_count} if undecided_count else {})
