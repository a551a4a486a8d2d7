"""Trains one model for each target of a mining model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sqltree.dmx.cases import check_column_names
from sqltree.dmx.commands.parameters import translate_using_clause
from sqltree.dmx.definitions import MiningColumn, ModelDefinition, UsingClause, get_mining_column
from sqltree.dmx.discretization import (
    build_discretized_query,
    compute_bucket_edges,
    snap_thresholds_to_edges,
)
from sqltree.dmx.existence_only import mask_values, unmask_features
from sqltree.dmx.nested_tables import add_related_options
from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.learn.parameters import parse_options
from sqltree.learn.presets import resolve_parameters
from sqltree.model.model_data import ModelData
from sqltree.sources.resolution import open_source
from sqltree.training.pipeline import train_model
from sqltree.training.preprocessing.columns import resolve_column_names
from sqltree.training.preprocessing.target import infer_is_regression

_OPTIONS_SET_BY_COLUMNS = ("features", "exclude", "categorical", "task", "related")


def validate_model_definition(model_name: str, definition: ModelDefinition) -> None:
    """Raise for invalid columns or parameters, so that CREATE reports them instead of a later INSERT."""
    check_column_names(definition.columns)
    if not definition.target_names:
        raise SqltreeError(
            f"The mining model {model_name!r} predicts nothing. Mark a column PREDICT or PREDICT_ONLY."
        )
    for target in (column for column in definition.columns if column.usage):
        if target.content_type == "KEY":
            raise SqltreeError(f"The KEY column {target.name!r} cannot be predicted. Declare it DISCRETE.")
        if target.is_existence_only:
            raise SqltreeError(
                f"MODEL_EXISTENCE_ONLY on the target {target.name!r} is not supported. Leave it out."
            )
        options = parse_options(_build_training_options(definition, target))
        resolve_parameters(options, is_regression=target.content_type == "CONTINUOUS")


def train_declared_models(
    engine: Engine, definition: ModelDefinition, query: str, target_names: Sequence[str]
) -> tuple[ModelDefinition, tuple[ModelData, ...]]:
    """Train a model for each of `target_names` on `query`, which has the columns that `definition` declares.

    Return `definition` with the bucket edges of its DISCRETIZED columns filled in, and the trained models.
    """
    bucket_edges = {
        column.name: compute_bucket_edges(engine, query, column.name, column.bucket_count)
        for column in definition.columns
        if column.bucket_count and not column.is_existence_only
    }
    masked_query, masked_types = mask_values(engine, definition, query)
    models = []
    for target_name in target_names:
        options = _build_training_options(
            definition, get_mining_column(definition.columns, target_name, "the model")
        )
        options = add_related_options(engine, definition, query, options)
        discretized_query = build_discretized_query(engine, masked_query, bucket_edges, target_name)
        model = train_model(engine, discretized_query, target_name, options, ignore_progress)
        models.append(unmask_features(snap_thresholds_to_edges(model, bucket_edges), masked_types))
    return replace(definition, bucket_edges=bucket_edges), tuple(models)


def resolve_short_form_options(
    engine: Engine, using: UsingClause, query: str, target_name: str
) -> dict[str, Any]:
    """Return the training options of `using` for the column `target_name` of `query`, a query, table or file."""
    options = translate_using_clause(using)
    if "score_method" not in using.parameters:
        return options
    with open_source(engine, query) as source:
        target = source.get_column(target_name)
        if target.data_type:
            dialect, parsed_options = engine.dialect, resolve_column_names(source, parse_options(options))
            target_sql = dialect.normalize_value(dialect.quote_identifier(target.name), target.data_type)
            if infer_is_regression(engine, target, target_sql, source.sql, parsed_options):
                del options["criterion"]  # SCORE_METHOD applies only to discrete targets
    return options


def ignore_progress(stage: str, completed_fraction: float) -> None:
    """Discard a progress report, which a statement has nowhere to show."""


def _build_training_options(definition: ModelDefinition, target: MiningColumn) -> dict[str, Any]:
    """Return the training options for `target`: those of the USING clause, and those that the columns imply."""
    columns = definition.columns
    options = translate_using_clause(definition.using)
    for option_name in _OPTIONS_SET_BY_COLUMNS:
        if option_name in options:
            raise SqltreeError(
                f"The parameter {option_name} is not allowed with declared columns. Leave it out."
            )
    if any(column.bucket_count for column in columns) and options.keys() & {"special", "validation"}:
        raise SqltreeError(
            "special and validation cannot be used with DISCRETIZED columns. Declare them CONTINUOUS."
        )
    parsed_options = parse_options(options)
    role_columns = [
        get_mining_column(columns, parsed_options[option_name], "the model")
        for option_name in ("weight", "exposure")
        if option_name in parsed_options
    ]
    input_columns = [
        replace(column, content_type="DISCRETE") if column.is_existence_only else column
        for column in columns
        if column not in (target, *role_columns)
        and column.content_type not in ("KEY", "TABLE")
        and column.usage != "PREDICT_ONLY"
    ]
    explicit_category_orders = {
        get_mining_column(columns, column_name, "the model").name: list(category_order)
        for column_name, category_order in parsed_options.get("ordinal", {}).items()
    }
    category_order_by_column = {
        column.name: explicit_category_orders.get(column.name, [])
        for column in (*input_columns, target)
        if column.content_type == "ORDERED" or column.name in explicit_category_orders
    }
    is_regression = target.content_type == "CONTINUOUS"
    if is_regression and "score_method" in definition.using.parameters:
        del options["criterion"]  # SCORE_METHOD applies only to discrete targets
    return options | {
        "task": "regression" if is_regression else "classification",
        "features": [column.name for column in input_columns],
        "categorical": [
            column.name
            for column in input_columns
            if column.content_type in ("DISCRETE", "CYCLICAL") and column.name not in explicit_category_orders
        ],
        "ordinal": category_order_by_column or None,
    }
