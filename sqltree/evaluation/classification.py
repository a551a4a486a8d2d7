"""`ClassificationReport`, the result of evaluating a classifier, and its printed tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
lazy import pandas as pd

from sqltree.errors import make_not_found_error
from sqltree.evaluation.classification_metrics import LabelMetrics, ProbabilityMetrics
from sqltree.evaluation.profit_metrics import ProfitMetrics
from sqltree.evaluation.ranking import Ranking, divide_or_nan
from sqltree.evaluation.result import format_metric_table
from sqltree.model.tree import Node
from sqltree.text.formatting import format_count, format_label, format_table

_MAX_PRINTED_CLASSES = 12  # of a confusion matrix


class ClassificationReport(LabelMetrics, ProbabilityMetrics, ProfitMetrics):
    """A classifier's metrics on a set of rows. `print` shows the main ones, and each is an attribute."""

    @property
    def per_class(self) -> pd.DataFrame:
        """The row count, precision, recall, F1 and one-vs-rest AUC of each class."""
        return pd.DataFrame(
            {
                "class": self.classes,
                "rows": self.counts.sum(axis=0),
                "precision": self._precisions,
                "recall": self._recalls,
                "f1": self._compute_f_scores(1),
                "auc": self._aucs,
            }
        )

    def get_metrics(self) -> dict[str, float]:
        metrics = {
            "rows": self.rows,
            "accuracy": self.accuracy,
            "auc": self.auc,
            "log_loss": self.log_loss,
            "brier": self.brier,
        }
        if self.target.priors is not None:
            metrics["observed_accuracy"] = self.observed_accuracy
        metrics |= {
            "balanced_accuracy": self.balanced_accuracy,
            "geometric_mean": self.geometric_mean,
            "macro_f1": self.macro_f1,
            "kappa": self.kappa,
            "gini_coefficient": self.gini_coefficient,
        }
        if self.model.has_single_leaf:
            metrics["gini"] = self.gini
        if self.target.ordered:
            metrics["rank_error"] = self.rank_error
        if self.profit_sums is not None or (self.target.payoff is not None and self._payoff.max() > 0):
            metrics["mean_profit"] = self.mean_profit
        elif self.target.payoff is not None:
            metrics["mean_loss"] = self.mean_loss
        return metrics | {
            "precision": self.precision,
            "recall": self.recall,
            "f1": self.f1,
            "average_precision": self.average_precision,
            "ks": self.ks,
            "observed_rate": self.observed_rate,
            "predicted_rate": self.predicted_rate,
        }

    def get_method_notes(self) -> list[str]:
        notes = [
            f"Precision, recall, F1, KS, the rates and lift are about the class {format_label(self.label)}."
        ]
        if self.threshold is not None:
            notes.append(f"That class is predicted where its probability is at least {self.threshold:g}.")
        elif self.target.payoff != self.model.target.payoff and self.profit_sums is None:
            notes.append(
                "Each row gets the decision of highest expected profit under the given matrix."
                if self.group_decisions is None
                else "The matrix is applied to the model's own predictions. With decide=True it chooses them."
            )
        if self.target.priors:
            notes.append("Classes are reweighted to their priors. priors='observed' turns that off.")
        return notes + super().get_method_notes()

    def get_notes(self) -> list[str]:
        notes = super().get_notes()
        class_weights, training_class_count = self.counts.sum(axis=0), len(self.target.classes)
        if absent_classes := [
            label for label, class_weight in zip(self.classes, class_weights, strict=True) if not class_weight
        ]:
            notes.append(f"Classes with no rows here: {', '.join(map(format_label, absent_classes))}.")
        if unseen_classes := self.classes[training_class_count:]:
            exclusion_note = ", and are left out of profit, loss and rank" if self.has_payoffs else ""
            notes.append(
                f"Classes not seen in training: {', '.join(map(format_label, unseen_classes))}. "
                f"Their rows ({format_count(class_weights[training_class_count:].sum())}) count as errors{exclusion_note}."
            )
        if self.binned:
            max_auc_error = self._rankings[self._positive_index].tied_pair_share / 2
            notes.append(
                "Close scores are ranked together in AUC, KS, average precision and the curves. "
                f"That moves this class's AUC by at most {max_auc_error:.1g}."
            )
        return notes

    def _rank_rows(self, by: str) -> Ranking:
        if by == "profit":
            return self._rank_groups(
                self._get_advantage_groups(self._resolve_decision()), self._positive_index
            )
        if by not in ("prediction", "probability"):
            raise make_not_found_error("ranking", by, ("probability", "profit"))
        return self._rankings[self._positive_index]

    def _compute_leaf_columns(self, nodes: list[Node]) -> dict[str, Any]:
        target = self.model.target
        training_rates = np.zeros((len(nodes), len(self.classes)))
        training_rates[:, : len(target.classes)] = [
            divide_or_nan(np.array(node.class_counts), sum(node.class_counts)) for node in nodes
        ]
        predicted_class_indices = [target.choose_class(node.estimate) for node in nodes]
        return {
            "training_rate": training_rates[:, self._positive_index],
            "rate": self._compute_node_means(self.counts[:, self._positive_index], nodes),
            "training_accuracy": training_rates[np.arange(len(nodes)), np.array(predicted_class_indices)],
            "accuracy": self._compute_node_means(self._correct_counts, nodes),
        }

    def _format_tables(self) -> Iterator[str]:
        if len(self.classes) <= _MAX_PRINTED_CLASSES:
            yield _format_crosstab(self.confusion)
        if not self.target.decisions_are_classes:
            yield _format_crosstab(self.decisions)
        yield format_metric_table(self.per_class)
        yield format_metric_table(self._printed_lift)


def _format_crosstab(crosstab: pd.DataFrame) -> str:
    header = [f"{crosstab.index.name} \\ {crosstab.columns.name}", *map(format_label, crosstab.columns)]
    text_rows = [
        [format_label(actual_class), *map(format_count, outcome_counts)]
        for actual_class, *outcome_counts in crosstab.itertuples()
    ]
    return format_table([header, *text_rows], right_aligned=range(1, len(header)))
