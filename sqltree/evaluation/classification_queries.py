"""The queries that count scored rows by actual class and predicted probabilities, for a `ClassificationReport`."""

from dataclasses import replace
from functools import partial

import numpy as np
from sqlglot import exp

from sqltree.compile.decisions import DecisionRule, compile_has_null_payoff
from sqltree.compile.scores import ScoreCompiler, compile_column_sum
from sqltree.engines.temp_tables import TempTableScope
from sqltree.evaluation.class_groups import (
    MAX_UNSEEN_CLASSES,
    ClassGroup,
    build_class_report,
    collect_unseen_classes,
    find_class_column,
)
from sqltree.evaluation.classification import ClassificationReport
from sqltree.evaluation.classification_counts import (
    MIN_PROBABILITY,
    AdvantageGroups,
    BinnedScoreStatistics,
    ClassLossSums,
    ScoreGroups,
)
from sqltree.evaluation.decision_groups import NO_DECISION, build_decision_sql, filter_decision_groups
from sqltree.evaluation.grouping import (
    IS_USABLE_GROUP,
    build_group_query,
    build_input_relation,
    build_merge_query,
    can_fetch_groups,
)
from sqltree.evaluation.score_bins import ScoreBinner
from sqltree.model.ensemble import Link
from sqltree.scoring.scored_rows import ScoredRows
from sqltree.sql.builders import make_column, make_integer, make_literal
from sqltree.sql.expressions import make_case


def aggregate_classification(
    rows: ScoredRows, rule: DecisionRule, min_confidence: float | None = None
) -> ClassificationReport:
    """Count `rows` by actual class and predicted probabilities, and return the classification report.

    `rule` makes the decisions, and its target holds the priors. If there are so many distinct scores that they are
    binned, no bin mixes rows whose highest probabilities are on different sides of `min_confidence`.
    """
    report = _count_by_scores(rows, rule, min_confidence)
    if not rule.has_row_payoffs or len(rule.target.decisions) < 2:
        return report
    return replace(report, advantage_bins=_bin_row_payoffs(rows, rule, len(report.classes)))


def _count_by_scores(
    rows: ScoredRows, rule: DecisionRule, min_confidence: float | None
) -> ClassificationReport:
    """Return the report of `aggregate_classification` from one scan, without the curves of payoffs that read columns."""
    engine, model, class_count = rows.engine, rows.model, len(rule.target.classes)
    if rows.has_outputs_by_leaf:
        # Only an excess of unseen classes can reach the limit: a weight is NULL or has one of three signs.
        max_group_count = len(model.nodes) * (class_count + MAX_UNSEEN_CLASSES + 2) * 4
        max_group_count *= len(rule.target.decisions) + 1 if rule.has_row_payoffs else 1
        fetched_groups = engine.fetch_all(
            f"{_build_class_group_query(rows, rule, {})} LIMIT {max_group_count}"
        )
        collect_unseen_classes(
            rows,
            (class_value for *_, class_index, class_value, _ in fetched_groups if class_index == class_count),
        )
        usable_groups, rows_left_out = filter_decision_groups(rows, fetched_groups)
        nodes = model.nodes
        class_groups = [ClassGroup._make((*group, nodes[group[0]].estimate)) for group in usable_groups]
        return build_class_report(rows, rule, class_groups, rows_left_out)
    probability_sql_by_column = _build_probability_columns(rows)
    group_query = _build_class_group_query(rows, rule, probability_sql_by_column)
    with TempTableScope(engine) as temp_tables:
        scores_table, group_count = temp_tables.cache_query("scores", group_query)
        if not can_fetch_groups(group_count, class_count):
            return _BinnedAggregator(rows, rule, scores_table, list(probability_sql_by_column)).build_report(
                min_confidence
            )
        usable_groups, rows_left_out = filter_decision_groups(
            rows, engine.fetch_all(f"SELECT * FROM {scores_table} AS scores")
        )
        class_groups = [
            ClassGroup._make((*group[:-class_count], group[-class_count:])) for group in usable_groups
        ]
        return build_class_report(rows, rule, class_groups, rows_left_out)


def _build_probability_columns(rows: ScoredRows) -> dict[str, str]:
    return {
        f"probability_{class_index}": rows.plan.render_expression(probability)
        for class_index, probability in enumerate(rows.plan.compile_class_probabilities())
    }


def _build_class_index_sql(rows: ScoredRows) -> str:
    """Return SQL for the index of the class in the column `actual`, or the class count if training did not see it."""
    target = rows.model.target
    case_branches = [
        (
            exp.EQ(this=make_column("actual"), expression=make_literal(class_value, target.data_type)),
            make_integer(class_index),
        )
        for class_index, class_value in enumerate(target.classes)
    ]
    return rows.plan.render_expression(make_case(case_branches, make_integer(len(target.classes))))


def _bin_row_payoffs(rows: ScoredRows, rule: DecisionRule, class_count: int) -> list[AdvantageGroups]:
    """Score `rows` again, and return them binned by the advantage of each decision of `rule`, whose payoffs read columns."""
    dialect, probability_sql_by_column = rows.engine.dialect, _build_probability_columns(rows)
    column_by_payoff: dict[str, str] = {}
    payoffs_sql = [
        [
            column_by_payoff.setdefault(payoff, f"payoff_{len(column_by_payoff)}")
            if isinstance(payoff, str)
            else dialect.format_double(payoff)
            for payoff in class_payoffs
        ]
        for class_payoffs in rule.payoffs or ()
    ]
    input_sql_by_name = {
        "actual": rows.target_sql,
        "total_weight": dialect.cast(rows.weight_sql or "1", "DOUBLE"),
        "has_null_payoff": rows.plan.render_expression(compile_has_null_payoff(rule)),
        **probability_sql_by_column,
        **{column: dialect.cast(payoff, "DOUBLE") for payoff, column in column_by_payoff.items()},
    }
    query = (
        f"SELECT *, {_build_class_index_sql(rows)} AS class_index FROM {build_input_relation(rows, input_sql_by_name)}\n"
        "WHERE actual IS NOT NULL AND total_weight > 0 AND NOT has_null_payoff"
    )
    with TempTableScope(rows.engine) as temp_tables:
        table, _ = temp_tables.cache_query("payoffs", query)
        binner = ScoreBinner(rows.engine, f"{table} AS payoffs", class_count)
        return binner.bin_by_advantage(list(probability_sql_by_column), payoffs_sql)


def _build_class_group_query(
    scored_rows: ScoredRows, rule: DecisionRule, probability_sql_by_column: dict[str, str]
) -> str:
    """Return a query that sums the weight of `scored_rows` by leaf, decision, actual class and probabilities."""
    target, dialect = scored_rows.model.target, scored_rows.engine.dialect
    output_sql_by_name = {
        "decision_index": "0" if rule.is_defined_by_target else "decision",
        "profit_sum": "sum(weight * profit)" if rule.has_row_payoffs else "0",
        "class_index": _build_class_index_sql(scored_rows),
        "class_value": dialect.cast("actual", "VARCHAR") if target.data_type.is_temporal else "actual",
        "total_weight": dialect.cast("sum(weight)", "DOUBLE"),
    }
    input_sql_by_name = {"actual": scored_rows.target_sql, **probability_sql_by_column}
    input_sql_by_name |= build_decision_sql(scored_rows, rule)
    return build_group_query(
        scored_rows,
        input_sql_by_name,
        [name for name in input_sql_by_name if name != "profit"],
        output_sql_by_name | {column_name: column_name for column_name in probability_sql_by_column},
    )


class _BinnedAggregator:
    """Builds a classification report from a temporary table of row counts by class and score, too large to fetch.

    Table rows that lead to the same predictions are merged, and get their mean probabilities. The probabilities that
    lead to one prediction form a convex set, so their mean gives the same prediction. Losses are summed exactly in
    SQL. Only the ranking metrics, such as AUC, are approximate, because they use narrow score bins.
    """

    def __init__(
        self, rows: ScoredRows, rule: DecisionRule, table: str, probability_columns: list[str]
    ) -> None:
        self._rows, self._rule, self._table = rows, rule, table
        self._engine, self._dialect = rows.engine, rows.engine.dialect
        self._probability_columns = probability_columns

    def build_report(self, min_confidence: float | None) -> ClassificationReport:
        """Query the table of row counts by class and score, and return a classification report.

        Losses are exact, and ranking metrics use binned scores. Rows whose highest probabilities are on different
        sides of `min_confidence` are not merged.
        """
        scored_rows, training_class_count = self._rows, len(self._probability_columns)
        unseen_class_rows = self._engine.fetch_all(
            f"SELECT DISTINCT class_value FROM {self._table} AS scores WHERE class_index = {training_class_count} "
            f"LIMIT {MAX_UNSEEN_CLASSES + 2}"
        )
        collect_unseen_classes(scored_rows, (column_value for (column_value,) in unseen_class_rows))
        loss_expressions = self._build_loss_expressions()
        grouping_keys = [
            "decision_index",
            "class_index",
            "class_value",
            *self._build_decision_keys(min_confidence),
        ]
        select_expressions = [
            "decision_index",
            "sum(profit_sum)",
            "class_index",
            "class_value",
            "sum(total_weight)",
        ]
        select_expressions += [
            f"sum(total_weight * {sql})" for sql in (*loss_expressions, *self._probability_columns)
        ]
        usable_groups, rows_left_out = filter_decision_groups(
            scored_rows,
            self._engine.fetch_all(build_merge_query(self._table, grouping_keys, select_expressions)),
        )
        # Each group has the fields of a ClassGroup up to its weight, then the weighted sums.
        sum_count = len(loss_expressions) + training_class_count
        weights_and_sums = np.array([group[-sum_count - 1 :] for group in usable_groups], dtype=float)
        weights, group_losses, probability_sums = np.hsplit(weights_and_sums, [1, 1 + len(loss_expressions)])
        class_groups = [
            ClassGroup._make((*group[:-sum_count], probabilities))
            for group, probabilities in zip(usable_groups, probability_sums / weights, strict=True)
        ]
        report = build_class_report(scored_rows, self._rule, class_groups, rows_left_out)
        loss_sums = np.zeros((len(report.classes), len(loss_expressions)))
        for class_group, losses in zip(class_groups, group_losses, strict=True):
            loss_sums[find_class_column(class_group, report.classes, training_class_count)] += losses
        return self._add_score_bins(report, ClassLossSums(*loss_sums.T))

    def _add_score_bins(self, report: ClassificationReport, loss_sums: ClassLossSums) -> ClassificationReport:
        """Return `report` with `loss_sums`, and with the rows binned by each probability and each decision's advantage."""
        target, columns = self._rule.target, self._probability_columns
        usable_sql = f"(SELECT * FROM {self._table} AS scores WHERE {IS_USABLE_GROUP} AND decision_index <> {NO_DECISION})"
        binner = ScoreBinner(self._engine, f"{usable_sql} AS scores", len(report.classes))
        probability_bins = list(map(binner.bin_by_probability, columns))
        zero_score_group = ScoreGroups(np.zeros(1), report.counts.sum(axis=0, keepdims=True))
        probability_bins += [zero_score_group for _unseen_class in report.classes[len(columns) :]]
        report = replace(report, binned=BinnedScoreStatistics(loss_sums, probability_bins))
        if target.payoff is None or len(target.decisions) < 2:
            return report
        payoffs_sql = [
            list(map(self._dialect.format_double, class_payoffs)) for class_payoffs in target.payoff
        ]
        return replace(report, advantage_bins=binner.bin_by_advantage(columns, payoffs_sql))

    def _build_decision_keys(self, probability_threshold: float | None) -> list[str]:
        """Return the GROUP BY expressions that keep rows with different predictions in different groups.

        The expressions are the most probable class, the best decisions under the model's and the evaluation's payoff
        matrices, and whether the highest probability exceeds `probability_threshold`.
        """
        model_target = self._rows.model.target
        target_without_payoff = replace(model_target, payoff=None, decisions=model_target.classes)
        targets_by_payoff = {
            target.payoff: target for target in (target_without_payoff, model_target, self._rule.target)
        }
        compile_sum = partial(compile_column_sum, self._probability_columns)
        grouping_keys = [
            self._rows.plan.render_expression(
                ScoreCompiler(target, Link.IDENTITY, compile_sum).compile_decision_position()
            )
            for target in targets_by_payoff.values()
        ]
        if probability_threshold:
            max_probability_sql = f"greatest({', '.join(self._probability_columns)}, 0)"
            grouping_keys.append(
                f"{max_probability_sql} > {self._dialect.format_double(float(probability_threshold))}"
            )
        return grouping_keys

    def _build_loss_expressions(self) -> list[str]:
        """Return three per-row SQL expressions: the log loss and the two terms of the Brier score.

        The terms are (1 - probability of the actual class)², and the sum of the other classes' squared probabilities.
        """
        indexed_probability_columns = list(enumerate(self._probability_columns))
        when_clauses = " ".join(
            f"WHEN {class_index} THEN {column_name}"
            for class_index, column_name in indexed_probability_columns
        )
        actual_probability_sql = f"CASE class_index {when_clauses} ELSE 0 END"
        # PostgreSQL raises an error where a product underflows.
        other_squares_sql = " + ".join(
            f"CASE WHEN class_index <> {class_index} AND {probability_column} > 1e-99 "
            f"THEN {probability_column} * {probability_column} ELSE 0 END"
            for class_index, probability_column in indexed_probability_columns
        )
        return [
            f"-ln(greatest({actual_probability_sql}, {self._dialect.format_double(MIN_PROBABILITY)}))",
            f"power(1 - {actual_probability_sql}, 2)",
            f"({other_squares_sql})",
        ]
