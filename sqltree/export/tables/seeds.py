"""Export of a model as dbt seeds, which hold its tables, and a dbt model that queries them."""

import csv
import io
import re
from dataclasses import dataclass
from secrets import token_hex

from sqltree.export.dbt import escape_jinja, format_ref
from sqltree.export.tables.query import TableExport
from sqltree.export.tables.table import ExportTable
from sqltree.model.model_data import ModelData
from sqltree.model.schema import format_value
from sqltree.sql.dialects import Dialect


@dataclass(frozen=True, repr=False)
class DbtSeeds:
    """A model for dbt: the text of the dbt `model`, and of each of the `files` for the seeds directory, by name."""

    model: str
    files: dict[str, str]

    def __repr__(self) -> str:
        return f"<sqltree.DbtSeeds: a model and {', '.join(self.files)}>"


def export_dbt_seeds(
    model: ModelData,
    ref: str,
    dialect: Dialect,
    probabilities: bool,
    interval: float | None,
    check_limits: bool,
) -> DbtSeeds:
    """Return the seeds of `model`, and a dbt model that appends its predictions to the dbt model `ref`.

    `probabilities`, `interval` and `check_limits` are as in `TableExport.build_query`.
    """
    table_export = TableExport(model, dialect)
    # Placeholders stand for the relations until the rest of the query has been escaped.
    placeholder = token_hex(8)
    refs_sql = {f"{placeholder}{name}": format_ref(name) for name in table_export.tables}
    refs_sql[placeholder] = format_ref(ref)
    query = table_export.build_query(
        placeholder, lambda name: placeholder + name, probabilities, interval, check_limits
    )
    template = re.sub(rf"{placeholder}\w*", lambda match: refs_sql[match[0]], escape_jinja(query))
    files = {}
    for name, table in table_export.tables.items():
        files[f"{name}.csv"] = _format_csv(table)
        files[f"{name}.yml"] = _format_properties(name, table, dialect)
    return DbtSeeds(template, files)


def _format_csv(table: ExportTable) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(table.column_types)
    writer.writerows(map(format_value, row) for row in table.rows)
    return text.getvalue()


def _format_properties(name: str, table: ExportTable, dialect: Dialect) -> str:
    """Return the YAML that declares the column types of the seed `name`, which dbt would otherwise infer."""
    type_lines = "".join(
        f"        {column}: {dialect.get_type_name(sql_type)}\n"
        for column, sql_type in table.column_types.items()
    )
    return f"version: 2\nseeds:\n  - name: {name}\n    config:\n      column_types:\n{type_lines}"
