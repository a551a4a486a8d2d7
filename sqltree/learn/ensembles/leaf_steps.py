"""The step that each node of a boosted tree adds to the scores."""

from collections.abc import Sequence

import numpy as np

from sqltree.learn.arrays import Floats
from sqltree.learn.dataset import ScoreTable
from sqltree.learn.grower import TreeGrower
from sqltree.learn.objectives import BoostingLoss
from sqltree.learn.splitting.monotonic import clip_estimates_to_bounds, get_monotonic_directions
from sqltree.learn.tree_node import TreeNode


def compute_score_increments(
    nodes: Sequence[TreeNode], grower: TreeGrower, loss: BoostingLoss, scores: ScoreTable
) -> Floats:
    """Return the learning rate times the step of each of `nodes`, which are those of the trees of `grower` in preorder.

    A step is Newton's step or, for a quantile, which has no hessian, the quantile of a leaf's residuals (Friedman 2001).
    Either respects the monotonic constraints.
    """
    objective = grower.objective
    learning_rates = np.array([(node.parameters or grower.parameters).learning_rate for node in nodes])
    if loss.quantile_level is None:
        newton_steps = objective.compute_response(np.array([node.stats for node in nodes]).T)
        lower_bounds, upper_bounds = np.array([node.response_bounds for node in nodes]).T
        newton_steps = np.clip(newton_steps, lower_bounds, upper_bounds)
        max_increments = loss.compute_max_increments(newton_steps)
        return np.asarray(np.clip(learning_rates * newton_steps, -max_increments, max_increments))

    steps = scores.compute_residual_quantiles(grower.roots, loss.quantile_level)
    for node in reversed(nodes):
        child_weights = [objective.compute_node_weight(child.stats) for child in node.children]
        if any(child_weights):
            steps[node] = float(np.average([steps[child] for child in node.children], weights=child_weights))
        node.leaf_value = np.array([steps.setdefault(node, 0.0)])
    if grower.parameters.monotone:
        directions = get_monotonic_directions(grower.parameters, grower.dataset.bin_mappers)
        for root in grower.roots:
            clip_estimates_to_bounds(root, directions, objective)
    return np.asarray(learning_rates * np.array([node.leaf_value for node in nodes])[:, 0])
