"""SQL that detects fallbacks, as `missing_values` does, for a tree that is scored from its node table."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from sqlglot import exp

from sqltree.compile.forms.selection import ScoringForm
from sqltree.compile.missing_values import group_splits_by_feature, make_fallback_texts, make_null_text
from sqltree.compile.predicates import InputResolver, compile_indicator
from sqltree.compile.scoring_plan import plan_tables
from sqltree.compile.tables.exit_table import NO_MINIMUM, ExitTable
from sqltree.compile.tables.routing import get_routing_table
from sqltree.model.model_data import ModelData
from sqltree.model.schema import Feature, FeatureType
from sqltree.sql.builders import make_choice, make_column, make_integer, make_remainder
from sqltree.sql.dialects import Dialect
from sqltree.sql.expressions import combine_terms, make_case


class TableFallbackTracer:
    """Builds a tree's scoring SQL (`plan`) so that it also records the splits at which a row matches no branch.

    `node_sums` names further columns of the plan, each the mean of its nodes' values over the nodes where a row ends.
    """

    def __init__(
        self,
        model: ModelData,
        dialect: Dialect,
        resolve_input: InputResolver,
        prefix: str,
        node_sums: Mapping[str, NDArray[np.float64]],
    ) -> None:
        tree, routing = model.tree, get_routing_table(model, traces_fallbacks=True)
        self._prefix = prefix
        self._feature_indices = {
            feature: index for index, feature in enumerate(group_splits_by_feature(model.trees))
        }
        node_features = np.array(
            [self._feature_indices[node.split.feature] if node.split else 0 for node in tree.nodes]
        )
        null_exits, unseen_exits = routing.fallback_exits.T
        split_nodes = routing.exit_nodes[null_exits]
        # A code is ordered by depth, and its remainder is the index of its text. The smallest is a row's first fallback.
        null_codes = 2 * (np.array(tree.depths) * len(self._feature_indices) + node_features)[split_nodes]
        codes = np.full(len(routing.exit_nodes), NO_MINIMUM)
        codes[null_exits], codes[unseen_exits] = null_codes, null_codes + 1
        minimums = {"fallback": codes}
        for feature, index in self._feature_indices.items():
            if feature.feature_type is not FeatureType.NUMERIC:
                minimums[f"unseen_{index}"] = np.full(len(codes), NO_MINIMUM)
                minimums[f"unseen_{index}"][unseen_exits[node_features[split_nodes] == index]] = 0
        extra_columns = ExitTable(routing.compute_exit_columns(node_sums), minimums)
        self.plan = plan_tables(
            model, dialect, resolve_input, prefix, ScoringForm.NODE_TABLE, routing, extra_columns
        )

    def compile_fallback_text(self) -> exp.Expr:
        """Return SQL for a text, such as 'age is NULL', that says why a row first matched no branch; NULL for other
        rows.
        """
        texts = [*make_fallback_texts(feature) for feature in self._feature_indices]
        text_index = make_remainder(make_column(f"{self._prefix}fallback"), make_integer(len(texts)))
        text = make_choice(texts, combine_terms(exp.Add, [text_index, make_integer(1)]))
        return make_case([(self._compile_has_minimum("fallback"), text)], make_null_text())

    def compile_unseen_indicator(self, feature: Feature, node_column: str) -> exp.Expr:
        """Return SQL that is 1 if a row's category of `feature` has no branch at a split on its path, and NULL
        otherwise. The path is already known, so `node_column` is not read.
        """
        return compile_indicator(self._compile_has_minimum(f"unseen_{self._feature_indices[feature]}"))

    def _compile_has_minimum(self, column_name: str) -> exp.Expr:
        """Return a predicate for the rows that passed an exit with a value in the column `column_name`."""
        return exp.LT(this=make_column(self._prefix + column_name), expression=make_integer(NO_MINIMUM))
