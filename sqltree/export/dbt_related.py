"""The join of a dbt model's rows to its related tables, with a `ref()` for each."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from secrets import token_hex

from sqlglot import exp

from sqltree.compile.related.query import CASES_NAME, plan_related_join
from sqltree.errors import SqltreeError
from sqltree.export.inputs import make_export_resolver
from sqltree.model.model_data import ModelData, bind_related_sources
from sqltree.model.related import RelatedDerivation
from sqltree.model.schema import Feature
from sqltree.sql.builders import make_raw_sql, normalize_for_case
from sqltree.sql.dialects import DIALECTS, Dialect, EngineDialect


class DbtJoin:
    """The `join` that adds the related features of `model` to the dbt model `ref`. Its relations are placeholders.

    `related` maps a related table's name to a dbt model, by default the one named as the table was in training.
    """

    def __init__(
        self, model: ModelData, ref: str, related: Mapping[str, str] | None, dialect: Dialect
    ) -> None:
        if not isinstance(dialect, EngineDialect):
            names = ", ".join(name for name, other in DIALECTS.items() if isinstance(other, EngineDialect))
            raise SqltreeError(
                f"A model that reads related tables can be exported only for {names}, not for {dialect.name}."
            )
        related_refs = bind_related_sources(replace(model, related_sources={}), related).related_sources
        cases_placeholder = token_hex(8)
        relations = {table.name: token_hex(8) for table in model.related_tables}
        self._refs_by_placeholder = {cases_placeholder: ref} | {
            relations[table.name]: str(related_refs.get(table.name, (table.relation or (table.name,))[-1]))
            for table in model.related_tables
        }
        self.join = plan_related_join(dialect, model.related_derivations, cases_placeholder, relations)
        self._resolve_case_feature = make_export_resolver(model, dialect, CASES_NAME)

    def resolve_input(self, feature: Feature) -> exp.Expr:
        """Return the value of `feature` in the select list of `join`."""
        if not isinstance(feature.derivation, RelatedDerivation):
            return self._resolve_case_feature(feature)
        value_sql = self.join.values_sql[feature.derivation.output_column.name]
        return normalize_for_case(make_raw_sql(value_sql), feature.data_type)

    def insert_refs(self, template: str, format_ref: Callable[[str], str]) -> str:
        """Return the Jinja `template` with each placeholder replaced by `format_ref` of its dbt model."""
        for placeholder, ref in self._refs_by_placeholder.items():
            template = template.replace(placeholder, format_ref(ref))
        return template
