"""The interface and shared logic for installing a saved model as SQL functions.

A model `m` gets the table function `m_predict` and a scalar function for each output: `m_prediction`, `m_leaf`
and `m_probability`. A model with prediction intervals also gets those of `bounds`. None needs Python: a small model is
in their text, and a large one in tables that they read. These names and their signatures are a released format.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from sqltree.catalog.schema import CATALOG_SCHEMA, ModelVersion
from sqltree.catalog.udf.bounds import BOUND_NAME_BY_SUFFIX
from sqltree.catalog.views import View, make_broken_view_error, select_dependent_views
from sqltree.compile.outputs import OUTPUT_NAMES, compile_class_position, get_output_names
from sqltree.compile.scoring_plan import ScoringPlan
from sqltree.engines.base import Engine
from sqltree.errors import EngineError, SqltreeError
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType, InputColumn, format_value
from sqltree.sql.builders import make_column, render_sql

# Parameter names have a prefix, because a parameter and a column of the same name would shadow each other.
ROW_PARAMETER = "sqltree_row"
LABEL_PARAMETER = "sqltree_label"
TABLE_FUNCTION_SUFFIX = "predict"
PROBABILITY_LIST = "probabilities"  # an internal output: the array of all class probabilities

_DISTANCE_WIDTH = 7  # in digits


@dataclass(frozen=True)
class TargetFunctions:
    """The SQL functions that score rows with the model of one target."""

    model: ModelData
    names: dict[str, str]  # by suffix: `TABLE_FUNCTION_SUFFIX`, or one of `list_scalar_suffixes`
    object_prefix: str  # starts the names of this target's internal objects in the catalog's schema
    checks_input_types: bool  # false if the columns were declared, since training then cast them too


class UdfInstaller(ABC):
    """Builds the engine-specific DDL that installs a saved model as SQL functions, and queries system tables."""

    distance_template: ClassVar[str] = "levenshtein({0}, {1})"  # how much two strings differ, as an integer
    setup_ddl: ClassVar[Sequence[str]] = ()  # creates what all models' functions share, once for each catalog

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.dialect = engine.dialect

    @abstractmethod
    def list_catalog_relations(self) -> list[str]:
        """Return the names of all tables and views in the catalog's schema."""

    @abstractmethod
    def list_views(self) -> list[View]:
        """Return the user's views, and the user's functions that a view may call."""

    @abstractmethod
    def is_read_only(self) -> bool:
        """Return whether the connection is unable to write to the database."""

    @abstractmethod
    def build_replace_statements(
        self, model_version: ModelVersion, installed: ModelVersion | None
    ) -> list[str]:
        """Return DDL that replaces the SQL scoring functions of `installed`, the model's active version if any,
        with those of `model_version`.

        If `model_version` has no `target_models`, the statements only drop functions.
        """

    def build_cleanup_statements(self, prefixes: tuple[str, ...]) -> list[str]:
        """Return DDL that drops the internal objects whose names start with one of `prefixes`."""
        return [
            f"DROP TABLE IF EXISTS {CATALOG_SCHEMA}.{self.dialect.quote_identifier(relation_name)}"
            for relation_name in self.list_catalog_relations()
            if relation_name.startswith(prefixes)
        ]

    def check_views(
        self,
        views: Sequence[View],
        model_version: ModelVersion,
        installed: ModelVersion,
        load_installed: Callable[[], ModelVersion],
    ) -> dict[str, str]:
        """Return queries that fail if replacing the functions of `installed` with those of `model_version` has broken
        one of `views`, each with its view's name. They must run in the transaction that replaces the functions.

        A database without transactions raises SqltreeError here instead. `load_installed` returns `installed` with
        its models.
        """
        view_by_probe = {}
        for view in select_dependent_views(views, self._list_reserved_names(installed)):
            probe_query = f"SELECT * FROM {view.relation_sql} AS probed LIMIT 1"
            with suppress(EngineError):  # a view that is broken already does not block an activation
                self.engine.describe_query(probe_query)
                view_by_probe[probe_query] = view.name
        return view_by_probe

    def check_labels(
        self, views: Sequence[View], model_version: ModelVersion, load_installed: Callable[[], ModelVersion]
    ) -> None:
        """Raise SqltreeError if one of `views` can read a `probability` whose class `model_version` would change."""
        for functions in self._list_target_functions(model_version):
            if "probability" not in functions.names:
                continue
            function_names = [functions.names[suffix] for suffix in (TABLE_FUNCTION_SUFFIX, "probability")]
            for view in select_dependent_views(views, function_names):
                for old_functions in self._list_target_functions(load_installed()):
                    old_label, label = old_functions.model.label, functions.model.label
                    if old_functions.names.get("probability") in function_names and old_label != label:
                        reason = f"Its label is {label!r} and not {old_label!r}, so probability would be another class's."
                        raise make_broken_view_error(model_version, view.name, reason)

    @abstractmethod
    def _build_type_mismatch_predicate(
        self, functions: TargetFunctions, value_sql: str, data_type: DataType
    ) -> str | None:
        """Return a predicate that is true if the SQL type of `value_sql` is incompatible with `data_type`.

        Return None if the database converts or rejects such a value by itself.
        """

    def _normalize_function_name(self, name: str) -> str:
        """Return `name` in the form in which this database stores a function's name."""
        return name

    def _list_target_functions(self, model_version: ModelVersion) -> list[TargetFunctions]:
        """Return the SQL functions to install for each target of `model_version`."""
        return [
            TargetFunctions(
                model,
                names={
                    suffix: self._normalize_function_name(f"{name_prefix}_{suffix}")
                    for suffix in (TABLE_FUNCTION_SUFFIX, *list_scalar_suffixes(model))
                },
                object_prefix=f"{get_version_prefix(model_version)}{model_version.activation}_{target_index}",
                checks_input_types=not (model_version.definition or {}).get("declared"),
            )
            for target_index, (name_prefix, model) in enumerate(
                zip(_get_name_prefixes(model_version), model_version.target_models, strict=False)
            )
        ]

    def _list_reserved_names(self, model_version: ModelVersion | None) -> list[str]:
        """Return every SQL function name that `model_version` could install, such as `<model>_predict`, without
        loading its models. None gives an empty list.
        """
        if model_version is None:
            return []
        return [
            self._normalize_function_name(f"{name_prefix}_{name_suffix}")
            for name_prefix in _get_name_prefixes(model_version)
            for name_suffix in (TABLE_FUNCTION_SUFFIX, *OUTPUT_NAMES, *BOUND_NAME_BY_SUFFIX)
        ]

    def check_function_names(self, model_version: ModelVersion, other_models: Sequence[ModelVersion]) -> None:
        """Raise SqltreeError if a function name of `model_version` is too long or collides with one of
        `other_models`.

        Collisions with the user's own functions are not checked, since those are outside the catalog's schema.
        """
        model_name_by_function = {
            function_name.lower(): other_model.name
            for other_model in other_models
            for function_name in self._list_reserved_names(other_model)
        }
        max_name_bytes = self.dialect.max_identifier_bytes
        for function_name in self._list_reserved_names(model_version):
            if len(function_name.encode()) > max_name_bytes:
                rejection_reason = f"is longer than the {max_name_bytes} bytes that this database allows"
            elif other_model_name := model_name_by_function.get(function_name.lower()):
                rejection_reason = f"would also be one of the model {other_model_name!r}"
            else:
                model_name_by_function[function_name.lower()] = model_version.name
                continue
            raise SqltreeError(
                f"Cannot save the model {model_version.name!r}: the function name {function_name!r} {rejection_reason}. "
                "Choose another name."
            )

    def _add_type_checks(
        self, functions: TargetFunctions, value_sql: str, read_column: Callable[[InputColumn], str]
    ) -> str:
        """Return SQL for `value_sql` that first raises an error if an input's type is incompatible with the model.

        As in `predict`, a NULL may have any type. `read_column` gives the SQL of an input column.
        """
        when_clauses = []
        for column in functions.model.used_input_columns if functions.checks_input_types else ():
            column_sql = read_column(column)
            if mismatch_sql := self._build_type_mismatch_predicate(functions, column_sql, column.data_type):
                message_sql = self.dialect.quote_string(
                    f"The column {column.name!r} has the wrong type: the model was trained on "
                    f"{column.data_type} values. Cast it in a query."
                )
                error_sql = self.dialect.build_error_call(f"concat({message_sql})")
                when_clauses.append(f"WHEN {mismatch_sql} AND {column_sql} IS NOT NULL THEN {error_sql}")
        if not when_clauses:
            return value_sql
        return f"CASE WHEN CASE {' '.join(when_clauses)} END IS NULL THEN {value_sql} END"

    def _build_label_lookup_sql(self, model: ModelData, probabilities_sql: str) -> str:
        """Return SQL for the element of the per-class array `probabilities_sql` that belongs to the class passed in
        the SQL parameter `sqltree_label`.

        If `model` has no such class, the SQL raises an error that names the nearest one.
        """
        dialect, target = self.dialect, model.target
        label_sql = f"lower({dialect.cast(LABEL_PARAMETER, 'VARCHAR')})"
        # The least of these strings starts with the smallest distance, which is padded to a fixed width.
        candidates_sql = [
            f"concat({10**_DISTANCE_WIDTH // 10} + "
            f"{self.distance_template.format(label_sql, dialect.quote_string(class_text.lower()))}, "
            f"{dialect.quote_string(class_text)})"
            for class_text in map(format_value, target.classes)
        ]
        message_parts_sql = [
            dialect.quote_string("There is no class "),
            LABEL_PARAMETER,
            dialect.quote_string(f" in {target.name}. Did you mean "),
            f"substr({dialect.build_least(candidates_sql)}, {_DISTANCE_WIDTH + 1})",
            dialect.quote_string("?"),
        ]
        error_sql = dialect.build_error_call(f"concat({', '.join(message_parts_sql)})")
        position_sql = render_sql(compile_class_position(target, make_column(LABEL_PARAMETER)), dialect)
        probability_sql = dialect.get_array_element(probabilities_sql, position_sql)
        return f"CASE WHEN {position_sql} IS NULL THEN {error_sql} ELSE {probability_sql} END"


def list_scalar_suffixes(model: ModelData) -> list[str]:
    """Return what follows the model's name in the name of each scalar function: its outputs, then any bounds."""
    return [*get_output_names(model), *(BOUND_NAME_BY_SUFFIX if model.calibration else ())]


def get_version_prefix(model_version: ModelVersion) -> str:
    """Return the prefix of the names of the internal functions, types and tables that `model_version` installs.

    Each activation installs new ones, since a running query may still use those of an earlier activation.
    """
    return f"scoring_{model_version.id}_"


def render_output(scoring_plan: ScoringPlan, output_name: str) -> str:
    """Return the SQL of the output `output_name` of `scoring_plan`, which may also be `PROBABILITY_LIST`."""
    if output_name == PROBABILITY_LIST:
        return scoring_plan.render_expression(scoring_plan.compile_probability_list())
    return scoring_plan.render_expression(scoring_plan.compile_output(output_name))


def _get_name_prefixes(model_version: ModelVersion) -> list[str]:
    """Return the prefix of each target's SQL function names: `<model>`, or `<model>_<target>` if there are several."""
    if len(model_version.targets) > 1:
        return [f"{model_version.name}_{target}" for target in model_version.targets]
    return [model_version.name]
