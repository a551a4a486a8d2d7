"""The interface between the tree algorithms and the type of target that they fit."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sqltree.learn.arrays import Floats, Ints
from sqltree.learn.cost_matrix import CostMatrix
from sqltree.learn.objectives.boosting_losses import BoostingLoss
from sqltree.learn.objectives.quantization import quantize_sql, round_to_error
from sqltree.model.schema import Target
from sqltree.sql.dialects import Dialect


class NodeSummary(NamedTuple):
    """What a trained model stores about one node's target: its prediction, and its class counts or its variance and
    observed mean.
    """

    estimate: tuple[float, ...]
    class_counts: tuple[float, ...] = ()
    variance: float | None = None
    observed_mean: float | None = None


class Objective(ABC):
    """Defines the additive statistics kept for a group of rows, and derives impurity and predictions from them.

    An argument named `stats` has shape (stat_count, ...): one vector of sums for each group of rows, such as
    a node or a histogram entry. Unless stated otherwise, a method returns one value per group. Impurities,
    risks and losses are weighted sums over rows, not means. `leaf_values` has shape (outputs, ...), with one
    output per class or a single output for a numeric target.
    """

    stat_count: int
    """The number of sums kept for a group of rows."""
    weight_step: float
    """The quantization step of row weights; see `quantization.py`."""
    rows_per_event: float = 0.0
    """For a count or amount that is often 0, the row weight in which one positive target is expected."""

    significance_test: ClassVar[Literal["chi_square", "f"]]
    """The test that CHAID uses to compare groups of rows."""
    supports_c45_corrections: ClassVar[bool]
    """Whether C4.5's threshold penalty and minimum branch weight, which assume entropy in bits, apply."""
    relative_loss_tolerance: ClassVar[float]
    """The fraction of the validation loss that prune="auto" trades for a smaller tree."""

    @property
    @abstractmethod
    def error_metric_name(self) -> str:
        """The name under which a forest reports its out-of-bag error."""

    @abstractmethod
    def configure_for_training(self, target: Target, root_stats: Floats, criterion: str = "gini") -> Self:
        """Return this objective with the split `criterion` and with the priors and losses of `target`.

        `root_stats` are the sums over all the training rows. Split search and pruning need a configured
        objective.
        """

    # Statistics

    @abstractmethod
    def compute_weight(self, stats: Floats) -> Floats:
        """Return the total row weight of each group of rows (a column of `stats`), such as a node or a bin."""

    @abstractmethod
    def compute_node_weight(self, stats: Floats) -> float:
        """Return, as a Python float, the total row weight of one node, given its one-dimensional summed statistics
        `stats`.
        """

    @abstractmethod
    def compute_response(self, stats: Floats) -> Floats:
        """Return one scalar prediction per group of rows (a column of `stats`), such as the mean target or the last
        class's fraction. Monotonic constraints apply to it.
        """

    @abstractmethod
    def is_pure(self, stats: Floats) -> bool:
        """Return whether all the rows of one node, whose summed statistics are `stats`, have the same target value."""

    @abstractmethod
    def count_present_classes(self, stats: Floats) -> Ints:
        """Return the number of classes with positive weight in each column of `stats`; always 2 for a numeric target."""

    @abstractmethod
    def compute_minority_weight(self, stats: Floats) -> Floats | None:
        """Return, for each node (a column of `stats`), the weight of its rows outside its largest class; None for a
        numeric target.
        """

    # Split search

    @property
    @abstractmethod
    def is_in_bits(self) -> bool:
        """Whether impurity is an entropy or a code length, measured in bits."""

    @property
    @abstractmethod
    def has_scalar_response(self) -> bool:
        """Whether the target is numeric or two-class, so that sorting categories by mean target is enough to find the
        best binary split.
        """

    @abstractmethod
    def apply_class_weights(self, stats: Floats) -> Floats:
        """Return `stats` as the split criterion sees them: rescaled by the priors and losses, if there are any."""

    @abstractmethod
    def compute_impurity(self, stats: Floats) -> Floats:
        """Return the impurity (such as Gini or squared error), summed over rows, of each node or branch (a column of
        `stats`).

        A split's gain is the parent's impurity minus the sum of its children's.
        """

    @abstractmethod
    def compute_split_cost(self, stats: Floats, node_response: Floats) -> Floats:
        """Return a cost for each node or branch (a column of `stats`), such that a split's gain is the parent's cost
        minus its children's.

        The cost is the impurity, less any term that cancels in that difference and would lose precision.
        `node_response` is the scalar prediction (such as the mean target) of the node being split.
        """

    def compute_dispersion(self, stats: Floats) -> Floats:
        """Return the impurity that noise gives one row of each node, which scales the gain of a split on noise."""
        return self.compute_impurity(stats) / self.compute_weight(stats)

    @abstractmethod
    def compute_gain_tolerance(self, stats: Floats) -> Floats:
        """Return, for each node, the difference up to which the gains of two of its splits are tied."""

    @abstractmethod
    def compute_gain_scale(self, impurity: Floats, weight: Floats) -> Floats:
        """Return each node's factor for scaling C4.5's absolute gain tolerances to the target's units: 1 for classes,
        and the variance for a numeric target.
        """

    @abstractmethod
    def compute_branch_order(self, stats: Floats) -> Floats:
        """Return the key by which rpart orders the branches of a split: the mean target or mean class index."""

    @abstractmethod
    def compute_category_order(self, stats: Floats, node_response: Floats, node_std: Floats) -> Floats:
        """Return the key by which a node's categories are sorted before they are scanned for the best subset.

        `node_response` and `node_std` are the response and the target's standard deviation in each category's
        node. The key is rounded, so that equal categories stay in bin order.
        """

    # Leaf values and pruning

    @property
    def cost_matrix(self) -> CostMatrix:
        """The priors and losses. Only a configured classification objective has them."""
        raise TypeError(f"{type(self).__name__} has no cost matrix.")

    @abstractmethod
    def compute_leaf_value(self, stats: Floats) -> Floats:
        """Return the prediction of each node (a column of `stats`), of shape (outputs, ...): class probabilities, or
        one number for a numeric target.
        """

    @abstractmethod
    def predict_classes(self, leaf_values: Floats) -> Ints | None:
        """Return the index of the most probable class of each leaf value, or None if there are no classes."""

    @abstractmethod
    def compute_risk(self, stats: Floats) -> Floats:
        """Return the training loss of each node (a column of `stats`) if it were a leaf (rpart's risk): its
        misclassification cost or deviance.
        """

    @abstractmethod
    def compute_row_variance(self, stats: Floats) -> Floats:
        """Return, for each node (a column of `stats`), the variance of one row's target about the node's prediction;
        for classes, summed over the one-hot indicators.
        """

    @abstractmethod
    def compute_validation_loss(self, leaf_values: Floats, stats: Floats) -> Floats:
        """Return each node's total loss (misclassification cost or squared error) when it predicts `leaf_values` for
        the held-out rows summed in `stats`.
        """

    @abstractmethod
    def compute_squared_validation_loss(self, leaf_values: Floats, stats: Floats) -> Floats | None:
        """Return each node's sum of squared per-row losses when it predicts `leaf_values` for the held-out rows
        summed in `stats`; None if `stats` do not determine it.
        """

    @abstractmethod
    def compute_scoring_loss(self, leaf_values: Floats, stats: Floats) -> Floats:
        """Return a proper scoring rule (Brier score or squared error) of several candidate values per node.

        `leaf_values` has shape (outputs, candidates, nodes), `stats` (stat_count, nodes), and the result
        (candidates, nodes).
        """

    @abstractmethod
    def calibrate_leaf_values(self, leaf_values: Floats, leaf_stats: Floats) -> None:
        """Adjust `leaf_values` in place so that the mean prediction over the training rows equals the root's value.

        `leaf_values` has shape (outputs, nodes), with the root in column 0. `leaf_stats` are the sums of the
        rows that each node predicts.
        """

    @property
    def unwinsorized(self) -> Objective | None:
        """The objective for the original target values if this one compresses outliers (winsorizes), and otherwise
        None. Both read the same `stats`.
        """
        return None

    def compute_excess_scale(self, stats: Floats) -> Floats:
        """Return each node's relative share of the target amount that winsorizing removes. Column 0 is the root."""
        return np.ones(stats.shape[1:])

    def round_weight(self, weight: float) -> float:
        """Round a sum of row weights for storage, dropping the digits that are noise from rounding each row's weight
        to `weight_step`.
        """
        if weight.is_integer():
            return weight
        return round_to_error(weight, min(100 * self.weight_step, weight * 1e-6))

    # Aggregation in SQL

    @property
    @abstractmethod
    def key_class_count(self) -> int:
        """The number of groups into which SQL aggregation divides a node's rows: one per class, or 1 for a numeric
        target.
        """

    @property
    @abstractmethod
    def quantization_steps(self) -> tuple[float, ...]:
        """For each per-row statistic, weight first, the power of two to whose multiples it is rounded so that sums
        are exact.
        """

    @abstractmethod
    def compile_row_key(self, node_sql: str, target_sql: str) -> str:
        """Return SQL for a row's GROUP BY key: node index * `key_class_count` + class index."""

    @abstractmethod
    def compile_known_target_predicate(self, target_sql: str) -> str | None:
        """Return a SQL predicate that is false for rows whose class is absent from training, or None for a numeric
        target.
        """

    def compute_bin_deviations(self, stats: Floats, node_response: Floats) -> tuple[Floats, Floats] | None:
        """Return the gain from giving each bin a value of its own instead of `node_response`, and the degrees of
        freedom that this takes. Only the objective of boosting defines them.
        """
        return None

    def unpack_sums(self, sums: Sequence[NDArray[Any]]) -> Sequence[Floats]:
        """Return one array per row statistic from `sums`, the aggregate columns of a query. By default they are the same."""
        return sums

    def _compile_weight(self, weight_sql: str | None, dialect: Dialect) -> str:
        return "1" if weight_sql is None else quantize_sql(weight_sql, self.weight_step, dialect)

    # The remaining methods concern the target column. `SecondOrderLoss` fits gradients, so it omits them.

    def compile_row_statistics(self, target_sql: str, weight_sql: str | None, dialect: Dialect) -> list[str]:
        """Return SQL for each statistic that one row contributes, weight first, rounded so that its sums are exact.

        If `weight_sql` is None, rows are unweighted and the first expression is "1".
        """
        raise NotImplementedError

    def summarize_nodes(self, stats: Floats, leaf_values: Sequence[Floats | None]) -> list[NodeSummary]:
        """Return what the trained model stores for each node, given `stats` of shape (stat_count, nodes).

        `leaf_values[i]`, unless None, replaces the prediction that node i's own rows would give.
        """
        raise NotImplementedError

    def create_boosting_loss(self) -> BoostingLoss:
        """Return the loss that gradient boosting minimizes for this target."""
        raise NotImplementedError

    def compile_target_rarity(self, stats: Floats, target_sql: str, dialect: Dialect) -> str:
        """Return SQL for how unusual a row's target is among the rows whose sums are `stats`. Its weighted mean is 1."""
        raise NotImplementedError

    def scale_steps(self, factor: int) -> Self:
        """Return a copy that rounds row statistics `factor` times as coarsely, so that sums that much larger stay
        exact.
        """
        raise NotImplementedError

    def list_leaf_votes(self, leaf_values: Floats) -> tuple[Ints, Ints, Floats]:
        """Convert a forest's leaf predictions, of shape (leaves, outputs), to the sparse records (votes) that SQL
        sums into out-of-bag predictions.

        Returns the leaf index, class index (0 for a numeric target) and predicted value of each record.
        """
        raise NotImplementedError

    def compile_out_of_bag_error(self, votes_sql: str, target_sql: str, dialect: Dialect) -> tuple[str, str]:
        """Return a relation with one row per `voted_row_id`, and SQL over its columns for that row's error.

        `votes_sql` is a relation of summed votes, with the columns `voted_row_id`, `class_index`, `vote_sum`
        and `vote_count`. Neither relation has an alias.
        """
        raise NotImplementedError

    def compute_out_of_bag_error_bound(self, max_vote: float) -> float:
        """Return an upper bound on the weighted sum of all rows' out-of-bag errors, given `max_vote`, the largest
        absolute leaf prediction.
        """
        raise NotImplementedError
