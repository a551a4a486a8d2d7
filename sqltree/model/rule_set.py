"""An ordered list of IF-THEN rules, in which the first matching rule predicts a row."""

from dataclasses import dataclass, replace
from functools import cached_property

from sqltree.model.schema import Feature
from sqltree.model.split import Condition, ConditionTransform, Split
from sqltree.model.tree import Node, Tree


@dataclass(frozen=True)
class Rule:
    """A conjunction of conditions, and its prediction.

    Attributes:
        conditions: At most one for each feature. A row matches the rule if it satisfies all of them.
        node: A leaf whose id is the rule's index. It has the estimate and the statistics of the training
            rows for which this rule is the first match.
        covered_counts: The weight of each class over all matching training rows, including those that an
            earlier rule also matches.
    """

    conditions: tuple[Condition, ...]
    node: Node
    covered_counts: tuple[float, ...]


@dataclass(frozen=True)
class RuleSet:
    """A decision list extracted from a tree.

    Attributes:
        rules: In order of precedence. The last is the default rule, the only one without conditions.
        root: A leaf with the statistics of all training rows.
        source_leaf_count: The number of leaves of the tree from which the rules were extracted.
    """

    rules: tuple[Rule, ...]
    root: Node
    source_leaf_count: int

    @property
    def default_rule(self) -> Rule:
        return self.rules[-1]

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """One leaf per rule, in rule order, with that rule's prediction and training statistics."""
        return tuple(rule.node for rule in self.rules)

    @property
    def leaves(self) -> tuple[Node, ...]:
        return self.nodes

    @property
    def trees(self) -> tuple[Tree, ...]:
        return ()

    @property
    def splits(self) -> list[Split]:
        return []

    @property
    def conditions(self) -> list[Condition]:
        return [*rule.conditions for rule in self.rules]

    @property
    def used_features(self) -> set[Feature]:
        return {condition.feature for condition in self.conditions}

    @property
    def depth(self) -> int:
        """The largest number of conditions in a rule."""
        return max(len(rule.conditions) for rule in self.rules)

    @property
    def has_single_leaf(self) -> bool:
        """Whether scoring assigns each row a single node id: always True, the id of its first matching rule."""
        return True

    @property
    def has_fractional_routing(self) -> bool:
        return False

    def compute_feature_usage(self) -> dict[Feature, float]:
        """Return, for each feature, the weight of the training rows whose first matching rule tests it."""
        row_weight_by_feature: dict[Feature, float] = {}
        for rule in self.rules:
            for condition in rule.conditions:
                row_weight_by_feature[condition.feature] = (
                    row_weight_by_feature.get(condition.feature, 0.0) + rule.node.row_count
                )
        return row_weight_by_feature

    def map_conditions(self, transform: ConditionTransform) -> RuleSet:
        """Return a copy with `transform` applied to every condition of every rule."""
        rules = tuple(replace(rule, conditions=tuple(map(transform, rule.conditions))) for rule in self.rules)
        return replace(self, rules=rules)
