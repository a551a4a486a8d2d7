"""The step from one tree level to the next: partition the rows and build the children's histograms."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, override

from sqltree.learn.children import set_majority_fallback
from sqltree.learn.dataset import Dataset, RowPartition
from sqltree.learn.frontier import Frontier
from sqltree.learn.objectives import Objective
from sqltree.learn.parameters import TrainingParameters
from sqltree.learn.partition_plan import NO_NODE, PartitionPlan, PartitionPlanBuilder
from sqltree.learn.splitting.context import SplitContext
from sqltree.learn.splitting.surrogates import find_surrogates
from sqltree.learn.stopping import StoppingRules
from sqltree.learn.tree_node import TreeNode


class NodeBatch(NamedTuple):
    """A subset of one tree level's `nodes`, with the `frontier` that holds the whole level's rows and histograms."""

    frontier: Frontier
    nodes: list[TreeNode]


class ExpansionStrategy(ABC):
    """Decides which histograms the growth loop gets at each level, and obtains them from the dataset."""

    @abstractmethod
    def start_growth(
        self, nodes: list[TreeNode], rows: RowPartition, stopping: StoppingRules
    ) -> NodeBatch | None:
        """Return the `nodes` that no stopping rule excludes, with their histograms, or None if there is no such node.

        In `rows`, the rows of `nodes[i]` have the node index i.
        """

    def prepare_search(self, context: SplitContext) -> None:  # noqa: B027
        """Set this strategy's inputs of `context` in place, such as per-feature noise estimates, before the search."""

    def record_search(self, frontier: Frontier, context: SplitContext) -> None:  # noqa: B027
        """Update this strategy's state after the split search in `context`, which covered some nodes of `frontier`."""

    @abstractmethod
    def select_parents(self, searched: NodeBatch) -> list[list[TreeNode]]:
        """Return the nodes of `searched`, whose split search is done, whose rows are to move to the next level, in
        batches that are processed one at a time.
        """

    @abstractmethod
    def expand_nodes(
        self, parents: NodeBatch, stopping: StoppingRules, release_parent_rows: Callable[[], None]
    ) -> NodeBatch | None:
        """Move the rows of `parents` to their children, and return the children to search for splits, with
        histograms.

        Returns None if no child needs a histogram. Calls `release_parent_rows` as soon as the parents' rows are no
        longer needed.
        """


class AllFeaturesExpansion(ExpansionStrategy):
    """Builds the histograms of every feature at every node.

    Only the smaller children are aggregated in the database. The largest child's histogram is its parent's
    minus those of its siblings.
    """

    def __init__(self, dataset: Dataset, objective: Objective, parameters: TrainingParameters) -> None:
        self._dataset, self._objective, self._parameters = dataset, objective, parameters
        self._uses_surrogates = parameters.missing == "surrogate"
        self._searches_surrogates = self._uses_surrogates and parameters.surrogates > 0

    @override
    def start_growth(
        self, nodes: list[TreeNode], rows: RowPartition, stopping: StoppingRules
    ) -> NodeBatch | None:
        splittable_nodes = stopping.select_splittable_nodes(nodes)
        if not splittable_nodes:
            return None
        node_indices = {node: node_index for node_index, node in enumerate(nodes)}
        return NodeBatch(
            Frontier(node_indices, rows, self._dataset.build_histograms(rows, len(nodes))), splittable_nodes
        )

    @override
    def select_parents(self, searched: NodeBatch) -> list[list[TreeNode]]:
        return searched.frontier.split_into_batches([node for node in searched.nodes if node.split])

    @override
    def expand_nodes(
        self, parents: NodeBatch, stopping: StoppingRules, release_parent_rows: Callable[[], None]
    ) -> NodeBatch | None:
        # While a batch waits, max_leaves may remove its splits in favor of those below an earlier batch.
        parents = NodeBatch(parents.frontier, [node for node in parents.nodes if node.split])
        frontier = self._build_child_histograms(parents, stopping, release_parent_rows)
        if self._uses_surrogates:
            # In rpart, training follows the majority of the rows with a value, and prediction that of all rows.
            for node in parents.nodes:
                child_weights = [self._objective.compute_node_weight(child.stats) for child in node.children]
                set_majority_fallback(node, child_weights, stopping.is_subsample)
        splittable_children = stopping.select_splittable_nodes([*node.children for node in parents.nodes])
        return NodeBatch(frontier, splittable_children) if frontier else None

    def _build_child_histograms(
        self, parents: NodeBatch, stopping: StoppingRules, release_parent_rows: Callable[[], None]
    ) -> Frontier | None:
        """Move the rows of `parents` to their children, and return those children with their rows and histograms.

        Returns None if no child needs a histogram.
        """
        missing_value_nodes = self._create_missing_value_nodes(parents.nodes)
        aggregated_children, children_by_subtracted_parent = self._choose_aggregated_children(
            parents.nodes, missing_value_nodes, stopping
        )
        if not aggregated_children:
            release_parent_rows()
            return None
        children = [
            *aggregated_children,
            *(largest_child for largest_child, *_ in children_by_subtracted_parent.values()),
        ]
        node_indices = {node: node_index for node_index, node in enumerate(children)}
        child_rows = self._route_rows(parents, node_indices, aggregated_children, missing_value_nodes)
        release_parent_rows()
        child_frontier = Frontier(
            node_indices, child_rows, self._dataset.build_histograms(child_rows, len(aggregated_children))
        )
        child_frontier.subtract_sibling_histograms(parents.frontier, children_by_subtracted_parent)
        if self._searches_surrogates:
            self._search_surrogates(parents, child_frontier)
        if missing_value_nodes:
            self._route_by_surrogates(child_frontier, missing_value_nodes)
        return child_frontier

    def _route_rows(
        self,
        parents: NodeBatch,
        node_indices: Mapping[TreeNode, int],
        aggregated_children: Sequence[TreeNode],
        missing_value_nodes: Mapping[TreeNode, TreeNode],
    ) -> RowPartition:
        """Return the rows of `parents` at their children's `node_indices`, at least those of `aggregated_children`."""
        # The rows of a derived child are needed only if its own children will need histograms.
        min_parent_depth = min(node.depth for node in parents.nodes)
        needs_derived_rows = any(node.forced_split for node in node_indices) or (
            min_parent_depth + (1 if self._searches_surrogates else 2) < self._parameters.max_depth
        )
        plan_builder = PartitionPlanBuilder(
            self._dataset.create_partition_plan(len(parents.nodes)),
            node_indices
            if needs_derived_rows
            else {node: node_indices[node] for node in aggregated_children},
            self._objective.compute_node_weight,
        )
        for node in parents.nodes:
            missing_node_index = (
                node_indices[missing_value_nodes[node]] if node in missing_value_nodes else NO_NODE
            )
            plan_builder.add_training_split(node, parents.frontier.node_indices[node], missing_node_index)
        return self._dataset.partition_rows(parents.frontier.rows, plan_builder.plan)

    def _create_missing_value_nodes(self, parents: list[TreeNode]) -> dict[TreeNode, TreeNode]:
        """Return, by parent, a temporary node for the rows whose split feature is NULL, which surrogate splits route
        later.

        The result is empty unless missing="surrogate".
        """
        if not self._uses_surrogates:
            return {}
        missing_value_nodes = {}
        for node in parents:
            missing_stats = node.stats - sum(child.stats for child in node.children)
            if self._objective.compute_node_weight(missing_stats) > 0:
                missing_value_nodes[node] = TreeNode(missing_stats)
        return missing_value_nodes

    def _choose_aggregated_children(
        self,
        parents: list[TreeNode],
        missing_value_nodes: Mapping[TreeNode, TreeNode],
        stopping: StoppingRules,
    ) -> tuple[list[TreeNode], dict[TreeNode, list[TreeNode]]]:
        """Decide which children's histograms the database builds, and which are derived as parent minus siblings.

        Returns the list of children to aggregate, and a mapping from parent to [derived child, *its siblings].
        `missing_value_nodes` has, by parent, an extra child for the rows whose split feature is NULL.
        """
        compute_weight = self._objective.compute_node_weight
        aggregated_children: list[TreeNode] = []
        children_by_subtracted_parent: dict[TreeNode, list[TreeNode]] = {}
        for node in parents:
            children = (
                [*node.children, missing_value_nodes[node]] if node in missing_value_nodes else node.children
            )
            if node in missing_value_nodes or self._searches_surrogates:
                required_children = children
            else:
                required_children = [child for child in children if stopping.can_split(child)]
            largest_child = max(node.children, key=lambda child: compute_weight(child.stats))
            # Subtraction needs the histograms of all siblings, including those that will not be searched.
            unneeded_sibling_weight = sum(
                compute_weight(child.stats) for child in set(children).difference(required_children)
            )
            if (
                largest_child in required_children
                and compute_weight(largest_child.stats) > unneeded_sibling_weight
            ):
                required_children = [child for child in children if child is not largest_child]
                children_by_subtracted_parent[node] = [largest_child, *required_children]
            aggregated_children += required_children
        return aggregated_children, children_by_subtracted_parent

    def _search_surrogates(self, parents: NodeBatch, child_level: Frontier) -> None:
        """Set the surrogate splits (substitutes for rows that lack the split feature) of each of `parents`, by
        comparing its histograms with its two children's in `child_level`.
        """
        for parent_block, histogram in parents.frontier.iter_blocks(parents.nodes):
            left_weights, right_weights = (
                histogram.get_subset_bin_weights(
                    child_level.gather_histograms(node.children[branch_index] for node in parent_block)
                )
                for branch_index in (0, 1)
            )
            context = SplitContext(
                parent_block, histogram, self._dataset.bin_mappers, self._objective, self._parameters
            )
            find_surrogates(context, left_weights, right_weights)

    def _route_by_surrogates(
        self, frontier: Frontier, missing_value_nodes: Mapping[TreeNode, TreeNode]
    ) -> None:
        """Send the rows whose split feature is NULL to a child by surrogate splits, updating the children and
        `frontier`.

        `missing_value_nodes` maps each parent to the temporary node that has those rows.
        """
        dataset, node_indices = self._dataset, frontier.node_indices
        plan_builder = PartitionPlanBuilder(
            PartitionPlan(dataset.bin_mappers), node_indices, self._objective.compute_node_weight
        )
        for parent, missing_value_node in missing_value_nodes.items():
            plan_builder.add_surrogate_splits(parent, node_indices[missing_value_node])
        if not plan_builder.plan.moves_rows:
            return
        start_node_indices = [
            node_indices[missing_value_node] for missing_value_node in missing_value_nodes.values()
        ]
        routed_rows = dataset.route_to_leaves(
            frontier.rows, plan_builder.plan, start_node_indices, len(node_indices)
        )
        routed_histogram = dataset.build_histograms(routed_rows, len(node_indices))
        routed_totals = routed_histogram.compute_node_totals(len(node_indices))
        for child in (*parent.children for parent in missing_value_nodes):
            child.stats = child.stats + routed_totals[:, node_indices[child]]
        frontier.add_rows(dataset.union_rows(frontier.rows, routed_rows), routed_histogram)


class RootRoutingExpansion(AllFeaturesExpansion):
    """Routes the rows from the roots inside each histogram query, so that a level takes one statement and no table.

    Planning that query takes time for every split above the level, so this suits only shallow trees. The caller must
    release the roots' rows after growth.
    """

    @override
    def start_growth(
        self, nodes: list[TreeNode], rows: RowPartition, stopping: StoppingRules
    ) -> NodeBatch | None:
        self._roots, self._root_rows = nodes, rows
        return super().start_growth(nodes, replace(rows, temp_tables=()), stopping)

    @override
    def _route_rows(
        self,
        parents: NodeBatch,
        node_indices: Mapping[TreeNode, int],
        aggregated_children: Sequence[TreeNode],
        missing_value_nodes: Mapping[TreeNode, TreeNode],
    ) -> RowPartition:
        return self._dataset.route_from_roots(
            self._root_rows, self._roots, {node: node_indices[node] for node in aggregated_children}
        )
