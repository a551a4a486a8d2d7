"""Slow tree learners that work row by row, against which the trees trained in the database are checked.

They follow the published algorithms and the rules of J48 and rpart, and share no code with sqltree.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import pairwise
from statistics import median_low

TIE_TOLERANCE = 1e-9
J48_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Row:
    values: dict  # by feature name; None where missing
    target: object
    weight: float = 1

    def scale_weight(self, factor):
        return Row(self.values, self.target, self.weight * factor)


@dataclass
class ReferenceSplit:
    """The branch of each value of one feature. A value that is not in `branch_by_value` has no branch."""

    feature: str
    branch_by_value: dict
    score: float = 0.0
    adjacent_values: tuple | None = None  # the two values that a threshold separates
    is_scanned: bool = False  # whether it is a split point in an order of the values

    def partition_rows(self, rows):
        """Return the rows of each branch."""
        return [
            [row for row in rows if self.branch_by_value.get(row.values[self.feature]) == branch]
            for branch in range(max(self.branch_by_value.values()) + 1)
        ]


@dataclass
class ReferenceNode:
    rows: list[Row]
    split: ReferenceSplit | None = None
    surrogates: list[ReferenceSplit] = field(default_factory=list)
    children: list[ReferenceNode] = field(default_factory=list)


def sum_weights(rows):
    return sum(row.weight for row in rows)


def sum_class_weights(rows):
    weights = defaultdict(float)
    for row in rows:
        weights[row.target] += row.weight
    return weights


def compute_mean(rows, get_value=lambda row: row.target):
    return sum(row.weight * get_value(row) for row in rows) / sum_weights(rows)


def compute_information(weights):
    """Return the entropy, in bits, of the distribution that is proportional to `weights`."""
    weights = [weight for weight in weights if weight > 1e-12]
    return -sum(weight / sum(weights) * math.log2(weight / sum(weights)) for weight in weights)


def compute_entropy(rows):
    return compute_information(sum_class_weights(rows).values())


def compute_gini(rows):
    return 1 - sum((weight / sum_weights(rows)) ** 2 for weight in sum_class_weights(rows).values())


def compute_variance(rows):
    mean = compute_mean(rows)
    return compute_mean(rows, lambda row: (row.target - mean) ** 2)


def compute_improvement(impurity, branches):
    """Return the reduction in weighted `impurity` from dividing rows into the row lists `branches`."""
    rows = [*branch for branch in branches]
    return sum_weights(rows) * impurity(rows) - sum(
        sum_weights(branch) * impurity(branch) for branch in branches if branch
    )


def select_best_split(splits, tolerance=TIE_TOLERANCE):
    """Return the first of `splits` with the highest score, or None if no score is positive."""
    best = None
    for split in splits:
        if split and split.score > (best.score if best else 0) + tolerance:
            best = split
    return best


def find_heavier_branch(branches):
    """Return the index of the heavier of two row lists, or None on a tie."""
    left_weight, right_weight = map(sum_weights, branches)
    return None if left_weight == right_weight else int(right_weight > left_weight)


def list_distinct_values(rows, feature):
    """Return the distinct non-missing values of `feature`, in ascending order."""
    return sorted({row.values[feature] for row in rows} - {None})


def has_missing(rows, feature):
    return any(row.values[feature] is None for row in rows)


def iter_threshold_splits(rows, feature) -> Iterator[ReferenceSplit]:
    values = list_distinct_values(rows, feature)
    for low, high in pairwise(values):
        yield ReferenceSplit(
            feature,
            {value: int(value > low) for value in values},
            adjacent_values=(low, high),
            is_scanned=True,
        )


def make_per_value_split(rows, feature):
    return ReferenceSplit(
        feature, {value: branch for branch, value in enumerate(list_distinct_values(rows, feature))}
    )


def add_missing_branch(split, branch):
    """Return a copy of `split` that sends missing values to `branch`."""
    return replace(split, branch_by_value={**split.branch_by_value, None: branch})


@dataclass
class ReferenceLearner:
    """Greedy recursive partitioning. A subclass defines `list_splits`, or overrides `choose_split`."""

    rows: list[Row]
    is_numeric: dict[str, bool]  # by feature name, in column order
    impurity: Callable
    min_leaf: float = 1
    min_split: float = 0
    max_depth: int = 30
    balances_ties = False  # of tied split points, take the most balanced instead of the first

    def build_tree(self):
        return self.grow_node(self.rows, 0)

    def grow_node(self, rows, depth):
        node, is_lookahead = ReferenceNode(rows), False
        is_large_enough = sum_weights(rows) >= self.min_split - J48_TOLERANCE
        if depth < self.max_depth and is_large_enough and len(sum_class_weights(rows)) > 1:
            node.split = self.choose_split(rows)
            if not node.split and depth + 2 <= self.max_depth:
                node.split, is_lookahead = self.choose_lookahead_split(rows), True
        if node.split:
            node.children = [self.grow_node(child_rows, depth + 1) for child_rows in self.assign_rows(node)]
            if is_lookahead and not any(child.split for child in node.children):
                return ReferenceNode(rows)
        return node

    def choose_split(self, rows):
        return select_best_split(self.find_best_split(rows, feature) for feature in self.is_numeric)

    def choose_lookahead_split(self, rows):
        """Return the split of the feature with the fewest values, if several features split and none gains."""
        splits = [split for feature in self.is_numeric if (split := self.find_best_split(rows, feature))]
        if len(splits) < 2 or any(split.score > TIE_TOLERANCE for split in splits):
            return None
        return min(splits, key=lambda split: len({row.values[split.feature] for row in rows}))

    def find_best_split(self, rows, feature):
        """Return the split of `feature` with the highest score, which may be 0, or None if none is valid."""
        splits = [split for split in self.list_splits(rows, feature) if self.score_split(rows, split)]
        if not splits:
            return None
        best_score = max(split.score for split in splits)
        tied = [split for split in splits if split.score >= best_score - TIE_TOLERANCE]
        if not tied[0].is_scanned or not (self.balances_ties or best_score <= TIE_TOLERANCE):
            return tied[0]
        if self.is_numeric[feature]:
            rows = [row for row in rows if row.values[feature] is not None]
        return max(tied, key=lambda split: round(min(map(sum_weights, split.partition_rows(rows)[:2])), 6))

    def score_split(self, rows, split):
        """Return `split` with its score set, or None if it violates `min_leaf`."""
        branches = split.partition_rows(rows)
        if len(branches) < 2 or min(map(sum_weights, branches)) < self.min_leaf:
            return None
        split.score = compute_improvement(self.impurity, branches)
        return split

    def assign_rows(self, node):
        """Return the training rows of each child of `node`."""
        return node.split.partition_rows(node.rows)


class Id3(ReferenceLearner):
    """One branch per category or per side of a threshold, and one more for missing values."""

    balances_ties = True

    def list_splits(self, rows, feature):
        values = list_distinct_values(rows, feature)
        if not values:
            return []
        if self.is_numeric[feature]:  # a threshold must beat the split into missing and non-missing values
            splits = [
                ReferenceSplit(feature, dict.fromkeys(values, 0)),
                *iter_threshold_splits(rows, feature),
            ]
        else:
            splits = [make_per_value_split(rows, feature)]
        if has_missing(rows, feature):
            return [add_missing_branch(split, max(split.branch_by_value.values()) + 1) for split in splits]
        return splits


class LearnedMissingCart(ReferenceLearner):
    """Binary splits, in which missing values try each side of a threshold or count as the first category."""

    def list_splits(self, rows, feature):
        values, is_incomplete = list_distinct_values(rows, feature), has_missing(rows, feature)
        if not self.is_numeric[feature]:
            return self.list_subset_splits(rows, feature, [None, *values] if is_incomplete else values)
        splits = list(iter_threshold_splits(rows, feature))
        if not is_incomplete:
            return splits
        return [
            *(add_missing_branch(split, branch) for split in splits for branch in (0, 1)),
            add_missing_branch(ReferenceSplit(feature, dict.fromkeys(values, 0)), 1),
        ]

    def list_subset_splits(self, rows, feature, categories):
        classes = sorted(sum_class_weights(self.rows))
        is_regression = self.impurity is compute_variance

        def compute_response(category):
            category_rows = [row for row in rows if row.values[feature] == category]
            if is_regression:
                return round(compute_mean(category_rows), 9)
            return round(compute_mean(category_rows, lambda row: row.target == classes[0]), 9)

        if is_scanned := is_regression or len(classes) == 2:
            ordered = sorted(categories, key=compute_response)
            subsets = [ordered[:size] for size in range(1, len(categories))]
        else:
            gray_codes = [index ^ (index >> 1) for index in range(1, 2 ** len(categories) // 2)]
            subsets = [
                [category for bit, category in enumerate(categories) if code >> bit & 1]
                for code in gray_codes
            ]
        return [
            ReferenceSplit(
                feature,
                {category: int(category not in subset) for category in categories},
                is_scanned=is_scanned,
            )
            for subset in subsets
        ]


class Rpart(LearnedMissingCart):
    """Binary splits scored on the rows with a value. Other rows follow the surrogates, and then the majority."""

    def build_tree(self):
        routable_rows = [row for row in self.rows if any(value is not None for value in row.values.values())]
        if sum_weights(self.rows) - sum_weights(routable_rows) < self.min_leaf:
            self.rows = routable_rows
        return super().build_tree()

    def list_splits(self, rows, feature):
        if self.is_numeric[feature]:
            return list(iter_threshold_splits(rows, feature))
        return self.list_subset_splits(rows, feature, list_distinct_values(rows, feature))

    def assign_rows(self, node):
        split, classes = node.split, sorted(sum_class_weights(self.rows))
        left_response, right_response = (
            compute_mean(rows)
            if self.impurity is compute_variance
            else compute_mean(rows, lambda row: classes.index(row.target))
            for rows in split.partition_rows(node.rows)
        )
        if left_response > right_response - TIE_TOLERANCE:
            split.branch_by_value = {value: 1 - branch for value, branch in split.branch_by_value.items()}
        branches = split.partition_rows(node.rows)
        surrogates = [
            self.find_surrogate(node.rows, branches, feature)
            for feature in self.is_numeric
            if feature != split.feature
        ]
        majority_weight = max(map(sum_weights, branches))
        useful = [surrogate for surrogate in surrogates if surrogate and surrogate.score > majority_weight]
        node.surrogates = sorted(useful, key=lambda surrogate: -surrogate.score)[:5]
        majority_branch, children = find_heavier_branch(branches), [[], []]
        for row in node.rows:
            choices = (
                each.branch_by_value.get(row.values[each.feature]) for each in (split, *node.surrogates)
            )
            branch = next((choice for choice in choices if choice is not None), majority_branch)
            if branch is not None:
                children[branch].append(row)
        return children

    def find_surrogate(self, rows, branches, feature):
        """Return the split on `feature` that best reproduces `branches`; its score is the weight that agrees."""
        branches = [[row for row in branch if row.values[feature] is not None] for branch in branches]
        complete_rows = branches[0] + branches[1]

        def choose_branch(category):
            category_rows = [
                [row for row in branch if row.values[feature] == category] for branch in branches
            ]
            choices = (find_heavier_branch(category_rows), find_heavier_branch(branches), 1)
            return next(choice for choice in choices if choice is not None)

        if self.is_numeric[feature]:
            splits = [
                ReferenceSplit(
                    feature,
                    {value: branch ^ flip for value, branch in split.branch_by_value.items()},
                    adjacent_values=split.adjacent_values,
                )
                for split in iter_threshold_splits(rows, feature)
                if min(map(sum_weights, split.partition_rows(complete_rows))) >= 2
                for flip in (0, 1)
            ]
        else:
            categories = list_distinct_values(complete_rows, feature)
            splits = [ReferenceSplit(feature, {category: choose_branch(category) for category in categories})]
        for split in splits:
            split.score = sum(
                row.weight
                for branch in (0, 1)
                for row in branches[branch]
                if split.branch_by_value[row.values[feature]] == branch
            )
        return select_best_split(splits)


@dataclass
class J48(ReferenceLearner):
    """C4.5 as Weka implements it, without pessimistic pruning."""

    collapse: bool = True

    def build_tree(self):
        self.min_split = 2 * self.min_leaf
        root = super().build_tree()
        if self.collapse:
            collapse_subtrees(root)
        return root

    def choose_split(self, rows):
        candidates = [
            self.find_threshold_split(rows, feature) if is_numeric else self.find_best_split(rows, feature)
            for feature, is_numeric in self.is_numeric.items()
        ]
        splits = [split for split in candidates if split]
        averaged_features = [
            name for name in self.is_numeric if not self.has_many_values(name)
        ] or self.is_numeric
        gains = [split.score for split in splits if split.feature in averaged_features]
        if not gains:
            return None
        above_average = [split for split in splits if split.score >= sum(gains) / len(gains) - 0.001]
        for split in above_average:
            weights = [sum_weights(branch) for branch in split.partition_rows(rows)]
            split.score /= compute_information([*weights, sum_weights(rows) - sum(weights)])
        return select_best_split(above_average, J48_TOLERANCE)

    def list_splits(self, rows, feature):
        """Return the splits that meet C4.5's minimum sizes, before its tolerance for values applies."""
        if not self.is_numeric[feature]:
            split = make_per_value_split(rows, feature)
            branches = split.partition_rows(rows) if split.branch_by_value else []
            large_count = sum(sum_weights(branch) >= self.min_leaf - J48_TOLERANCE for branch in branches)
            return [split] if large_count >= 2 else []
        complete_weight = sum_weights([row for row in rows if row.values[feature] is not None])
        min_weight = 0.1 * complete_weight / len(sum_class_weights(self.rows))
        min_weight = self.min_leaf if min_weight <= self.min_leaf + J48_TOLERANCE else min(min_weight, 25)
        return [
            split
            for split in iter_threshold_splits(rows, feature)
            if min(map(sum_weights, split.partition_rows(rows))) >= min_weight - J48_TOLERANCE
        ]

    def score_split(self, rows, split):
        split.score = compute_improvement(compute_entropy, split.partition_rows(rows)) / sum_weights(rows)
        return split

    def has_many_values(self, feature):
        value_count = len(list_distinct_values(self.rows, feature))
        return not self.is_numeric[feature] and value_count >= 0.3 * sum_weights(self.rows) - J48_TOLERANCE

    def find_threshold_split(self, rows, feature):
        splits = [self.score_split(rows, split) for split in self.list_splits(rows, feature)]
        if not splits:
            return None
        tolerance = compute_value_tolerance(list_distinct_values(self.rows, feature))
        distant = [split for split in splits if not are_close(*split.adjacent_values, tolerance)]
        max_score = max((split.score for split in distant), default=-math.inf)
        if max(split.score for split in splits) <= max_score + math.log2(len(splits)) / sum_weights(rows):
            splits = distant
        best = select_best_split(splits, J48_TOLERANCE)
        if best:
            best.score -= math.log2(len(splits)) / sum_weights(rows)
        return select_best_split([best], J48_TOLERANCE)

    def assign_rows(self, node):
        branches = node.split.partition_rows(node.rows)
        missing_rows = [row for row in node.rows if row.values[node.split.feature] is None]
        complete_weight = sum(map(sum_weights, branches))
        return [
            branch + [row.scale_weight(sum_weights(branch) / complete_weight) for row in missing_rows]
            for branch in branches
        ]


def compute_value_tolerance(values):
    """Return J48's tolerance for a column's ascending `values`, scaled down if most of them are that close."""
    if not isinstance(values[0], float | Decimal):
        return 0
    median_gap = median_low(float(high) - float(low) for low, high in pairwise(values))
    return 1e-5 * (median_gap if median_gap <= 2e-5 else 1)


def are_close(low, high, tolerance):
    """Return whether two adjacent values are too close for J48 to place a threshold between them."""
    return isinstance(low, float | Decimal) and not float(low) + tolerance < float(high)


def collapse_subtrees(node):
    """Turn into a leaf each subtree that corrects no training error."""

    def count_errors(node, as_leaf=False):
        if as_leaf or not node.children:
            return sum_weights(node.rows) - max(sum_class_weights(node.rows).values())
        return sum(map(count_errors, node.children))

    if count_errors(node) >= count_errors(node, as_leaf=True) - 0.001:
        node.split, node.children = None, []
    for child in node.children:
        collapse_subtrees(child)
