"""The buckets of the population stability index (PSI), and the share of the reference rows in each.

The buckets of a tree or rule set are the nodes at which rows can end. Those of an ensemble are bands of its score.
"""

import math
from dataclasses import dataclass

import numpy as np

from sqltree.compile.case_expression import is_terminal_node
from sqltree.compile.scoring_plan import ScoringPlan
from sqltree.errors import SqltreeError
from sqltree.learn.quantiles import find_quantile_indices
from sqltree.learn.reference_histograms import BUCKET_COUNT
from sqltree.model.model_data import ModelData, compute_retained_sum
from sqltree.scoring.scored_rows import ScoredRows

_STEPS_PER_STANDARD_DEVIATION = 5000  # of the target; sets the resolution of the bin edges


@dataclass(frozen=True)
class PsiBuckets:
    """The share of the reference rows in each bucket of the population stability index (PSI).

    Attributes:
        reference_shares: By bucket, which is a node id of a tree, or a band of an ensemble's score numbered from 1.
        sample_size: The effective number of reference rows.
        edges: The exclusive upper edge of each band but the last.
        class_index: The class whose probability is an ensemble's score.
        held_out_shares: Each band's share of the ensemble's held-out rows, if the reference is its training rows.
    """

    reference_shares: dict[int, float]
    sample_size: float
    edges: tuple[float, ...] = ()
    class_index: int = 0
    held_out_shares: tuple[float, ...] = ()

    def build_band_sql(self, plan: ScoringPlan) -> str:
        """Return SQL for the 1-based number of the band into which the ensemble's score falls."""
        score_sql = build_score_sql(plan, self.class_index)
        when_clauses = " ".join(
            f"WHEN {score_sql} < {plan.dialect.format_double(upper_edge)} THEN {band_number}"
            for band_number, upper_edge in enumerate(self.edges, 1)
        )
        return f"CASE {when_clauses} ELSE {len(self.edges) + 1} END" if self.edges else "1"


def get_training_buckets(model: ModelData) -> PsiBuckets:
    """Return the share of the training rows at each node, or in each band of an ensemble's score.

    Raise `SqltreeError` for an ensemble that does not record them.
    """
    sample_size = model.validation.effective_sample_size if model.validation else max(model.root.row_count, 1)
    if model.has_single_leaf:
        node_weights = {
            node.id: compute_retained_sum(model, node, lambda counted_node: counted_node.row_count)
            if node.children
            else node.row_count
            for node in model.nodes
            if is_terminal_node(node)
        }
        return PsiBuckets(_normalize_weights(node_weights, "the model"), sample_size)
    if not (score := model.distributions and model.distributions.score):
        raise SqltreeError(
            "An ensemble's drift is measured over bands of its score, which this model does not record. "
            "Give baseline, such as the rows that it was trained on."
        )
    return PsiBuckets(
        _normalize_weights(dict(enumerate(score.counts, 1)), "the model"),
        sample_size,
        score.edges,
        score.class_index,
        tuple(count / sum(score.held_out_counts) for count in score.held_out_counts),
    )


def compute_baseline_buckets(baseline_rows: ScoredRows, class_index: int) -> PsiBuckets:
    """Query the share of `baseline_rows` that end at each node or, for an ensemble, in each score decile.

    `class_index` selects the class whose probability is an ensemble's score. It is 0 for regression.
    """
    model, source_description = baseline_rows.model, baseline_rows.source.description

    root_value = model.root.estimate[class_index]
    target_variance = root_value * (1 - root_value) if model.root.class_counts else model.root.variance
    quantization_step = 10.0 ** math.floor(
        math.log10(math.sqrt(target_variance or 1.0) / _STEPS_PER_STANDARD_DEVIATION)
    )
    key_sql = (
        baseline_rows.node_column
        or f"FLOOR(({build_score_sql(baseline_rows.plan, class_index)}) / {quantization_step:.0e})"
    )
    groups = baseline_rows.engine.fetch_all(
        f"SELECT {key_sql}, {baseline_rows.build_weighted_count()}, {baseline_rows.build_square_weight_sum()} "
        f"FROM {baseline_rows.from_clause} GROUP BY 1"
    )
    shares = _normalize_weights(
        {int(key): weight for key, weight, _ in sorted(groups) if weight}, source_description
    )
    _, total_weight, square_weight = np.sum(np.array(groups, dtype=float), axis=0).tolist()
    sample_size = total_weight if baseline_rows.has_frequency_weights else total_weight**2 / square_weight
    if baseline_rows.node_column:
        return PsiBuckets(
            dict.fromkeys(get_training_buckets(model).reference_shares, 0.0) | shares, sample_size
        )
    quantized_scores, cumulative_shares = np.array(list(shares)), np.cumsum(list(shares.values()))
    bin_end_indices = find_quantile_indices(cumulative_shares, BUCKET_COUNT)
    bin_shares = np.diff([0.0, *cumulative_shares[bin_end_indices], cumulative_shares[-1]]).tolist()
    bin_edges = (quantized_scores[bin_end_indices] + quantized_scores[bin_end_indices + 1] + 1) // 2
    edges = tuple(float(f"{edge * quantization_step:.15g}") for edge in bin_edges.tolist())
    return PsiBuckets(dict(enumerate(bin_shares, 1)), sample_size, edges, class_index)


def build_score_sql(scoring_plan: ScoringPlan, class_index: int) -> str:
    """Return SQL for the monitored score: the regression prediction, or the probability of class `class_index`."""
    target = scoring_plan.model.target
    if target.is_regression:
        return scoring_plan.render_expression(scoring_plan.compile_prediction())
    return scoring_plan.render_expression(scoring_plan.compile_probability(target.classes[class_index]))


def _normalize_weights(weights_by_bucket: dict[int, float], source_description: str) -> dict[int, float]:
    if not (total_weight := math.fsum(weights_by_bucket.values())):
        raise SqltreeError(f"The baseline, {source_description}, has no rows to compare with.")
    return {bucket: weight / total_weight for bucket, weight in weights_by_bucket.items()}
