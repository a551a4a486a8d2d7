"""Compilation of predictions and probabilities from raw scores, for ensembles and fractionally routed rows.

A raw score is a sum over many nodes. A scalar SQL expression cannot name a sum and reuse it, so each formula here
is arranged to contain as few copies of the sums as possible.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from sqlglot import exp

from sqltree.model.ensemble import Ensemble, Link
from sqltree.model.model_data import ModelData
from sqltree.model.schema import Target
from sqltree.sql.builders import (
    make_choice,
    make_column,
    make_division,
    make_double,
    make_exp,
    make_function_call,
    make_greatest,
    make_integer,
    make_least,
    make_nearest_integer,
    make_remainder,
)
from sqltree.sql.expressions import combine_terms, make_case

TIE_TOLERANCE = 1e-9  # as in Target.choose_decision
_MAX_EXP_ARGUMENT = 300.0  # PostgreSQL raises an error where EXP, or a ratio of two, overflows or underflows


@dataclass(frozen=True)
class ScoreCompiler:
    """Builds SQL for predictions and probabilities by applying `link` (such as logistic or softmax) to raw scores.

    `compile_weighted_sum(weights)` returns a new expression for the dot product of `weights` and the raw scores.
    """

    target: Target
    link: Link
    compile_weighted_sum: Callable[[Sequence[float]], exp.Expr]

    def compile_regression_value(self) -> exp.Expr:
        """Return SQL for a regression model's prediction: the weighted sum of the node values that a row reaches,
        plus any base score. The inverse of a log or logit link is applied to that sum.
        """
        if self.link is Link.LOGIT:
            return _compile_logistic(self.compile_weighted_sum([-1.0]))
        score = self.compile_weighted_sum([1.0])
        return _compile_exp(score) if self.link is Link.LOG else score

    def compile_probability(self, class_index: int) -> exp.Expr:
        """Return the probability of the class at `class_index`."""
        if self.link is Link.LOGISTIC:
            return _compile_logistic(self.compile_weighted_sum([-1.0 if class_index else 1.0]))
        if self.link is Link.SOFTMAX:
            return self._normalize_softmax(_compile_exp(self._compile_score(class_index)))
        # Rounding can make a sum of probabilities exceed 1.
        return make_least([self._compile_score(class_index), make_double(1)])

    def compile_decision_probability(self) -> exp.Expr:
        """Return SQL for the probability of the predicted class.

        If the model predicts actions from a payoff matrix instead of classes, return the highest class probability.
        """
        target, class_indices = self.target, self._class_indices
        if target.payoff is not None and target.decisions_are_classes:
            probabilities = [self.compile_probability(class_index) for class_index in class_indices]
            return make_choice(probabilities, self.compile_decision_position())
        if self.link is Link.SOFTMAX:
            max_score = make_greatest([self._compile_score(class_index) for class_index in class_indices])
            return self._normalize_softmax(_compile_exp(max_score))
        if len(class_indices) == 2:
            probability_minus_half = combine_terms(exp.Add, [self.compile_probability(1), make_double(-0.5)])
            return combine_terms(
                exp.Add, [make_double(0.5), make_function_call("ABS", probability_minus_half)]
            )
        return make_greatest([self.compile_probability(class_index) for class_index in class_indices])

    def compile_decision_position(self) -> exp.Expr:
        """Return SQL for the 1-based position, in `target.decisions` (the predictable labels), of the one with the
        highest expected payoff.
        """
        target, class_indices = self.target, self._class_indices
        if self.link is Link.SOFTMAX and target.payoff is None:
            scores = [_clip_exponent(self._compile_score(class_index)) for class_index in class_indices]
            return _compile_argmax(scores, -_MAX_EXP_ARGUMENT)
        payoff = target.payoff or [self._make_one_hot(class_index) for class_index in class_indices]
        decision_payoffs = [
            [payoff_value / target.payoff_scale for payoff_value in payoff_column]
            for payoff_column in zip(*payoff, strict=True)
        ]
        if len(decision_payoffs) == 2:
            class_payoff_differences = [
                second_payoff - first_payoff
                for first_payoff, second_payoff in zip(*decision_payoffs, strict=True)
            ]
            payoff_difference = self._compile_expectation(class_payoff_differences)
            is_second_decision_better = exp.GT(this=payoff_difference, expression=make_double(TIE_TOLERANCE))
            return make_case([(is_second_decision_better, make_integer(2))], make_integer(1))
        return _compile_argmax([self._compile_expectation(payoffs) for payoffs in decision_payoffs], -1.0)

    @property
    def _class_indices(self) -> range:
        return range(len(self.target.classes))

    def _compile_expectation(self, class_values: Sequence[float]) -> exp.Expr:
        """Return SQL for the mean of `class_values`, one number per class, weighted by a row's class probabilities."""
        if self.link is Link.LOGISTIC:
            class_value_difference = make_double(class_values[1] - class_values[0])
            expected_difference = combine_terms(
                exp.Mul, [class_value_difference, self.compile_probability(1)]
            )
            return combine_terms(exp.Add, [make_double(class_values[0]), expected_difference])
        if self.link is Link.SOFTMAX:
            weighted_exp_terms = [
                combine_terms(
                    exp.Mul, [make_double(class_value), _compile_exp(self._compile_score(class_index))]
                )
                for class_index, class_value in enumerate(class_values)
            ]
            return self._normalize_softmax(combine_terms(exp.Add, weighted_exp_terms))
        return self.compile_weighted_sum(class_values)

    def _make_one_hot(self, class_index: int) -> list[float]:
        return [float(index == class_index) for index in self._class_indices]

    def _compile_score(self, class_index: int) -> exp.Expr:
        return self.compile_weighted_sum(self._make_one_hot(class_index))

    def _normalize_softmax(self, numerator: exp.Expr) -> exp.Expr:
        """Return SQL that divides `numerator` by the sum of EXP(raw score) over all classes."""
        exp_scores = [_compile_exp(self._compile_score(class_index)) for class_index in self._class_indices]
        return make_division(numerator, combine_terms(exp.Add, exp_scores))


def compute_dot_product(weights: Sequence[float], values: Sequence[float]) -> float:
    return sum(weight * value for weight, value in zip(weights, values, strict=True))


def make_column_score_compiler(model: ModelData, score_columns: Sequence[str]) -> ScoreCompiler:
    """Return a compiler of the outputs of `model` that reads its raw scores from `score_columns`."""
    link = model.body.link if isinstance(model.body, Ensemble) else Link.IDENTITY
    return ScoreCompiler(model.target, link, partial(compile_column_sum, score_columns))


def compile_column_sum(column_names: Sequence[str], weights: Sequence[float]) -> exp.Expr:
    """Return an expression for the dot product of `weights` and the named columns, omitting zero weights."""
    weighted_columns = [
        make_column(name) if weight == 1 else combine_terms(exp.Mul, [make_double(weight), make_column(name)])
        for name, weight in zip(column_names, weights, strict=True)
        if weight
    ]
    return combine_terms(exp.Add, weighted_columns or [make_double(0)])


def _clip_exponent(score: exp.Expr) -> exp.Expr:
    return make_least(
        [make_greatest([score, make_double(-_MAX_EXP_ARGUMENT)]), make_double(_MAX_EXP_ARGUMENT)]
    )


def _compile_exp(score: exp.Expr) -> exp.Expr:
    return make_exp(_clip_exponent(score))


def _compile_logistic(negated_log_odds: exp.Expr) -> exp.Expr:
    inverse_odds = _compile_exp(negated_log_odds)
    return make_division(make_double(1), combine_terms(exp.Add, [make_double(1), inverse_odds]))


def _compile_argmax(values: Sequence[exp.Expr], lower_bound: float) -> exp.Expr:
    """Return the 1-based position of the first maximum of `values`, none of which is below `lower_bound`.

    Each value is written once: it is rounded to an integer multiple of `TIE_TOLERANCE`, and its reversed index is
    appended as a last digit in base `len(values)`. GREATEST finds the maximum, and the remainder gives its index.
    """
    value_count = len(values)
    sort_keys = []
    for value_index, value in enumerate(values):
        shifted_value = combine_terms(exp.Add, [value, make_double(-lower_bound)])
        scaled_value = combine_terms(exp.Mul, [shifted_value, make_double(1 / TIE_TOLERANCE)])
        sort_key_high_digits = combine_terms(
            exp.Mul, [make_nearest_integer(scaled_value), make_integer(value_count)]
        )
        sort_keys.append(
            combine_terms(exp.Add, [sort_key_high_digits, make_integer(value_count - 1 - value_index)])
        )
    reversed_index = make_remainder(make_greatest(sort_keys), make_integer(value_count))
    return exp.Sub(this=make_integer(value_count), expression=reversed_index)
