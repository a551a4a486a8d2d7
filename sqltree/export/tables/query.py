"""The query that scores a source by joins with a model's tables, in SQL that every dialect accepts.

A source has no key, and a warehouse can number its rows differently each time that it reads them. So the query scores
each distinct combination of bin indices, and joins the scores back to the source by those indices.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from hashlib import sha256
from itertools import batched, pairwise

from sqltree.compile.naming import INTERNAL_PREFIX
from sqltree.compile.scores import make_column_score_compiler
from sqltree.compile.scoring_plan import ScoringPlan
from sqltree.compile.tables.routing import get_routing_table
from sqltree.export.column_names import name_output_columns
from sqltree.export.inputs import make_export_resolver
from sqltree.export.limits import check_size_limits
from sqltree.export.tables.bin_lookup import build_bin_tables, plan_bin_lookups
from sqltree.export.tables.node_tables import build_node_tables
from sqltree.export.tables.table import ExportTable
from sqltree.model.model_data import ModelData, check_no_related_tables
from sqltree.sql.dialects import Dialect

_MAX_STEPS_PER_SELECT = 40  # MySQL joins at most 61 tables, and SQLite 64
_DIGEST_LENGTH = 10
_SOURCE_ALIAS = "source_rows"
_LEAF_COLUMN = f"{INTERNAL_PREFIX}leaf"
_SCORES_CTE = f"{INTERNAL_PREFIX}scores"
_LIMIT_HINT = (
    "That is its query over tables. Train it with fewer features, fewer surrogates or a lower max_depth."
)


class TableExport:
    """The tables of `model`, and the query in `dialect` that reads them."""

    def __init__(self, model: ModelData, dialect: Dialect) -> None:
        check_no_related_tables(model, "an export as tables")
        self._model, self._dialect = model, dialect
        self._routing = get_routing_table(model)
        self._resolve_input = make_export_resolver(model, dialect, _SOURCE_ALIAS)
        self._lookups = plan_bin_lookups(self._routing.feature_bins, self._resolve_input, dialect)
        tables = [*build_bin_tables(self._lookups), *build_node_tables(model, self._routing)]
        self._tables = {table.name: table for table in tables if table.rows}

    @cached_property
    def tables(self) -> dict[str, ExportTable]:
        """The tables, by their names in the database."""
        return {self._name_prefix + name: table for name, table in self._tables.items()}

    @cached_property
    def _name_prefix(self) -> str:
        """A digest of all the rows, so that a query never reads, and an export never replaces, another model's."""
        digest = sha256(repr(self._tables).encode()).hexdigest()
        return f"{INTERNAL_PREFIX}{digest[:_DIGEST_LENGTH]}_"

    def build_query(
        self,
        source_sql: str,
        format_table: Callable[[str], str],
        probabilities: bool,
        interval: float | None,
        check_limits: bool,
    ) -> str:
        """Return a query for the columns of the table `source_sql`, followed by the model's outputs.

        `format_table` returns the SQL for a key of `tables`. `probabilities` adds a column for each class, and
        `interval` the bounds of that level.
        With `check_limits`, raise `SqltreeError` if the query is too large for the database.
        """
        dialect = self._dialect
        tables_sql = {name: format_table(self._name_prefix + name) for name in self._tables}
        # A model without splits has one constant bin.
        bins_sql = [lookup.build_bin_sql(dialect) for lookup in self._lookups] or ["0"]
        bin_columns = [f"{INTERNAL_PREFIX}bin_{feature_id}" for feature_id in range(len(bins_sql))]
        source_lines = [
            f"FROM {source_sql} AS {_SOURCE_ALIAS}",
            *(
                lookup.build_join(tables_sql[lookup.table_name], dialect)
                for lookup in self._lookups
                if lookup.is_joined
            ),
        ]
        bin_items = (f"{sql} AS {column}" for sql, column in zip(bins_sql, bin_columns, strict=True))
        ctes = {f"{INTERNAL_PREFIX}bins": _build_select("SELECT DISTINCT", bin_items, source_lines)}
        self._add_path_ctes(ctes, bin_columns, tables_sql)
        ctes[_SCORES_CTE] = self._build_score_select(next(reversed(ctes)), bin_columns, tables_sql["exits"])

        outputs_sql = self._render_outputs(probabilities, interval)
        bin_conditions = (
            f"{_SCORES_CTE}.{column} = {sql}" for sql, column in zip(bins_sql, bin_columns, strict=True)
        )
        final_select = _build_select(
            "SELECT",
            [f"{_SOURCE_ALIAS}.*", *(f"{sql} AS {name}" for name, sql in outputs_sql.items())],
            [*source_lines, f"LEFT JOIN {_SCORES_CTE} ON {'\n  AND '.join(bin_conditions)}"],
        )
        query = f"WITH {', '.join(f'{name} AS (\n{sql}\n)' for name, sql in ctes.items())}\n{final_select}"
        if check_limits:
            check_size_limits(query, [*bins_sql, *outputs_sql.values()], dialect, _LIMIT_HINT)
        return query

    @property
    def _has_fractions(self) -> bool:
        return len(self._routing.fork_exits) > 0

    @property
    def _score_columns(self) -> list[str]:
        return [name for name in self._tables["exits"].column_types if name.startswith("score_")]

    def _add_path_ctes(
        self, ctes: dict[str, str], bin_columns: list[str], tables_sql: dict[str, str]
    ) -> None:
        """Add to `ctes` the queries that follow the routes from each root to an exit, with one join for each step.

        The last of `ctes` must have the distinct `bin_columns`. A path that has reached its exit matches no further route.
        """
        bin_items = [f"paths.{column}" for column in bin_columns]
        root_items = [*bin_items, "roots.target_id", "roots.feature_id"]
        if self._has_fractions:
            root_items.append(f"{self._dialect.format_double(1.0)} AS path_weight")
        root_lines = [f"FROM {next(reversed(ctes))} AS paths", f"CROSS JOIN {tables_sql['roots']} AS roots"]
        ctes[f"{INTERNAL_PREFIX}roots"] = _build_select("SELECT", root_items, root_lines)

        bin_arms = " ".join(f"WHEN {feature_id} THEN {item}" for feature_id, item in enumerate(bin_items))
        for step_numbers in batched(
            range(1, self._routing.max_step_count + 1), _MAX_STEPS_PER_SELECT, strict=False
        ):
            aliases = ["paths", *(f"step_{step_number}" for step_number in step_numbers)]
            lines = [f"FROM {next(reversed(ctes))} AS paths"]
            lines += [
                f"LEFT JOIN {tables_sql['routes']} AS {alias} ON {alias}.state_id = {previous}.target_id\n"
                f"  AND CASE {previous}.feature_id {bin_arms} END BETWEEN {alias}.low_bin_id AND {alias}.high_bin_id"
                for previous, alias in pairwise(aliases)
            ]
            targets = ", ".join(f"{alias}.target_id" for alias in reversed(aliases))
            items = [
                *bin_items,
                f"COALESCE({targets}) AS target_id",
                f"{aliases[-1]}.feature_id AS feature_id",
            ]
            if self._has_fractions:
                fractions = " * ".join(f"COALESCE({alias}.fraction, 1)" for alias in aliases[1:])
                items.append(f"paths.path_weight * {fractions} AS path_weight")
            # Paths are already distinct. The keyword stops a planner from merging the next joins into these.
            keyword = "SELECT" if step_numbers[-1] == self._routing.max_step_count else "SELECT DISTINCT"
            ctes[f"{INTERNAL_PREFIX}step_{step_numbers[-1]}"] = _build_select(keyword, items, lines)

    def _build_score_select(self, paths_cte: str, bin_columns: list[str], exits_sql: str) -> str:
        """Return the query that sums the scores at the exits in `paths_cte`, for each combination of `bin_columns`."""
        weight_sql = "path_weight * " if self._has_fractions else ""
        items = [
            *bin_columns,
            *(f"SUM({weight_sql}{name}) AS {INTERNAL_PREFIX}{name}" for name in self._score_columns),
        ]
        if self._model.has_single_leaf:
            items.append(f"MIN(node_id) AS {_LEAF_COLUMN}")
        lines = [
            f"FROM {paths_cte} AS paths",
            f"LEFT JOIN {exits_sql} AS exits ON exits.target_id = paths.target_id",
            f"GROUP BY {', '.join(bin_columns)}",
        ]
        return _build_select("SELECT", items, lines)

    def _render_outputs(self, probabilities: bool, interval: float | None) -> dict[str, str]:
        """Return the SQL of each output column, by its quoted name. It reads the summed scores and the leaf."""
        model = self._model
        score_columns = [INTERNAL_PREFIX + name for name in self._score_columns]
        scoring_plan = ScoringPlan(
            model=model,
            dialect=self._dialect,
            resolve_input=self._resolve_input,
            leaf_columns={0: _LEAF_COLUMN},
            precomputed_scores=make_column_score_compiler(model, score_columns),
        )
        return name_output_columns(model, scoring_plan.render_outputs(probabilities, interval), self._dialect)


def _build_select(keyword: str, items: Iterable[str], clause_lines: Iterable[str]) -> str:
    return "\n".join([f"{keyword}\n  {',\n  '.join(items)}", *clause_lines])
