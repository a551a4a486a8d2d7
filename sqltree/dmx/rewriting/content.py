"""`model.CONTENT`: the catalog's node table with the column names of Analysis Services."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from sqltree.catalog.schema import CATALOG_SCHEMA, DISTRIBUTION_FIELDS, ModelVersion
from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.parsing.tokenizer import Token, get_keys, iter_tokens
from sqltree.dmx.records import RecordType
from sqltree.dmx.rewriting.model_table import ModelTable, ModelTableFunction
from sqltree.dmx.rewriting.node_names import MODEL_NODE_NAME, build_node_name, read_node_name, resolve_subtree
from sqltree.model.model_data import ModelData, NodeOutput, select_tree
lazy from sqltree.dmx.rewriting.node_details import build_details_relation

DISTRIBUTION_COLUMN = "NODE_DISTRIBUTION"
DISTRIBUTION_TYPE = RecordType({"ATTRIBUTE_NAME": "VARCHAR", **DISTRIBUTION_FIELDS, "VALUETYPE": "INTEGER"})

_DETAIL_COLUMNS = ("NODE_RULE", "MARGINAL_RULE", "MSOLAP_NODE_SCORE")
_CONTINUOUS_VALUE_TYPE, _DISCRETE_VALUE_TYPE = 3, 4  # the VALUETYPE codes of Analysis Services


class ContentNodeType(IntEnum):
    """The NODE_TYPE codes of Analysis Services."""

    MODEL = 1
    CLASSIFICATION_ROOT = 2
    INTERIOR = 3
    LEAF = 4
    REGRESSION_ROOT = 25


class _ContentColumn(NamedTuple):
    node_sql: str  # for a node's row; reads the table aliases `this_node`, `parent_node` and `details`
    model_sql: str  # for the row of the whole model


@dataclass
class ContentTable(ModelTable):
    """A row for the whole model, then one for each node.

    The rules and scores are computed in Python, so they are left out unless `with_details`.
    """

    model_version: ModelVersion
    with_details: bool

    @property
    def column_names(self) -> list[str]:
        return list(map(self._fold_name, self._build_columns()))

    @property
    def record_types(self) -> Mapping[str, RecordType]:
        return {self._fold_name(DISTRIBUTION_COLUMN): DISTRIBUTION_TYPE}

    @property
    def functions(self) -> Mapping[str, ModelTableFunction]:
        return {"ISDESCENDANT": self._build_descendant_predicate}

    def build_query(self) -> str:
        dialect, columns = self.dialect, self._build_columns()
        nodes_sql = (
            f"(SELECT * FROM {CATALOG_SCHEMA}.nodes WHERE id = {dialect.quote_string(self.model_version.id)})"
        )
        joins_sql = _build_node_join(nodes_sql, "parent_node", "this_node.parent")
        if self.with_details:
            details_sql = build_details_relation(self.model_version.target_models, dialect)
            joins_sql += _build_node_join(details_sql, "details", "this_node.node")
        return f"""\
SELECT {", ".join(columns)} FROM (
  SELECT {", ".join(f"{column.node_sql} AS {name}" for name, column in columns.items())},
    {self._select_by_target(range(len(self.model_version.targets)))} AS target_index, this_node.tree, this_node.node
  FROM {nodes_sql} AS this_node{joins_sql}
  UNION ALL
  SELECT {", ".join(column.model_sql for column in columns.values())}, -1, 0, 0
) AS content
ORDER BY target_index ASC, tree ASC, node ASC"""

    def _fold_name(self, name: str) -> str:
        """Return the name that the database gives the column `name`. It is unquoted, to match any letter case."""
        return name.lower() if self.dialect.folds_unquoted_names else name

    def _build_descendant_predicate(self, arguments: TokenStream) -> str:
        """Return SQL for `IsDescendant(name)`: whether a row's node is below that node."""
        ancestor_name, quote_string = read_node_name(arguments), self.dialect.quote_string
        name_sql = self.qualify_column(self._fold_name("NODE_UNIQUE_NAME"))
        if ancestor_name == MODEL_NODE_NAME:
            return f"({name_sql} <> {quote_string(MODEL_NODE_NAME)})"
        subtree = resolve_subtree(self.model_version, ancestor_name)
        names = [quote_string(f"{subtree.name_prefix}{node_id}") for node_id in subtree.node_ids[1:]]
        return f"({name_sql} IN ({', '.join(names)}))" if names else "(false)"

    def _select_by_target(self, values: Sequence[int]) -> str:
        """Return SQL for the one of `values` that has the index of a node's target."""
        when_clauses = (
            f"WHEN {self.dialect.quote_string(target_name)} THEN {value}"
            for target_name, value in zip(self.model_version.targets, values, strict=True)
        )
        return f"CASE this_node.target {' '.join(when_clauses)} END"

    def _build_distribution(self) -> _ContentColumn:
        dialect, quote = self.dialect, self.dialect.quote_identifier
        fields = {
            quote("ATTRIBUTE_NAME"): "this_node.target",
            **RecordType(DISTRIBUTION_FIELDS).read_fields(dialect),
            quote("VALUETYPE"): self._select_by_target(
                list(map(_get_value_type, self.model_version.target_models))
            ),
        }
        field_types = {quote(name): sql_type for name, sql_type in DISTRIBUTION_TYPE.fields.items()}
        return _ContentColumn(
            dialect.select_records("this_node.distribution", fields),
            dialect.parse_record_array("'[]'", field_types),
        )

    def _build_columns(self) -> dict[str, _ContentColumn]:
        dialect, models = self.dialect, self.model_version.get_trained_models()
        model_name_sql = dialect.quote_string(self.model_version.name)
        model_node_name_sql = dialect.quote_string(MODEL_NODE_NAME)
        is_root_sql = "this_node.parent IS NULL"
        node_type_sql = (
            f"CASE WHEN {is_root_sql} THEN {self._select_by_target(list(map(_get_root_type, models)))} "
            f"WHEN this_node.children > 0 THEN {ContentNodeType.INTERIOR} ELSE {ContentNodeType.LEAF} END"
        )
        parent_name_sql = build_node_name("this_node.target", "this_node.tree", "this_node.parent")
        total_rows_sql = (
            f"sum(CASE WHEN {is_root_sql} THEN this_node.rows END) "
            "OVER (PARTITION BY this_node.target, this_node.tree)"
        )
        root_count = sum(len(model.trees) or model.n_leaves for model in models)
        model_row_count_sql = dialect.cast(
            f"'{max(float(model.root.row_count) for model in models)}'", "DOUBLE"
        )
        target = _ContentColumn("this_node.target", "NULL")
        name = _ContentColumn(
            build_node_name("this_node.target", "this_node.tree", "this_node.node"), model_node_name_sql
        )
        caption = _ContentColumn("coalesce(this_node.test, 'All')", model_name_sql)
        columns = {
            "MODEL_NAME": _ContentColumn(model_name_sql, model_name_sql),
            "ATTRIBUTE_NAME": target,
            "NODE_UNIQUE_NAME": name,
            "PARENT_UNIQUE_NAME": _ContentColumn(
                f"CASE WHEN {is_root_sql} THEN {model_node_name_sql} ELSE {parent_name_sql} END", "NULL"
            ),
            "NODE_TYPE": _ContentColumn(node_type_sql, str(ContentNodeType.MODEL)),
            "NODE_CAPTION": caption,
            "NODE_DESCRIPTION": _ContentColumn(
                "coalesce(this_node.path, this_node.test, 'All')", model_name_sql
            ),
            "CHILDREN_CARDINALITY": _ContentColumn("this_node.children", str(root_count)),
            "NODE_SUPPORT": _ContentColumn("this_node.rows", model_row_count_sql),
            "NODE_PROBABILITY": _ContentColumn(f"this_node.rows / nullif({total_rows_sql}, 0)", "1"),
            "MARGINAL_PROBABILITY": _ContentColumn(
                f"this_node.rows / nullif(coalesce(parent_node.rows, {total_rows_sql}), 0)", "1"
            ),
            DISTRIBUTION_COLUMN: self._build_distribution(),
            "NODE_NAME": name,
            "MSOLAP_MODEL_COLUMN": target,
            "MSOLAP_NODE_SHORT_CAPTION": caption,
        }
        if self.with_details:
            columns |= {
                "NODE_RULE": _ContentColumn("details.node_rule", "NULL"),
                "MARGINAL_RULE": _ContentColumn("details.marginal_rule", "NULL"),
                "MSOLAP_NODE_SCORE": _ContentColumn("details.score", "0"),
            }
        return columns


def may_read_details(statement_tokens: Sequence[Token]) -> bool:
    """Return whether a statement can read the rules or the scores of `.CONTENT`, by name or with a star."""
    tokens = list(iter_tokens(statement_tokens))
    keys = get_keys(tokens)
    has_star = any(key == "*" and previous_key != "(" for previous_key, key in pairwise(keys))
    has_implicit_star = keys.count("FROM") > keys.count("SELECT")
    return (
        has_star
        or has_implicit_star
        or any(token.value.upper() in (*_DETAIL_COLUMNS, "COLUMNS") for token in tokens)
    )


def _build_node_join(relation_sql: str, alias: str, node_id_sql: str) -> str:
    """Return a LEFT JOIN to the row of `relation_sql` for the node `node_id_sql` in the tree of `this_node`."""
    return (
        f"\n  LEFT JOIN {relation_sql} AS {alias} ON {alias}.target = this_node.target "
        f"AND coalesce({alias}.tree, 0) = coalesce(this_node.tree, 0) AND {alias}.node = {node_id_sql}"
    )


def _get_root_type(model: ModelData) -> ContentNodeType:
    """Return the NODE_TYPE of the parentless nodes of `model`, which is LEAF for the rules of a rule set."""
    if not model.trees:
        return ContentNodeType.LEAF
    return (
        ContentNodeType.REGRESSION_ROOT if model.target.is_regression else ContentNodeType.CLASSIFICATION_ROOT
    )


def _get_value_type(model: ModelData) -> int:
    """Return the VALUETYPE of the distributions of `model`. A boosted tree's nodes hold numbers for any target."""
    node_output = select_tree(model, 0).node_output if model.trees else model.node_output
    return _DISCRETE_VALUE_TYPE if node_output is NodeOutput.PROBABILITIES else _CONTINUOUS_VALUE_TYPE
