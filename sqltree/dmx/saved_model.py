"""One target's model in a saved version, with the rows on which it is trained and tested."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sqltree.catalog.releases import is_last_saved
from sqltree.catalog.schema import ModelVersion
from sqltree.catalog.store import Catalog
from sqltree.dmx.cases import IS_TEST_COLUMN, build_model_cases_query
from sqltree.dmx.definitions import ModelDefinition, read_model_definition
from sqltree.dmx.discretization import build_discretized_query
from sqltree.dmx.nested_tables import bind_nested_tables, list_nested_tables
from sqltree.dmx.stored_queries import get_stored_source
from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.model.model_data import ModelData
from sqltree.sources.coercion import cast_input_columns
from sqltree.sources.resolution import open_source
from sqltree.sources.source import Source
from sqltree.trained_model import Model
lazy from sqltree.training.related.replay import declare_related_tables

CONVERTED_FILE_MESSAGE = "This table function reads a file in place. Save it as UTF-8 CSV or Parquet."


def build_declared_query(
    engine: Engine, model: ModelData, definition: ModelDefinition, source: Source
) -> str:
    """Return a query for `source` in the declared types of `model`, with any target discretized as in training."""
    target_name = model.target.name
    if not source.find_column(target_name):
        return cast_input_columns(engine, model, source, with_target=False)
    target_edges = {target_name: definition.bucket_edges.get(target_name, [])}
    return build_discretized_query(
        engine, cast_input_columns(engine, model, source), target_edges, target_name
    )


def check_holdout_unseen(catalog: Catalog, version: ModelVersion) -> None:
    """Raise SqltreeError if `version` may have trained on the test cases that its structure has now."""
    if not is_last_saved(catalog, version):
        raise SqltreeError(
            f"Version {version.version} of the mining model {version.name!r} is not its newest, so it has no held-out "
            "cases: it may have trained on today's. Evaluate it on a source."
        )


@dataclass(frozen=True)
class SavedModel:
    """The model of `version` that predicts `target`, which may be None if the version has one target.

    A `source` argument is a table name, a path or a query, and so is each method's result.
    """

    catalog: Catalog
    version: ModelVersion
    target: str | None = None

    @cached_property
    def model(self) -> Model:
        return Model.from_data(self.version.get_target_model(self.target))

    @cached_property
    def definition(self) -> ModelDefinition:
        return read_model_definition(self.version)

    @property
    def reference(self) -> str:
        """The text that names this version in a statement, such as `risk@3`."""
        return f"{self.version.name}@{self.version.version}"

    @property
    def target_edges(self) -> list[float] | None:
        """The bucket edges of the target, or None if it is not DISCRETIZED."""
        return self.definition.bucket_edges.get(self.model.target.name)

    def get_training_options(self) -> dict[str, Any]:
        """Return the options that train this model again."""
        if self.model.is_imported:
            raise SqltreeError(
                f"{self.reference} was imported from {self.model.algorithm}, and has no training options."
            )
        if any(column.nested_columns or column.is_existence_only for column in self.definition.columns):
            raise SqltreeError(
                f"{self.reference} has a nested table or a MODEL_EXISTENCE_ONLY column. "
                "Use CALL SystemGetCrossValidationResults."
            )
        return self.model.options | {
            "task": "regression" if self.model.target.is_regression else "classification",
            "related": declare_related_tables(self.catalog.engine, self.model) or None,
        }

    def cast_source(self, source: str) -> str:
        """Return `source` cast to the model's declared types, if it has any."""
        if not self.definition.has_declared_types:
            return source
        with open_source(self.catalog.engine, source) as opened_source:
            if opened_source.is_temporary:
                raise SqltreeError(CONVERTED_FILE_MESSAGE)
            return build_declared_query(self.catalog.engine, self.model, self.definition, opened_source)

    def bind_source(self, source: str) -> tuple[Model, str]:
        """Return the model, reading any nested tables from `source`, and `source` in the declared types."""
        model = self.model
        if list_nested_tables(model):
            with open_source(self.catalog.engine, source) as opened_source:
                model = Model.from_data(bind_nested_tables(self.catalog.engine, model, opened_source, source))
        return model, self.cast_source(source)

    def prepare_training_source(self, source: str | None) -> str:
        """Return the rows on which to train the model again: `source`, or if that is None its stored source or cases."""
        if not self.version.structure:
            return source or get_stored_source(self.catalog.engine.dialect, self.version)
        query = self.cast_source(source) if source else self._build_cases_query(f"NOT {IS_TEST_COLUMN}")
        return build_discretized_query(
            self.catalog.engine, query, self.definition.bucket_edges, self.model.target.name
        )

    def _build_cases_query(self, predicate_sql: str, *other_models: SavedModel) -> str:
        """Return a query for the cases that meet `predicate_sql`, with the columns that `other_models` read too."""
        cases_table = self.catalog.get_structure(self.version.structure or "").cases_table
        definitions = [saved.definition for saved in (*other_models, self)]
        columns = {column.name.lower(): column for definition in definitions for column in definition.columns}
        definition = replace(self.definition, columns=tuple(columns.values()))
        return build_model_cases_query(definition, cases_table, self.catalog.engine.dialect, predicate_sql)

    def build_holdout_query(self, *other_models: SavedModel) -> str:
        """Return a query for the rows that the model's structure holds out, or raise SqltreeError if there are none.

        `other_models`, of the same structure, can be evaluated on them too.
        """
        if self.version.structure:
            for saved in (self, *other_models):
                check_holdout_unseen(self.catalog, saved.version)
            query = self._build_cases_query(IS_TEST_COLUMN, *other_models)
            if self.catalog.engine.fetch_all(f"SELECT 1 FROM ({query}) AS test_cases LIMIT 1"):
                return query
        raise SqltreeError(
            f"Version {self.version.version} of the mining model {self.version.name!r} has no held-out cases. "
            "Give a source: after ON in EVALUATE, or after the model in a table function."
        )
