"""The Python API: `connect`, and the `Session` that it returns."""

import builtins
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, Self, cast

lazy import pandas as pd

from sqltree.catalog.origins import ModelOrigins
from sqltree.catalog.releases import convert_metrics
from sqltree.catalog.schema import ModelVersion, Release, VersionSelector
from sqltree.catalog.store import Catalog
from sqltree.dmx.executor import ScriptRunner
from sqltree.dmx.result import StatementResult
from sqltree.engines.base import Engine
from sqltree.engines.factory import open_engine
from sqltree.errors import SqltreeError
from sqltree.keywords import KeywordChecked, check_keywords
from sqltree.model.model_data import ModelData, bind_related_sources
from sqltree.scoring.predict import predict_source
from sqltree.sources.result import Result
from sqltree.text.split_choice import build_candidate_frame
from sqltree.trained_model import Model
from sqltree.training.interactive import force_split, grow_subtree, replay_training, search_node
from sqltree.training.pipeline import train_model
lazy from sqltree.evaluation.calibration import calibrate_model
lazy from sqltree.evaluation.cross_validation import CrossValidation, cross_validate
lazy from sqltree.evaluation.evaluate import compare_models, evaluate_model
lazy from sqltree.evaluation.result import Evaluation
lazy from sqltree.evaluation.train_test_split import split_source
lazy from sqltree.report.html.evaluated_report import build_evaluated_report
lazy from sqltree.report.html.page import Report
lazy from sqltree.scoring.drift import DriftOptions, compute_drift
lazy from sqltree.scoring.predict import explain_source
lazy from sqltree.training.feature_ranking import rank_features
lazy from sqltree.training.refresh import refresh_model
lazy from sqltree.training.tuning.search import Search, tune_model


@check_keywords
def connect(database: object = None, read_only: bool = False) -> Session:
    """Return a session on `database`, by default a new in-memory DuckDB.

    `database` is a DuckDB file, a postgresql:// URL, or an open DuckDB connection, psycopg connection or
    SparkSession. `read_only` applies to a file or a URL.
    """
    return Session(open_engine(database, read_only))


def _require_model(argument: object, method_name: str, related: object = None) -> Model:
    """Return the model `argument`, reading its related tables from the sources `related`, if any."""
    if not isinstance(argument, Model):
        raise SqltreeError(
            f"{method_name} takes a Model first and a source second, not a {type(argument).__name__} first. "
            "db.load(name) returns a saved model."
        )
    return bind_related_sources(argument, related)


def _ignore_progress(stage: str, completed_fraction: float) -> None:
    """Do nothing, in place of the callback `progress`."""


def _serialize_calls[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate `method` so that it holds the lock on the session's connection while it runs."""

    @wraps(method)
    def call_with_lock(session: Session, /, *args: Any, **kwargs: Any) -> Any:
        with session.engine.lock_connection():
            return method(session, *args, **kwargs)

    return cast(Method, call_with_lock)


class Session(KeywordChecked):
    """A database connection with methods to train, score, evaluate and store models.

    A `source` argument is a table or view name, a SELECT, a CSV, JSON Lines, Parquet or xlsx path (or a `File`), a
    pandas, Polars or Arrow frame, or the result of another method. Calls from several threads run one at a time.

    A method that takes a model also takes `related`, which maps the name of one of the model's related tables to
    the source to read in its place.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._catalog = Catalog(engine)
        self.statements = ScriptRunner(self._catalog)
        self._origins = ModelOrigins()

    @_serialize_calls
    def train(
        self,
        source: object,
        target: str,
        *,
        progress: Callable[[str, float], None] | None = None,
        **options: Any,
    ) -> Model:
        """Train a model that predicts the column `target` of `source`.

        `options` are the training options. `progress` is called with the name of each stage and the completed
        fraction of the fit.
        """
        model_data = train_model(self.engine, source, target, options, progress or _ignore_progress)
        return self._create_model(model_data, source)

    @_serialize_calls
    def tune(
        self,
        source: object,
        target: str,
        *,
        space: Mapping[str, Iterable[Any]] | None = None,
        n_trials: int | None = None,
        progress: Callable[[str, float], None] | None = None,
        **options: Any,
    ) -> Search[Model]:
        """Search for the training options that best predict `target` on held-out rows, and train a model with them.

        `space` maps options to lists of values, and has a default for each algorithm. `n_trials` is the most
        combinations to try, 20 by default. `options` apply to every trial, and `progress` is as in `train`.
        """
        search = tune_model(
            self.engine, source, target, options, space, n_trials, progress or _ignore_progress
        )
        return Search(
            self._create_model(search.model, source), search.best_options, search.metric, search.trial_rows
        )

    @_serialize_calls
    def rank_features(self, source: object, target: str, **options: Any) -> pd.DataFrame:
        """Return a data frame with each column's information value, AUC, NULL rate and leakage flag, best first.

        With `by_bin=True` it has a row for each bin, with its weight of evidence. `monotone=True` merges bins until
        that only rises or only falls.
        """
        return rank_features(self.engine, source, target, options)

    @_serialize_calls
    def candidates(self, model: Model, source: object, node: int = 0, **options: Any) -> pd.DataFrame:
        """Return a data frame with each feature's best split of the node with the id `node`, best first, and its
        scores.

        The splits are computed from the rows of `source`. `options` override the model's training options. With
        the gain ratio, the column `ruled_out` says why C4.5 cannot choose a feature.
        """
        return build_candidate_frame(
            search_node(self.engine, _require_model(model, "candidates"), source, node, options)
        )

    @_serialize_calls
    def force(
        self,
        model: Model,
        source: object,
        node: int,
        column: str,
        *,
        at: object = None,
        groups: Sequence[object] | None = None,
        grow: bool = True,
        **options: Any,
    ) -> Model:
        """Return a new model in which the node with the id `node` is split on `column`, using the rows of `source`.

        `at` gives the thresholds, or `groups` the values of each branch. With neither, the column's best split is
        used. The subtree below grows as usual, unless `grow` is false. The other splits are unchanged.
        """
        split_spec = {"column": column, "at": at, "groups": groups}
        model_data = force_split(
            self.engine, _require_model(model, "force"), source, node, split_spec, grow, options
        )
        return self._create_model(model_data, source)

    @_serialize_calls
    def grow(self, model: Model, source: object, node: int = 0, **options: Any) -> Model:
        """Return a new model in which the subtree at `node` is trained again on `source`.

        Splits that the user forced below `node`, and nodes that the user made leaves, are kept.
        """
        return self._create_model(
            grow_subtree(self.engine, _require_model(model, "grow"), source, node, options), source
        )

    @_serialize_calls
    def replay(self, model: Model, source: object, **options: Any) -> Model:
        """Return a new model trained on `source` with the columns and training options of `model`.

        The user's manual edits of `model` (forced splits, and nodes cut to leaves) are applied again. `options`
        override the model's training options.
        """
        return self._create_model(
            replay_training(self.engine, _require_model(model, "replay"), source, options), source
        )

    @_serialize_calls
    def refresh(
        self,
        model: Model,
        source: object,
        *,
        weight: str | bool | None = None,
        related: Mapping[str, object] | None = None,
    ) -> Model:
        """Return a new model with the splits of `model`, and node counts and predictions recomputed from `source`.

        `weight` is a column name, False for no weights, or None for the weight column that training used.
        """
        return self._create_model(
            refresh_model(self.engine, _require_model(model, "refresh", related), source, weight), source
        )

    @_serialize_calls
    def calibrate(
        self,
        model: Model,
        source: object,
        *,
        weight: str | bool | None = None,
        related: Mapping[str, object] | None = None,
    ) -> Model:
        """Return a copy of the regression `model` whose prediction intervals come from its errors on `source`.

        `source` is either rows that the model was not trained on, or exactly its training rows, which are then
        cross-validated. `weight` is as in `refresh`.
        """
        return Model.from_data(
            calibrate_model(self.engine, _require_model(model, "calibrate", related), source, weight)
        )

    def _create_model(self, data: ModelData, source: object) -> Model:
        """Return `data` as a `Model` that records the training `source`, if that is a string or a path."""
        source_text = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        model = Model.from_data(dataclasses.replace(data, source=source_text))
        self._origins.record_file_options(model, source)
        return model

    @_serialize_calls
    def predict(
        self,
        model: Model,
        source: object,
        *,
        probabilities: bool = False,
        label: object = None,
        threshold: float | None = None,
        profit: object = None,
        loss: object = None,
        expected_profit: bool = False,
        interval: float | None = None,
        related: Mapping[str, object] | None = None,
    ) -> Result:
        """Return a lazy query result with the columns of `source`, then `prediction`, `leaf` (the leaf's id) and, in
        classification, `probability`.

        `probability` is that of the class `label`. By default that is the positive class set in training, or else
        each row's predicted class. `probabilities` adds a column `probability_<class>` for each class.

        With `threshold`, the positive class is predicted where its probability is at least that. With a `profit` or
        `loss` matrix, {actual class: {decision: number or column}}, the prediction is the decision of highest
        expected profit. `expected_profit` adds a column `expected_profit_<decision>` for each decision.

        In regression, `interval` is a level such as 0.9, and adds `prediction_lower` and `prediction_upper`.
        """
        decision_options = {"threshold": threshold, "profit": profit, "loss": loss}
        result = predict_source(
            self.engine,
            _require_model(model, "predict", related),
            source,
            probabilities,
            label,
            decision_options,
            expected_profit,
            interval,
        )
        return self._origins.mark_result(model, result)

    @_serialize_calls
    def explain(
        self,
        model: Model,
        source: object,
        *,
        label: object = None,
        reasons: int | None = None,
        related: Mapping[str, object] | None = None,
    ) -> Result:
        """Return each row of `source` with its prediction, decision rule, feature contributions and most influential
        features.

        The column `baseline` and the contributions add up to the prediction or, in classification, to the probability
        of the class `label` (by default the positive class set in training, or else the predicted class). `reasons`
        is the number of influential features to name, 3 by default.
        """
        result = explain_source(
            self.engine, _require_model(model, "explain", related), source, label, reasons
        )
        return self._origins.mark_result(model, result)

    @_serialize_calls
    def drift(
        self,
        model: Model,
        source: object,
        period: str | None = None,
        *,
        every: str | None = None,
        baseline: object = None,
        label: object = None,
        weight: str | bool | None = None,
        by_leaf: bool = False,
        related: Mapping[str, object] | None = None,
    ) -> Result:
        """Measure data drift in `source`, and return a row for each value of the column `period`.

        A row has the population stability index (PSI) of the predictions and of each feature, the names of the
        features that have shifted, the rates of NULLs and of values unseen in training, the actual and predicted
        outcomes, and the AUC or RMSE. The PSI compares with the training rows, or with the rows of `baseline`.
        Dates are grouped by month, or by the time unit `every`, such as "week". `label` is the positive class, and `weight`
        the weight column. `by_leaf` gives a row for each period and leaf.
        """
        drift_options = DriftOptions(period, every, baseline, label, weight, by_leaf)
        return compute_drift(self.engine, _require_model(model, "drift", related), source, drift_options)

    @_serialize_calls
    def evaluate(self, model: Model, source: object, **options: Any) -> Evaluation:
        """Return the metrics and curves of `model` on a `source` that has the target column."""
        return evaluate_model(self.engine, model, source, **options)

    @_serialize_calls
    def compare(self, models: Mapping[str, Model], source: object, **options: Any) -> pd.DataFrame:
        """Return a data frame with the metrics of each of the named `models` on `source`."""
        return compare_models(self.engine, models, source, **options)

    @_serialize_calls
    def report(
        self,
        models: Model | Mapping[str, Model],
        source: object,
        *,
        title: str | None = None,
        table: str | None = None,
        dialect: str | None = None,
        trees: Sequence[int] = (),
        period: str | None = None,
        every: str | None = None,
        baseline: object = None,
        **options: Any,
    ) -> Report:
        """Return an HTML report of a model, evaluated on `source` with the options of `evaluate`.

        Given a mapping of named models, it shows the first and compares them all. With `period`, it has a tab for the
        result of `drift` with `every` and `baseline`, and `source` needs no target.
        """
        models_by_name = models if isinstance(models, Mapping) else {"This model": models}
        return build_evaluated_report(
            self.engine,
            {name: _require_model(model, "report") for name, model in models_by_name.items()},
            source,
            DriftOptions(period, every, baseline, options.get("label"), options.get("weight"), by_leaf=False),
            options,
            title=title,
            table=table,
            dialect=dialect or self.engine.dialect.name,
            trees=trees,
        )

    @_serialize_calls
    def cross_validate(self, source: object, target: str, k: int = 5, **options: Any) -> CrossValidation:
        """Run `k`-fold cross-validation with the training `options`, and return the metrics of every fold."""
        return cross_validate(self.engine, source, target, k, options, Model.from_data)

    @_serialize_calls
    def split(self, source: object, **options: Any) -> tuple[Result, Result]:
        """Divide `source` into training rows and test rows, and return them as two lazy results, each usable as a
        source.

        For a random split, the option `test` is the fraction held out, `seed` is the random seed, and rows with the
        same value in the column `key` stay together. For a split by time, give a `date` column and a `cutoff` date.
        """
        return split_source(self.engine, source, **options)

    @_serialize_calls
    def save(
        self,
        name: str,
        model: Model,
        replace: bool = False,
        *,
        activate: bool = True,
        comment: str | None = None,
        evaluation: Evaluation | CrossValidation | None = None,
    ) -> int:
        """Store `model` in the database's catalog, make it the active version, and return its version number.

        With `replace`, an existing model of that name gets a further version. With `activate=False`, its SQL functions
        go on applying the version that is active now. `comment` and the metrics of `evaluation` are kept with it.
        """
        if not isinstance(model, Model):
            raise SqltreeError(f"save takes a name and then a Model, not a {type(model).__name__}.")
        if evaluation is not None and not isinstance(evaluation, Evaluation | CrossValidation):
            raise SqltreeError(
                f"evaluation is the result of evaluate or cross_validate, not a {type(evaluation).__name__}."
            )
        metrics = None
        if evaluation is not None:
            metrics = convert_metrics(evaluation.summary()[["measure", "value"]].itertuples(index=False))
        release = Release(activate, comment, metrics)
        model_version = ModelVersion(name, (model.target.name,), (model,), self._origins.get_source(model))
        with self._catalog.begin_transaction() as transaction:
            version = transaction.save_version(model_version, replace, release)
        self._origins.record_version(model, transaction.save_ids[0])
        return version

    @_serialize_calls
    def activate(self, name: str, version: VersionSelector = None) -> int:
        """Make `version` the one that `load`, the statements and the SQL functions use, and return its number.

        `version` is a number, "latest", or "previous" for a rollback. It can also be part of `name`, as in "risk@3".
        """
        name, version = self._catalog.split_reference(name, version)
        if version is None:
            raise SqltreeError(
                f"Give the version of {name!r} to activate: a number, latest or previous, as in risk@3."
            )
        with self._catalog.begin_transaction() as transaction:
            return transaction.activate_version(name, version).version

    @_serialize_calls
    def load(self, name: str, version: VersionSelector = None, target: str | None = None) -> Model:
        """Return the saved model `name`, by default its active version. `version` is as in `activate`.

        If it was created to predict several columns, `target` names the column whose model is returned.
        """
        model_version = self._catalog.get_version(*self._catalog.split_reference(name, version))
        # A structure's source has other column names than its models.
        source = None if model_version.structure else model_version.source
        model = self._create_model(model_version.get_target_model(target), source)
        self._origins.record_version(model, model_version.id)
        return model

    @_serialize_calls
    def list(self, versions: bool = False) -> pd.DataFrame:
        """Return a data frame of the saved models; with `versions`, of their other versions too."""
        return self.engine.fetch_df(self._catalog.build_listing_query(versions))

    @_serialize_calls
    def drop(self, name: str, version: VersionSelector = None) -> None:
        """Remove a saved model, with all its versions and SQL functions, or only its inactive `version`."""
        name, version = self._catalog.split_reference(name, version)
        with self._catalog.begin_transaction() as transaction:
            if version is None:
                transaction.drop_model(name)
            else:
                transaction.drop_version(name, version)

    def sql(self, script: str) -> StatementResult:
        """Run `script`, and return its last statement's result.

        `script` holds ordinary SQL and DMX mining statements such as CREATE MINING MODEL, separated by semicolons. If
        the last statement is a query, it runs only when the result is used.
        """
        return self.statements.run_script(script)

    def trace(self) -> AbstractContextManager[builtins.list[str]]:
        """Return a context manager whose value is a list that collects the SQL run inside the block."""
        return self.engine.trace_statements()

    @_serialize_calls
    def close(self) -> None:
        """Close the connection, unless the caller opened it."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
