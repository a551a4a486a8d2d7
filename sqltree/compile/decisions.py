"""Decisions that are made at scoring time from a model's probabilities, by a threshold or by a profit matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqlglot import exp

from sqltree.compile.output_compiler import OutputCompiler
from sqltree.compile.outputs import cast_decision, get_decision_type
from sqltree.compile.scores import TIE_TOLERANCE, ScoreCompiler
from sqltree.errors import SqltreeError
from sqltree.model.ensemble import Link
from sqltree.model.schema import DataType, Target, format_value
from sqltree.sql.builders import (
    make_cast,
    make_choice,
    make_constant_lookup,
    make_double,
    make_function_call,
    make_greatest,
    make_integer,
    make_is_null,
    make_raw_sql,
    normalize_for_comparison,
)
from sqltree.sql.expressions import combine_terms, make_case

type Payoff = float | str  # a constant profit, or the SQL of a profit that depends on the row


@dataclass(frozen=True)
class DecisionRule:
    """How a row's class probabilities become a prediction.

    Attributes:
        target: The model's target with this rule's decisions, and with its payoff matrix if every entry is constant.
        payoffs: The profit of each decision, indexed `[actual class][decision]`, or None if there is no matrix.
        positive_index: The index of the positive class in `target.classes`.
        threshold: If set, the positive class is predicted from this probability on, whatever the payoffs are.
        column_names: The source columns that `payoffs` read.
    """

    target: Target
    payoffs: tuple[tuple[Payoff, ...], ...] | None
    positive_index: int
    threshold: float | None = None
    column_names: tuple[str, ...] = ()

    @property
    def has_row_payoffs(self) -> bool:
        """Whether some entry of the matrix depends on the row."""
        return self.payoffs is not None and self.target.payoff is None

    @property
    def is_defined_by_target(self) -> bool:
        """Whether `target.choose_decision` gives this rule's decisions."""
        return self.threshold is None and not self.has_row_payoffs


def compile_decision_outputs(plan: OutputCompiler, rule: DecisionRule) -> dict[str, exp.Expr]:
    """Return the SQL of the columns `prediction` and `probability`, that of the positive class, under `rule`."""
    return {
        "prediction": compile_decision(plan, rule),
        "probability": plan.compile_probability(rule.target.classes[rule.positive_index]),
    }


def compile_decision(plan: OutputCompiler, rule: DecisionRule) -> exp.Expr:
    """Return SQL for the class or action that `rule` chooses from the probabilities of `plan`."""
    target = rule.target
    if rule.is_defined_by_target:
        scores = plan.precomputed_scores and replace(plan.precomputed_scores, target=target)
        return replace(
            plan, model=replace(plan.model, target=target), precomputed_scores=scores
        ).compile_prediction()
    position = compile_decision_position(plan, rule)
    decision = cast_decision(
        make_constant_lookup(target.decisions, get_decision_type(target), position), target
    )
    if rule.threshold is not None:
        return decision
    return make_case([(compile_has_null_payoff(rule), exp.Null())], decision)


def compile_decision_position(plan: OutputCompiler, rule: DecisionRule) -> exp.Expr:
    """Return SQL for the 1-based position of a row's decision in `rule.target.decisions`.

    The first decision wins a tie. Without a threshold, the position is arbitrary for a row with a NULL payoff.
    """
    if rule.threshold is not None:
        return _compile_threshold_position(plan, rule.positive_index, rule.threshold)
    decision_count = len(rule.target.decisions)
    distinct_payoffs = dict.fromkeys(*class_payoffs for class_payoffs in _require_payoffs(rule))
    arms: list[tuple[exp.Expr, exp.Expr]] = []
    for decision_index in range(decision_count - 1):
        later_profits = [
            compile_expected_profit(plan, rule, index) for index in range(decision_index + 1, decision_count)
        ]
        payoff_scale = make_greatest(
            [make_function_call("ABS", _compile_payoff(payoff)) for payoff in distinct_payoffs]
        )
        tolerance = combine_terms(exp.Mul, [make_double(TIE_TOLERANCE), payoff_scale])
        profit = combine_terms(exp.Add, [compile_expected_profit(plan, rule, decision_index), tolerance])
        is_best = exp.GTE(this=profit, expression=make_greatest(later_profits))
        arms.append((is_best, make_integer(decision_index + 1)))
    return make_case(arms, make_integer(decision_count))


def compile_expected_profit(plan: OutputCompiler, rule: DecisionRule, decision_index: int) -> exp.Expr:
    """Return SQL for the mean payoff of the decision at `decision_index`, weighted by a row's class probabilities."""
    return _compile_expectation(
        plan, [class_payoffs[decision_index] for class_payoffs in _require_payoffs(rule)]
    )


def compile_expected_profits(plan: OutputCompiler, rule: DecisionRule) -> dict[str, exp.Expr]:
    """Return the SQL of a column `expected_profit_<decision>` for each decision of `rule`, by name."""
    return {
        f"expected_profit_{format_value(decision)}": compile_expected_profit(plan, rule, decision_index)
        for decision_index, decision in enumerate(rule.target.decisions)
    }


def compile_actual_profit(plan: OutputCompiler, rule: DecisionRule, class_index: int) -> exp.Expr:
    """Return SQL for the payoff of a row's decision if its actual class is the one at `class_index`."""
    class_payoffs = [_compile_payoff(payoff) for payoff in _require_payoffs(rule)[class_index]]
    return make_choice(class_payoffs, compile_decision_position(plan, rule))


def compile_has_null_payoff(rule: DecisionRule) -> exp.Expr:
    """Return a predicate for the rows in which a payoff is NULL or NaN. Some payoff of `rule` must depend on the row."""
    distinct_payoffs = dict.fromkeys(*class_payoffs for class_payoffs in _require_payoffs(rule))
    return combine_terms(
        exp.Or,
        [make_is_null(_compile_payoff(payoff)) for payoff in distinct_payoffs if isinstance(payoff, str)],
    )


def _compile_threshold_position(plan: OutputCompiler, positive_index: int, threshold: float) -> exp.Expr:
    """Return SQL for the 1-based position of the positive class if its probability is at least `threshold`, and
    otherwise for that of the most probable other class.
    """
    target = plan.model.target
    other_indices = [index for index in range(len(target.classes)) if index != positive_index]
    other_classes = tuple(target.classes[index] for index in other_indices)
    other_class_scores = ScoreCompiler(
        replace(target, classes=other_classes, decisions=other_classes, payoff=None),
        Link.IDENTITY,
        lambda weights: _compile_expectation(plan, [*weights[:positive_index], 0, *weights[positive_index:]]),
    )
    other_position = make_constant_lookup(
        [index + 1 for index in other_indices],
        DataType.INTEGER,
        other_class_scores.compile_decision_position(),
    )
    reaches_threshold = exp.GTE(
        this=plan.compile_probability(target.classes[positive_index]),
        # The scoring forms round differently, and must agree on a probability that equals the threshold.
        expression=make_double(threshold * (1 - TIE_TOLERANCE)),
    )
    return make_case([(reaches_threshold, make_integer(positive_index + 1))], other_position)


def _compile_expectation(plan: OutputCompiler, class_values: Sequence[Payoff]) -> exp.Expr:
    """Return SQL for the mean of `class_values`, one per class, weighted by a row's class probabilities."""
    terms = [
        combine_terms(exp.Mul, [_compile_payoff(value), plan.compile_probability(label)])
        for label, value in zip(plan.model.target.classes, class_values, strict=True)
        if value
    ]
    return combine_terms(exp.Add, terms or [make_double(0)])


def _compile_payoff(payoff: Payoff) -> exp.Expr:
    if isinstance(payoff, str):
        return normalize_for_comparison(make_cast(make_raw_sql(payoff), "DOUBLE"), DataType.FLOAT)
    return make_double(payoff)


def _require_payoffs(rule: DecisionRule) -> tuple[tuple[Payoff, ...], ...]:
    if rule.payoffs is None:
        raise SqltreeError(
            "An expected profit needs a profit or loss matrix. Give profit={actual class: {decision: value}}."
        )
    return rule.payoffs
