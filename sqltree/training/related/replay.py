"""The option `related` that derives a trained model's related features again."""

from sqltree.compile.related.query import group_by_table
from sqltree.engines.base import Engine
from sqltree.model.model_data import ModelData, list_related_derivations
from sqltree.model.related import SECONDS_PER_DAY, Aggregate, Related, RelatedDerivation
from sqltree.sources.related import get_related_source


def declare_related_tables(engine: Engine, model: ModelData) -> dict[str, Related]:
    """Return the declaration of each related table of `model`, with exactly the aggregates among its features."""
    return {
        table.name: Related(
            get_related_source(engine, model, table),
            {case_key.name: key.name for case_key, key in zip(table.case_keys, table.keys, strict=True)},
            table.timeline.time.name if table.timeline else False,
            list(map(_declare_aggregate, derivations)),
        )
        for table, derivations in group_by_table(list_related_derivations(model.features)).items()
    }


def _declare_aggregate(derivation: RelatedDerivation) -> Aggregate:
    timeline, row_filter = derivation.table.timeline, derivation.filter
    unit_length = 1 if timeline and timeline.has_periods else SECONDS_PER_DAY
    return Aggregate(
        derivation.function,
        derivation.column.name if derivation.column else None,
        (row_filter.column.name, row_filter.value) if row_filter else None,
        derivation.window / unit_length if derivation.window else None,
    )
