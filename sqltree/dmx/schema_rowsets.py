"""The schema rowsets of Analysis Services, such as `$system.DMSCHEMA_MINING_MODELS`, as queries of the catalog."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sqltree.catalog.schema import ModelVersion
from sqltree.catalog.store import Catalog
from sqltree.dmx.definitions import MiningColumn, read_model_definition
from sqltree.dmx.result import make_table_result
from sqltree.dmx.rewriting.content import ContentTable
from sqltree.errors import SqltreeError
from sqltree.learn.presets import PRESETS
from sqltree.model.schema import DataType, FeatureType, format_value

_MODEL_COLUMNS = {
    "MODEL_NAME": "VARCHAR",
    "SERVICE_NAME": "VARCHAR",
    "IS_POPULATED": "BOOLEAN",
    "PREDICTION_ENTITY": "VARCHAR",
    "MINING_PARAMETERS": "VARCHAR",
    "MINING_STRUCTURE": "VARCHAR",
    "MSOLAP_IS_DRILLTHROUGH_ENABLED": "BOOLEAN",
    "FILTER": "VARCHAR",
    "TRAINING_SET_SIZE": "DOUBLE",
}
_COLUMN_COLUMNS = {
    "MODEL_NAME": "VARCHAR",
    "COLUMN_NAME": "VARCHAR",
    "ORDINAL_POSITION": "INTEGER",
    "DATA_TYPE": "VARCHAR",
    "CONTENT_TYPE": "VARCHAR",
    "MODELING_FLAG": "VARCHAR",
    "IS_INPUT": "BOOLEAN",
    "IS_PREDICTABLE": "BOOLEAN",
    "CONTAINING_COLUMN": "VARCHAR",
    "IS_POPULATED": "BOOLEAN",
}
_DMX_TYPES = {
    DataType.INTEGER: "LONG",
    DataType.FLOAT: "DOUBLE",
    DataType.DECIMAL: "DOUBLE",
    DataType.TEXT: "TEXT",
    DataType.BOOLEAN: "BOOLEAN",
}
_CONTENT_TYPES = {
    FeatureType.NUMERIC: "CONTINUOUS",
    FeatureType.CATEGORICAL: "DISCRETE",
    FeatureType.ORDINAL: "ORDERED",
}


def list_models(catalog: Catalog, /) -> str:
    """Return the query of DMSCHEMA_MINING_MODELS, which has a row for each model."""
    rows = []
    for version in _load_versions(catalog):
        definition, models = read_model_definition(version), version.target_models
        parameters = definition.using.parameters if version.definition or not models else models[0].options
        rows.append(
            (
                version.name,
                definition.using.algorithm or (models[0].algorithm if models else None),
                version.is_trained,
                ",".join(version.targets),
                ",".join(_format_parameter(name, value) for name, value in parameters.items()),
                version.structure,
                definition.allows_drillthrough,
                definition.filter_sql,
                max((float(model.root.row_count) for model in models), default=None),
            )
        )
    return _build_rowset(catalog, _MODEL_COLUMNS, rows)


def list_columns(catalog: Catalog, /) -> str:
    """Return the query of DMSCHEMA_MINING_COLUMNS, which has a row for each column of each model."""
    rows = [
        (
            version.name,
            column.name,
            position,
            column.dmx_type,
            None if column.nested_columns else column.content_type,
            ",".join(column.flags),
            column.usage != "PREDICT_ONLY" and (column.content_type != "KEY" or table_name is not None),
            column.usage is not None,
            table_name,
            version.is_trained,
        )
        for version in _load_versions(catalog)
        for position, (column, table_name) in enumerate(_iter_columns(version), 1)
    ]
    return _build_rowset(catalog, _COLUMN_COLUMNS, rows)


def list_services(catalog: Catalog, /) -> str:
    """Return the query of DMSCHEMA_MINING_SERVICES, which has a row for each algorithm."""
    rows = [(name, name.replace("_", " ")) for name in ("Microsoft_Decision_Trees", *PRESETS)]
    return _build_rowset(catalog, {"SERVICE_NAME": "VARCHAR", "SERVICE_DISPLAY_NAME": "VARCHAR"}, rows)


def list_content(catalog: Catalog, /) -> str:
    """Return the query of DMSCHEMA_MINING_MODEL_CONTENT, which has the `.CONTENT` of every trained model."""
    queries = [
        ContentTable(version.name, catalog.engine.dialect, version, with_details=True).build_query()
        for version in _load_versions(catalog)
        if version.is_trained
    ]
    if not queries:
        raise SqltreeError("No mining model is trained, so there is no content to list.")
    return " UNION ALL ".join(f"SELECT * FROM ({query}) AS content" for query in queries)


def _load_versions(catalog: Catalog) -> list[ModelVersion]:
    return [catalog.get_version(version.name) for version in catalog.list_current_versions()]


def _format_parameter(name: str, value: object) -> str:
    return f"{name.upper()}={'' if value is None else format_value(value)}"


def _iter_columns(version: ModelVersion) -> Iterator[tuple[MiningColumn, str | None]]:
    """Yield each column of a model and the name of its nested table. Undeclared columns come from its trees."""
    if declared_columns := read_model_definition(version).columns:
        for column in declared_columns:
            yield column, None
            yield from (
                (nested, column.name) for nested in column.nested_columns if nested.content_type != "IGNORE"
            )
        return
    columns = {
        feature.name: MiningColumn(
            feature.name, _DMX_TYPES.get(feature.data_type, "DATE"), _CONTENT_TYPES[feature.feature_type]
        )
        for model in version.target_models
        for feature in model.features
    }
    for target in (model.target for model in version.target_models):
        content_type = "CONTINUOUS" if target.is_regression else "DISCRETE"
        dmx_type = _DMX_TYPES.get(target.data_type, "DATE")
        columns[target.name] = MiningColumn(target.name, dmx_type, content_type, usage="PREDICT")
    yield from ((column, None) for column in columns.values())


def _build_rowset(catalog: Catalog, column_types: Mapping[str, str], rows: Sequence[Sequence[Any]]) -> str:
    """Return a query for `rows`, whose column names match unquoted names in any letter case."""
    fold_name = str.lower if catalog.engine.dialect.folds_unquoted_names else str
    folded_types = {fold_name(name): sql_type for name, sql_type in column_types.items()}
    return make_table_result(catalog.engine, folded_types, rows).sql
