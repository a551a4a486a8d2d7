"""The table functions, which make a model's results relations, as in `SELECT * FROM sqltree.lift(risk, holdout)`."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

lazy import pandas as pd

from sqltree.catalog.releases import FrozenView, list_frozen_views
from sqltree.catalog.store import Catalog
from sqltree.dmx import schema_rowsets
from sqltree.dmx.saved_model import CONVERTED_FILE_MESSAGE, SavedModel
from sqltree.errors import SqltreeError
from sqltree.keywords import check_option_names
from sqltree.scoring.predict import explain_source
from sqltree.sources.result import Result
lazy from sqltree.dmx.commands.evaluate import evaluate_target
lazy from sqltree.evaluation.classification import ClassificationReport
lazy from sqltree.evaluation.cross_validation import cross_validate
lazy from sqltree.evaluation.evaluate import compare_models
lazy from sqltree.evaluation.result import Evaluation
lazy from sqltree.scoring.drift import DriftOptions, compute_drift
lazy from sqltree.training.feature_ranking import rank_features


@dataclass(frozen=True)
class TableFunction:
    """A function that can stand in a FROM clause.

    `compute` takes the catalog, the positional arguments and the `name = value` options. It returns the rows, or the
    text of a query for them. Of the positional `parameters`, "model" is passed as a `SavedModel`, "source" as a table
    name, path or query, and any other as a literal's value.
    """

    compute: Callable[..., pd.DataFrame | str]
    parameters: tuple[str, ...] = ()


def _evaluate_saved_model(saved: SavedModel, source: str | None, options: dict[str, Any]) -> Evaluation:
    """Return the evaluation of `saved` on `source`, or if that is None on its structure's holdout."""
    source = source or saved.build_holdout_query()
    return evaluate_target(saved.catalog.engine, saved.model, saved.definition, source, options=options)


def _evaluate(
    catalog: Catalog, saved: SavedModel, source: str | None = None, /, **options: Any
) -> pd.DataFrame:
    if saved.version.evaluation and not (source or options):
        # With several targets, each saved metric's name starts with its target's.
        prefix = f"{saved.model.target.name}." if saved.target and len(saved.version.targets) > 1 else ""
        metrics = saved.version.evaluation.items()
        rows = [(name.removeprefix(prefix), value) for name, value in metrics if name.startswith(prefix)]
        return pd.DataFrame(rows, columns=["measure", "value"])
    return _evaluate_saved_model(saved, source, options).summary()


def _compute_lift(
    catalog: Catalog, saved: SavedModel, source: str | None = None, /, **options: Any
) -> pd.DataFrame:
    return _evaluate_saved_model(saved, source, options).lift


def _compute_confusion(
    catalog: Catalog, saved: SavedModel, source: str | None = None, /, **options: Any
) -> pd.DataFrame:
    report = _evaluate_saved_model(saved, source, options)
    if not isinstance(report, ClassificationReport):
        raise SqltreeError(f"A confusion matrix needs classes, and {saved.reference} predicts a number.")
    return pd.DataFrame({"rows": report.confusion.stack()}).reset_index()


def _compare(
    catalog: Catalog,
    baseline: SavedModel,
    challenger: SavedModel,
    source: str | None = None,
    /,
    **options: Any,
) -> pd.DataFrame:
    if not source:
        if baseline.version.structure != challenger.version.structure:
            raise SqltreeError(
                f"{baseline.reference} and {challenger.reference} share no holdout. Give a source."
            )
        source = baseline.build_holdout_query(challenger)
    if baseline.target_edges != challenger.target_edges:
        raise SqltreeError(
            f"{baseline.reference} and {challenger.reference} divide their target into different buckets, so their "
            "classes cannot be compared. Evaluate each."
        )
    baseline_model, query = baseline.bind_source(source)
    models = {"baseline": baseline_model, "challenger": challenger.bind_source(source)[0]}
    comparison = compare_models(catalog.engine, models, challenger.cast_source(query), **options)
    comparison = comparison.rename(columns={"model": "role"})
    comparison.insert(1, "name", [baseline.version.name, challenger.version.name])
    comparison.insert(2, "version", [baseline.version.version, challenger.version.version])
    return comparison


def _cross_validate(
    catalog: Catalog, saved: SavedModel, source: str | None = None, /, *, k: int = 5, **options: Any
) -> pd.DataFrame:
    return cross_validate(
        catalog.engine,
        saved.prepare_training_source(source),
        saved.model.target.name,
        k,
        saved.get_training_options() | options,
        lambda model: model,
    ).by_fold()


def _compute_importance(catalog: Catalog, saved: SavedModel, /) -> pd.DataFrame:
    return saved.model.importance()


def _list_rules(catalog: Catalog, saved: SavedModel, /, **options: Any) -> pd.DataFrame:
    options.setdefault("dialect", catalog.engine.dialect.name)
    return saved.model.rules(**options)


def _explain(
    catalog: Catalog, saved: SavedModel, source: str, /, *, label: object = None, reasons: int | None = None
) -> str:
    return _get_query(explain_source(catalog.engine, *saved.bind_source(source), label, reasons))


def _compute_drift(
    catalog: Catalog, saved: SavedModel, source: str, period: str | None = None, /, **options: Any
) -> str:
    defaults: dict[str, Any] = {field.name: None for field in fields(DriftOptions)}
    defaults |= {"period": period, "by_leaf": False}
    check_option_names(options, defaults, container="sqltree.drift")
    if options.get("baseline"):
        options["baseline"] = saved.cast_source(options["baseline"])
    drift_options = DriftOptions(**defaults | options)
    return _get_query(compute_drift(catalog.engine, *saved.bind_source(source), drift_options))


def _rank_features(catalog: Catalog, source: str, target: str, /, **options: Any) -> pd.DataFrame:
    return rank_features(catalog.engine, source, target, options)


def _list_frozen_views(catalog: Catalog, /) -> pd.DataFrame:
    frozen_views = pd.DataFrame(list_frozen_views(catalog), columns=list(FrozenView._fields))
    return frozen_views.astype({"version": int, "is_active": bool})


def _get_query(result: Result) -> str:
    """Return the SQL of `result`. Raise SqltreeError if it reads data that is released with `result`."""
    if result._reads_temporary_data:
        raise SqltreeError(CONVERTED_FILE_MESSAGE)
    return result.sql


# By lower-case qualified name.
TABLE_FUNCTIONS = {
    "sqltree.evaluate": TableFunction(_evaluate, ("model", "source")),
    "sqltree.confusion": TableFunction(_compute_confusion, ("model", "source")),
    "sqltree.lift": TableFunction(_compute_lift, ("model", "source")),
    "sqltree.compare": TableFunction(_compare, ("model", "model", "source")),
    "sqltree.cross_validate": TableFunction(_cross_validate, ("model", "source")),
    "sqltree.importance": TableFunction(_compute_importance, ("model",)),
    "sqltree.rules": TableFunction(_list_rules, ("model",)),
    "sqltree.explain": TableFunction(_explain, ("model", "source")),
    "sqltree.rank_features": TableFunction(_rank_features, ("source", "target")),
    "sqltree.drift": TableFunction(_compute_drift, ("model", "source", "period")),
    "sqltree.frozen_views": TableFunction(_list_frozen_views),
    "$system.dmschema_mining_models": TableFunction(schema_rowsets.list_models),
    "$system.dmschema_mining_columns": TableFunction(schema_rowsets.list_columns),
    "$system.dmschema_mining_services": TableFunction(schema_rowsets.list_services),
    "$system.dmschema_mining_model_content": TableFunction(schema_rowsets.list_content),
}
