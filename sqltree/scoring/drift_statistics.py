"""The drift statistics that are ratios of sums: mean predictions and targets, RMSE, and NULL and unseen rates."""

from typing import NamedTuple

from sqlglot import exp

from sqltree.compile.missing_values import group_splits_by_feature, make_unseen_condition
from sqltree.compile.predicates import compile_condition, compile_indicator
from sqltree.model.schema import DatePartDerivation, Feature, FeatureType
from sqltree.scoring.psi_buckets import build_score_sql
from sqltree.scoring.scored_rows import ScoredRows
from sqltree.sql.builders import make_double, normalize_for_comparison
from sqltree.sql.expressions import combine_terms

_RANKS_PER_LOGIT = 1000  # the resolution of an ensemble's probabilities in the AUC


class Statistic(NamedTuple):
    """The SQL of one drift statistic: `numerator`, divided by `denominator` if there is one, in `template`.

    Both refer to sums over the rows of one period and one tree node or score band.
    """

    numerator: str
    denominator: str | None = None
    template: str = "{}"


class DriftStatistics:
    """The statistics of `rows`. Those of a classifier are about the class at `class_index`.

    Attributes:
        sums: The aggregates over the rows of one period and bucket, by alias.
        statistics: The output columns, by name.
        rank_sql: For a classifier with a target, SQL that orders the rows as their probabilities do; else None.
    """

    def __init__(self, rows: ScoredRows, class_index: int, has_target: bool) -> None:
        self._rows, self._class_index = rows, class_index
        self._model, self._plan, self._dialect = rows.model, rows.plan, rows.engine.dialect
        self.sums = {
            "total_weight": rows.build_weighted_count(),
            "square_weight": rows.build_square_weight_sum(),
            "row_count": rows.build_row_count(),
        }
        self.statistics: dict[str, Statistic] = {}
        self.rank_sql: str | None = None
        self._add_prediction_statistic()
        if has_target:
            self._add_target_statistics()
        self._add_feature_statistics()

    def _add_prediction_statistic(self) -> None:
        # All the rows of a node share one estimate, so it multiplies their total weight after aggregation.
        prediction_sum_sql = "total_weight * estimate"
        if not self._rows.node_column:
            prediction_sum_sql = "predicted_sum"
            self.sums[prediction_sum_sql] = self._rows.build_weighted_sum(self._build_row_estimate_sql())
        self.statistics["predicted"] = Statistic(prediction_sum_sql, "total_weight")

    def _add_target_statistics(self) -> None:
        """Add output columns for the weight of the rows that have a target, and their mean actual and predicted
        values.
        """
        scored_rows, target_sql = self._rows, self._rows.target_sql
        exposure_sql = scored_rows.exposure_sql
        if exposure_sql:
            target_sql = f"CASE WHEN {exposure_sql} IS NOT NULL THEN {target_sql} END"
        self.sums["labelled_weight"] = scored_rows.build_weighted_count(target_sql)
        if self._model.target.is_regression:
            self.sums["actual_sum"] = scored_rows.build_weighted_sum(self._dialect.cast(target_sql, "DOUBLE"))
        else:
            class_indicator = compile_indicator(scored_rows.compile_is_class(self._class_index))
            self.sums["actual_sum"] = scored_rows.build_weighted_count(
                self._plan.render_expression(class_indicator)
            )
        expected_sum_sql = "labelled_weight * estimate"
        if exposure_sql or not scored_rows.node_column:
            expected_sum_sql = "expected_sum"
            estimate_sql = (
                scored_rows.build_expected_target_sql() if exposure_sql else self._build_row_estimate_sql()
            )
            self.sums[expected_sum_sql] = scored_rows.build_weighted_sum(
                f"CASE WHEN {target_sql} IS NULL THEN 0 ELSE {estimate_sql} END"
            )
        self.statistics |= {
            "labelled": Statistic("labelled_weight"),
            "actual": Statistic("actual_sum", "labelled_weight"),
            "expected": Statistic(expected_sum_sql, "labelled_weight"),
        }
        if self._model.target.is_regression:
            error_sql = (
                f"{self._dialect.cast(target_sql, 'DOUBLE')} - ({scored_rows.build_expected_target_sql()})"
            )
            self.sums["square_error_sum"] = scored_rows.build_weighted_sum(f"({error_sql}) * ({error_sql})")
            self.statistics["rmse"] = Statistic("square_error_sum", "labelled_weight", "SQRT({})")
            return
        self.rank_sql = build_score_sql(self._plan, self._class_index)
        if not scored_rows.has_outputs_by_leaf:
            odds_sql = f"({self.rank_sql} + 1e-9) / (1 + 1e-9 - ({self.rank_sql}))"
            self.rank_sql = f"FLOOR({_RANKS_PER_LOGIT} * LN({odds_sql}) + 0.5)"

    def _add_feature_statistics(self) -> None:
        """Add drift output columns: the NULL rate of each input column, and each categorical split feature's rate of
        unseen categories.
        """
        scored_rows, scoring_plan = self._rows, self._plan
        for column_index, feature in enumerate(self._list_input_features()):
            feature_value = normalize_for_comparison(scoring_plan.resolve_input(feature), feature.data_type)
            self.sums[f"non_null_{column_index}"] = scored_rows.build_weighted_count(
                scoring_plan.render_expression(feature_value)
            )
            null_weight_sql = f"GREATEST(total_weight - non_null_{column_index}, 0)"
            self.statistics[f"null_{feature.name}"] = Statistic(null_weight_sql, "total_weight")
        for column_index, (feature, unseen_indicator) in enumerate(self._compile_unseen_indicators().items()):
            self.sums[f"unseen_weight_{column_index}"] = scored_rows.build_weighted_count(
                scoring_plan.render_expression(unseen_indicator)
            )
            self.statistics[f"unseen_{feature.name}"] = Statistic(
                f"unseen_weight_{column_index}", "total_weight"
            )

    def _list_input_features(self) -> list[Feature]:
        """Return a feature for each column that the model reads directly or by a date part, and each related feature."""
        raw_features = {feature.name: feature for feature in self._model.features if not feature.derivation}
        input_features = []
        for feature in self._model.used_features:
            if isinstance(feature.derivation, DatePartDerivation):
                column = feature.derivation.column
                input_features.append(
                    raw_features.get(column.name)
                    or Feature(column.name, column.data_type, FeatureType.NUMERIC)
                )
            else:
                input_features.append(feature)
        return list(dict.fromkeys(input_features))

    def _compile_unseen_indicators(self) -> dict[Feature, exp.Expr]:
        """Return, for each categorical split feature, an expression that is 1 for an unseen category, else NULL.

        A rule set has none, because its rules do not list every category that was seen in training. Nor has a
        feature that an imported model tests with NOT IN.
        """
        scored_rows, splits_by_feature = self._rows, group_splits_by_feature(self._model.trees)
        indicators_by_feature = {}
        for feature in self._model.features:
            if feature not in splits_by_feature or feature.feature_type is FeatureType.NUMERIC:
                continue
            if scored_rows.tracer and scored_rows.node_column:
                indicators_by_feature[feature] = scored_rows.tracer.compile_unseen_indicator(
                    feature, scored_rows.node_column
                )
            elif (unseen_condition := make_unseen_condition(feature, splits_by_feature[feature])).negated:
                is_unseen = compile_condition(unseen_condition, scored_rows.resolve_input)
                indicators_by_feature[feature] = compile_indicator(is_unseen)
        return indicators_by_feature

    def _compute_prior_corrections(self) -> list[float]:
        """Return per-class factors that rescale probabilities from the model's priors to the training frequencies.

        Only rescaled probabilities are comparable with observed rates. The list is empty if there are no priors.
        """
        priors, root_node = self._model.target.priors, self._model.root
        if not priors:
            return []
        return [
            class_count / root_node.row_count / prior
            for class_count, prior in zip(root_node.class_counts, priors, strict=True)
        ]

    def _build_row_estimate_sql(self) -> str:
        """Return SQL for an ensemble's regression prediction, or its probability of the monitored class.

        A probability is rescaled from the class priors, if any, to the training class frequencies.
        """
        scoring_plan, prior_corrections = self._plan, self._compute_prior_corrections()
        if not prior_corrections:
            return build_score_sql(scoring_plan, self._class_index)
        corrected_probabilities = [
            scoring_plan.render_expression(
                combine_terms(exp.Mul, [make_double(prior_correction), probability])
            )
            for prior_correction, probability in zip(
                prior_corrections, scoring_plan.compile_class_probabilities(), strict=True
            )
        ]
        return f"{corrected_probabilities[self._class_index]} / ({' + '.join(corrected_probabilities)})"

    def compute_node_estimate(self, node_id: int) -> float:
        """Return a node's regression prediction, or its probability of the monitored class.

        A probability is rescaled from the class priors, if any, to the training class frequencies.
        """
        node_estimate, prior_corrections = (
            self._model.nodes[node_id].estimate,
            self._compute_prior_corrections(),
        )
        corrected_probabilities = [
            prior_correction * probability
            for prior_correction, probability in zip(prior_corrections, node_estimate, strict=False)
        ]
        return (
            corrected_probabilities[self._class_index] / sum(corrected_probabilities)
            if any(corrected_probabilities)
            else node_estimate[self._class_index]
        )
