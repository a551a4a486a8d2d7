"""The public `Model` class, which adds export, display and editing methods to `ModelData`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache, partial
from typing import Any, Self

lazy import pandas as pd
lazy from rich.text import Text

from sqltree.export.expression import export_expression
from sqltree.keywords import KeywordChecked
from sqltree.model.attribution import build_importance_table
from sqltree.model.calibration import check_interval_level
from sqltree.model.model_data import ModelData, resolve_label
from sqltree.model.schema import Value
from sqltree.model.serialization.document import deserialize_model, serialize_model
from sqltree.model.tree_editing import TreeEditor
from sqltree.sql.dialects import DEFAULT_DIALECT_NAME, get_dialect
from sqltree.text.model import describe_model, describe_subtrees, format_headline
from sqltree.text.node import describe_node
from sqltree.text.rule_table import build_rule_table
lazy from sqltree.export.dbt import export_dbt_model
lazy from sqltree.export.pmml.document import export_pmml
lazy from sqltree.export.tables.script import SqlScript, export_sql_script
lazy from sqltree.export.tables.seeds import DbtSeeds, export_dbt_seeds
lazy from sqltree.importers.columns import FeatureColumns
lazy from sqltree.importers.loading import import_lightgbm, import_xgboost
lazy from sqltree.report.dot import render_dot
lazy from sqltree.report.html.page import Report, build_report
lazy from sqltree.report.svg import render_svg
lazy from sqltree.report.terminal import render_terminal
lazy from sqltree.scoring.row_scorer import RowOutputs, RowScorer, resolve_row_rule

DEFAULT_TARGET_NAME = "target"  # of an imported model, since neither LightGBM nor XGBoost records one
_MAX_ROW_SCORERS = 8  # each combination of predict_row's options has a prepared statement of its own


@dataclass(frozen=True, repr=False)
class Model(ModelData, KeywordChecked):
    """A trained tree, ensemble or rule set. It needs no connection, and `print` shows it."""

    @classmethod
    def from_data(cls, data: ModelData) -> Self:
        """Wrap `data`, a trained model's plain fields, in a `Model`, which adds export, display and editing methods."""
        return cls(**{field.name: getattr(data, field.name) for field in fields(data)})

    def predict_row(
        self,
        row: Mapping[str, object],
        *,
        probabilities: bool = False,
        label: object = None,
        threshold: float | None = None,
        profit: object = None,
        loss: object = None,
        expected_profit: bool = False,
        interval: float | None = None,
    ) -> dict[str, Any]:
        """Return the columns that `Session.predict` adds, as a dict, for one `row` of values by column name.

        The options are those of `Session.predict`. The first call with each combination of them compiles the model to
        a prepared SQL statement in memory. Threads may share the model.
        """
        decides = not (threshold is None and profit is None and loss is None)
        rule_options = {"label": label, "threshold": threshold, "profit": profit, "loss": loss}
        outputs = RowOutputs(
            bool(probabilities),
            resolve_label(self, label),
            bool(expected_profit),
            None if interval is None else check_interval_level(interval),
            resolve_row_rule(self, row, rule_options) if decides or expected_profit else None,
            decides,
        )
        return self._get_row_scorer(outputs).predict(row)

    @cached_property
    def _get_row_scorer(self) -> Callable[[RowOutputs], RowScorer]:
        return lru_cache(_MAX_ROW_SCORERS)(partial(RowScorer, self))

    def to_sql(
        self,
        output: str = "prediction",
        label: object = None,
        dialect: str = DEFAULT_DIALECT_NAME,
        pretty: bool = False,
        *,
        interval: float | None = None,
        check_limits: bool = True,
    ) -> str:
        """Return the model as one SQL expression over the input columns.

        `output` selects what the expression computes: "prediction", "probability" or "leaf" (the leaf's id). The
        probability is that of the class `label`. By default that is the positive class set in training, or else each
        row's predicted class. The outputs "prediction_lower" and "prediction_upper" are the bounds of the prediction
        interval of the level `interval`, by default 0.9.
        SQL beyond a size limit of the database is refused, unless `check_limits` is false.
        """
        return export_expression(self, output, label, interval, get_dialect(dialect), pretty, check_limits)

    def to_dbt(
        self,
        ref: str,
        dialect: str = DEFAULT_DIALECT_NAME,
        probabilities: bool = False,
        *,
        interval: float | None = None,
        related: Mapping[str, str] | None = None,
        check_limits: bool = True,
    ) -> str:
        """Return the text of a dbt model that adds this model's predictions to the rows of the dbt model named `ref`.

        `probabilities` adds a probability column for each class, and `interval` the bounds of the prediction interval
        of that level. `related` maps a related table's name to its dbt model, by default the one with the name of
        the training table. `check_limits` is as in `to_sql`.
        """
        return export_dbt_model(
            self, ref, get_dialect(dialect), probabilities, interval, check_limits, related
        )

    def to_sql_script(
        self,
        source: str,
        dialect: str = DEFAULT_DIALECT_NAME,
        probabilities: bool = False,
        *,
        schema: str | None = None,
        interval: float | None = None,
        check_limits: bool = True,
    ) -> SqlScript:
        """Return statements that store the model in tables, and a short query that scores the table or view `source`.

        The tables are created in `schema`, by default the session's. `probabilities`, `interval` and `check_limits`
        are as in `to_dbt`.
        """
        return export_sql_script(
            self, source, get_dialect(dialect), probabilities, interval, schema, check_limits
        )

    def to_dbt_seeds(
        self,
        ref: str,
        dialect: str = DEFAULT_DIALECT_NAME,
        probabilities: bool = False,
        *,
        interval: float | None = None,
        check_limits: bool = True,
    ) -> DbtSeeds:
        """Return dbt seeds that hold the model's tables, and a short dbt model that gives the rows of `to_dbt`."""
        return export_dbt_seeds(self, ref, get_dialect(dialect), probabilities, interval, check_limits)

    def to_pmml(self) -> str:
        """Return a PMML 4.4 document that gives the same predictions as the SQL."""
        return export_pmml(self)

    def rules(
        self,
        label: object = None,
        confidence: float = 0.95,
        dialect: str = DEFAULT_DIALECT_NAME,
        tree: int | None = None,
    ) -> pd.DataFrame:
        """Return a data frame with a row per leaf or rule: its conditions, size, outcome and SQL WHERE clause.

        The outcome is the proportion of rows in the class `label` or, in regression, the target's mean. It comes with
        its lift and a confidence interval at the level `confidence`. An ensemble gives the rules of all its trees, or
        only of the tree with the index `tree`.
        """
        return build_rule_table(self, label, confidence, get_dialect(dialect), tree)

    def importance(self) -> pd.DataFrame:
        """Return a data frame of feature importances, greatest first.

        A feature's importance is the impurity decrease from its splits, including surrogate splits (the fallbacks for
        missing values).
        """
        return build_importance_table(self)

    def cut(self, node: int) -> Self:
        """Return a new model in which the node with the id `node` is a leaf, and its subtree is removed.

        The node remains a leaf when `Session.grow` or `Session.replay` retrains the model.
        """
        return self.from_data(TreeEditor(self, node).cut_node())

    @property
    def guide(self) -> dict[str, Any]:
        """The user's manual edits (forced splits, and nodes cut to leaves), as nested dicts.

        Pass them as the training option `guide` to apply the same edits to another fit.
        """
        return deepcopy(dict(self.options.get("guide", {})))

    def to_json(self) -> str:
        """Return the model as versioned JSON."""
        return serialize_model(self)

    @classmethod
    def from_json(cls, document: str | bytes) -> Self:
        """Load and validate a model that `to_json` wrote, in this release or an earlier one."""
        return cls.from_data(deserialize_model(document))

    @classmethod
    def from_lightgbm(
        cls,
        model: object,
        target: str = DEFAULT_TARGET_NAME,
        *,
        classes: Iterable[Value] | None = None,
        features: FeatureColumns = None,
    ) -> Self:
        """Import a LightGBM `model`: a Booster, a scikit-learn estimator, or the path or bytes of a saved file.

        `target` names the predicted column. `classes` are the labels of the classes 0, 1 and so on, by default a
        classifier's own. `features` are the input columns' names in training order, or the pandas training frame.
        """
        return cls.from_data(import_lightgbm(model, target, classes, features))

    @classmethod
    def from_xgboost(
        cls,
        model: object,
        target: str = DEFAULT_TARGET_NAME,
        *,
        classes: Iterable[Value] | None = None,
        features: FeatureColumns = None,
    ) -> Self:
        """Import an XGBoost `model`: a Booster, a scikit-learn estimator, or the path or bytes of a saved file.

        The other parameters are those of `from_lightgbm`.
        """
        return cls.from_data(import_xgboost(model, target, classes, features))

    def describe(self, tree: int | None = None) -> str:
        """Return the model as plain text, as `print` shows it. `tree` is the index of one tree of an ensemble to
        show.
        """
        return describe_model(self, tree)

    def describe_node(self, node: int = 0, tree: int | None = None) -> str:
        """Return text about the node with the id `node`: its path from the root, counts, reason for not splitting,
        surrogate splits and runner-up splits.

        `tree` is the index of the node's tree in an ensemble.
        """
        return describe_node(self, node, tree)

    def describe_subtrees(self) -> str:
        """Return the cost-complexity pruning path as text: the nested subtrees that pruning chose among, and their
        errors.
        """
        return describe_subtrees(self)

    def report(
        self,
        *,
        title: str | None = None,
        label: object = None,
        table: str | None = None,
        dialect: str = DEFAULT_DIALECT_NAME,
        trees: Sequence[int] = (),
    ) -> Report:
        """Return an HTML report of the model, without evaluation on test data.

        `label` is the positive class. `table` is the table name in the SQL query shown for each node, which is
        written in `dialect`. `trees` holds the indices of the ensemble's trees to show.
        """
        return build_report(self, title=title, label=label, table=table, dialect=dialect, trees=trees)

    def to_svg(self, max_depth: int | None = None, tree: int | None = None) -> str:
        """Return an SVG diagram of the tree down to `max_depth`. `tree` is the index of one tree of an ensemble."""
        return render_svg(self, max_depth, tree)

    def to_dot(self, max_depth: int | None = None, tree: int | None = None) -> str:
        """Return a Graphviz DOT diagram of the tree, or of one `tree` of an ensemble, down to `max_depth`."""
        return render_dot(self, max_depth, tree)

    def __reduce__(self) -> tuple[Callable[[str], Self], tuple[str]]:
        """Pickle the model as its JSON, so that a pickle does not depend on internal class names."""
        return type(self).from_json, (self.to_json(),)

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    def __rich__(self) -> Text:
        return render_terminal(self)

    def __str__(self) -> str:
        return describe_model(self)

    def __repr__(self) -> str:
        return f"<sqltree.Model: {format_headline(self)}>"
