"""Select the target, weight, key, date and feature columns of a fit, and normalize their values in SQL."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sqltree.errors import SqltreeError
from sqltree.learn.bin_mapper import INFINITY_EPOCH_VALUES
from sqltree.model.schema import (
    TIMESTAMP_TYPES,
    DataType,
    DatePart,
    DatePartDerivation,
    Feature,
    FeatureType,
    InputColumn,
    list_input_columns,
    make_date_part_feature,
)
from sqltree.sources.exposure import get_exposure_column
from sqltree.sources.source import Column, Source
from sqltree.sql.dialects import EngineDialect

MAX_FEATURES = 2000
ENTITY_KEY_REASON = "the key: its rows share a fold"
DATE_REASON = "the date: it orders the rows for validation"

_COLUMN_LIST_OPTIONS = ("features", "exclude", "categorical")
_COLUMN_MAPPING_OPTIONS = ("ordinal", "special", "monotone")
_SINGLE_COLUMN_OPTIONS = ("weight", "exposure", "by", "key", "date")
COLUMN_OPTIONS = (*_COLUMN_LIST_OPTIONS, *_COLUMN_MAPPING_OPTIONS, *_SINGLE_COLUMN_OPTIONS)
_DATE_OPTION_TYPES = (DataType.DATE, DataType.INTEGER, *TIMESTAMP_TYPES)


@dataclass
class ColumnRoles:
    """The columns of a source that a fit uses as its target, row weight, exposure, key, date and features.

    Attributes:
        declared_names: The features that an option names, which are never excluded as row identifiers.
        optional_date_parts: The date parts that become features if the preset and the data allow it.
        excluded_columns: The reason for excluding each column that the user did not exclude, by name.
    """

    target: Column
    weight: Column | None
    key: Column | None
    date: Column | None
    declared_names: set[str]
    exposure: Column | None = None
    features: list[Feature] = field(default_factory=list)
    optional_date_parts: list[Feature] = field(default_factory=list)
    excluded_columns: dict[str, str] = field(default_factory=dict)

    @property
    def feature_column_names(self) -> list[str]:
        """The names of the columns that the features and the optional date parts read."""
        return [column.name for column in list_input_columns([*self.features, *self.optional_date_parts])]

    @property
    def column_names(self) -> list[str]:
        """The names of the features' columns, the target, and any weight and exposure, in that order."""
        role_columns = (self.target, self.weight, self.exposure)
        return self.feature_column_names + [column.name for column in role_columns if column]


def compile_training_value(
    dialect: EngineDialect, column_name: str, data_type: DataType, may_contain_nan: bool = True
) -> str:
    """Return SQL for a column's value as training uses it.

    Floats become DOUBLE with NaN as NULL, text is compared by bytes, and dates and times become integers.
    """
    column_sql = dialect.quote_identifier(column_name)
    if data_type.is_temporal:
        return _compile_epoch_value(dialect, column_sql, data_type)
    if data_type is not DataType.FLOAT:
        return dialect.normalize_value(column_sql, data_type)
    return dialect.cast(
        dialect.normalize_value(column_sql, data_type) if may_contain_nan else column_sql, "DOUBLE"
    )


def _compile_epoch_value(dialect: EngineDialect, column_sql: str, data_type: DataType) -> str:
    """Return SQL for the days, microseconds or nanoseconds since 1970 of a temporal column."""
    if data_type is DataType.DATE:
        epoch_sql = dialect.extract_epoch_days(column_sql)
    elif data_type is DataType.TIMESTAMP_NS:
        epoch_sql = dialect.extract_epoch_nanoseconds(column_sql)
    else:
        epoch_sql = dialect.extract_epoch_microseconds(column_sql, zoned=data_type is DataType.TIMESTAMP_TZ)
    if data_type not in INFINITY_EPOCH_VALUES or not dialect.has_infinite_dates:
        return epoch_sql
    min_epoch_value, max_epoch_value = INFINITY_EPOCH_VALUES[data_type]
    return (
        f"CASE WHEN {column_sql} = 'infinity' THEN {max_epoch_value} WHEN {column_sql} = '-infinity' THEN {min_epoch_value} "
        f"ELSE {epoch_sql} END"
    )


def resolve_column_names(source: Source, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `options` with each name of a column or date part in the letter case that `source` uses.

    Raises `SqltreeError` for a name that matches neither.
    """
    resolved_options = dict(options)
    derived_names = [*_list_date_parts(source), *list_related_names(source, options)]
    for option in _COLUMN_LIST_OPTIONS:
        if option in options:
            names = (_resolve_feature_name(source, derived_names, name) for name in options[option])
            resolved_options[option] = tuple(dict.fromkeys(names))
    for option in _COLUMN_MAPPING_OPTIONS:
        if option in options:
            resolved_options[option] = {
                _resolve_feature_name(source, derived_names, name): value
                for name, value in options[option].items()
            }
    for option in _SINGLE_COLUMN_OPTIONS:
        if options.get(option, False) is not False:
            resolved_options[option] = source.get_column(options[option]).name
    return resolved_options


def list_related_names(source: Source, options: Mapping[str, Any]) -> list[str]:
    """Return the names in `options` that refer to a related table, as `count(orders)` and `orders.note` do.

    They are checked once the related tables are open.
    """
    if not options.get("related"):
        return []
    tables_pattern = "|".join(map(re.escape, options["related"]))
    pattern = re.compile(rf"\w+\(({tables_pattern})[ .,)]|({tables_pattern})\.")
    names = [*(*options.get(option, ()) for option in (*_COLUMN_LIST_OPTIONS, *_COLUMN_MAPPING_OPTIONS))]
    names += options["guide"].columns if options.get("guide") else []
    return [name for name in map(str, names) if pattern.match(name) and not source.find_column(name)]


def _list_date_parts(source: Source) -> dict[str, Feature]:
    """Return by name every date feature (hour, weekday, month) that can be derived from the columns of `source`,
    except those whose name a column already has.
    """
    taken_names = {column.name.lower() for column in source.columns}
    features = (
        make_date_part_feature(date_part, InputColumn(column.name, data_type), FeatureType.NUMERIC)
        for column in source.columns
        if (data_type := column.data_type)
        for date_part in DatePart
        if date_part.applies_to(data_type)
    )
    return {feature.name: feature for feature in features if feature.name.lower() not in taken_names}


def _resolve_feature_name(source: Source, derived_names: Collection[str], name: str) -> str:
    """Return the exact spelling of `name` as one of `derived_names`, ignoring case, or else as a column of `source`."""
    if name in derived_names:
        return name
    matching_names = (derived for derived in derived_names if derived.lower() == str(name).lower())
    return next(matching_names, None) or source.get_column(name).name


def assign_column_roles(source: Source, target_name: str, options: Mapping[str, Any]) -> ColumnRoles:
    """Return which columns of `source` are the target, weight, key, date and features, as `options` select.

    The column names in `options` must already be in the source's letter case.
    """
    target = source.get_column(target_name)
    options = _add_group_feature(target, options)
    weight, key, date = (
        None if options.get(option, False) is False else source.get_column(options[option])
        for option in ("weight", "key", "date")
    )
    categorical_names, ordinal_orders = options.get("categorical", ()), options.get("ordinal", {})
    if conflicting_names := [name for name in categorical_names if name in ordinal_orders]:
        raise SqltreeError(
            f"The column {conflicting_names[0]!r} is both categorical and ordinal. Choose one."
        )
    if target.name in options.get("features", ()):
        raise SqltreeError(f"The target {target.name!r} cannot also be one of the features.")

    date_parts, related_names = _list_date_parts(source), list_related_names(source, options)
    derived_names = [*date_parts, *related_names]
    forced_columns = options["guide"].columns if options.get("guide") else []
    declared_names = {
        name
        for option in ("features", "categorical", "ordinal", "special", "monotone")
        for name in options.get(option, ())
    } | {_resolve_feature_name(source, derived_names, name) for name in forced_columns}
    exposure = get_exposure_column(source, options["exposure"]) if "exposure" in options else None
    roles = ColumnRoles(target, weight, key, date, declared_names, exposure)
    _check_role_columns(roles, options)
    default_names = [column.name for column in source.columns if column not in (target, weight, exposure)]
    for name in options.get("features", default_names):
        if name not in options.get("exclude", ()) and name not in derived_names:
            _add_column_feature(roles, source.get_column(name), options)
    _add_date_parts(roles, date_parts.values(), options)
    roles.features = _sort_by_column(roles.features, options.get("features", default_names))
    if not options.get("related"):  # which adds features, and then checks them all
        _check_feature_count(source, roles)
        check_feature_options(roles.features, options)
    return roles


def _check_role_columns(roles: ColumnRoles, options: Mapping[str, Any]) -> None:
    """Raise if the target, weight, key or date has an unsuitable type, or another role too."""
    target, weight, date = roles.target, roles.weight, roles.date
    if target.data_type is None:
        raise SqltreeError(f"The target {target.name!r} is {target.sql_type}, which a tree cannot predict.")
    if weight and (weight == target or not (weight.data_type and weight.data_type.is_numeric)):
        raise SqltreeError(f"The weight {weight.name!r} must be a number column other than the target.")
    if roles.exposure == target:
        raise SqltreeError(f"exposure={target.name!r} names the target. Name another column.")
    if date and date.data_type not in _DATE_OPTION_TYPES:
        raise SqltreeError(
            f"date={date.name!r} needs a date, a timestamp or an integer period such as a year, and this "
            f"column is {date.sql_type}. Cast it."
        )
    for option, column in (("key", roles.key), ("date", date)):
        if column and (column in (target, weight) or column.name == options.get("by")):
            raise SqltreeError(
                f"{option}={column.name!r} names the target, the weight or the column of by. Name another column."
            )


def _add_column_feature(roles: ColumnRoles, column: Column, options: Mapping[str, Any]) -> None:
    """Add `column` to `roles.features`, or else to `roles.excluded_columns`."""
    name, data_type = column.name, column.data_type
    if column in (roles.key, roles.date):
        roles.excluded_columns[name] = ENTITY_KEY_REASON if column == roles.key else DATE_REASON
    elif data_type is not None:
        roles.features.append(Feature(name, data_type, choose_feature_type(name, data_type, options)))
    elif name in roles.declared_names:
        raise SqltreeError(f"The feature {name!r} is {column.sql_type}, which a tree cannot split. Cast it.")
    else:
        roles.excluded_columns[name] = f"a tree cannot split {column.sql_type}"


def _add_date_parts(roles: ColumnRoles, date_parts: Iterable[Feature], options: Mapping[str, Any]) -> None:
    """Add each of `date_parts` to `roles.features` if an option names it, or else to `roles.optional_date_parts` if
    eligible.

    Eligible are the parts of the `date` column and of the features that are split at thresholds. A column has none if
    `features` lists some of its parts, or if it has a monotonic constraint, which the parts would violate.
    """
    date_parts = list(date_parts)
    eligible_column_names = {
        *(feature.name for feature in roles.features if feature.feature_type is FeatureType.NUMERIC),
        *(name for name, reason in roles.excluded_columns.items() if reason == DATE_REASON),
    } - {
        *options.get("monotone", ()),
        *(
            part_feature.input_columns[0].name
            for part_feature in date_parts
            if part_feature.name in options.get("features", ())
        ),
    }
    for part_feature in date_parts:
        if part_feature.name in options.get("exclude", ()):
            continue
        feature = replace(part_feature, feature_type=_choose_date_part_type(part_feature, options))
        if part_feature.name in roles.declared_names:
            roles.features.append(feature)
        elif part_feature.input_columns[0].name in eligible_column_names:
            roles.optional_date_parts.append(feature)


def include_date_parts(
    source: Source, roles: ColumnRoles, date_parts: Sequence[Feature], options: Mapping[str, Any]
) -> ColumnRoles:
    """Return a copy of `roles` with `date_parts` added to `features` and `optional_date_parts` empty. Raise if it has
    no feature.
    """
    column_order = options.get("features", [column.name for column in source.columns])
    features = _sort_by_column([*roles.features, *date_parts], column_order)
    roles = replace(roles, features=features, optional_date_parts=[])
    _check_feature_count(source, roles)
    return roles


def _sort_by_column(features: Sequence[Feature], column_order: Sequence[str]) -> list[Feature]:
    """Return `features` sorted by their names' positions in `column_order`. An unlisted derived date feature follows
    its source column, and any other unlisted feature is last.
    """
    index_by_name = {name: column_position for column_position, name in enumerate(column_order)}

    def get_sort_key(feature: Feature) -> tuple[int, int]:
        column_position = index_by_name.get(
            feature.name, index_by_name.get(feature.input_columns[0].name, len(column_order))
        )
        if isinstance(feature.derivation, DatePartDerivation):
            return column_position, list(DatePart).index(feature.derivation.part)
        return column_position, -1

    return sorted(features, key=get_sort_key)


def choose_feature_type(name: str, data_type: DataType, options: Mapping[str, Any]) -> FeatureType:
    has_natural_order = data_type.is_numeric or data_type.is_temporal
    declared_orders = options.get("ordinal", {})
    if name in declared_orders and (declared_orders[name] or not has_natural_order):
        return FeatureType.ORDINAL
    if has_natural_order and name not in options.get("categorical", ()):
        return FeatureType.NUMERIC
    return FeatureType.CATEGORICAL


def _choose_date_part_type(feature: Feature, options: Mapping[str, Any]) -> FeatureType:
    """Return the type of a date part. Unless an option orders them, weekdays and months are categories."""
    assert isinstance(feature.derivation, DatePartDerivation)
    is_ordered = feature.derivation.part is DatePart.HOUR or any(
        feature.name in options.get(option, ()) for option in ("ordinal", "special", "monotone")
    )
    return (
        choose_feature_type(feature.name, feature.data_type, options)
        if is_ordered
        else FeatureType.CATEGORICAL
    )


def _check_feature_count(source: Source, roles: ColumnRoles) -> None:
    if len(roles.features) > MAX_FEATURES:
        raise SqltreeError(
            f"There are {len(roles.features):,} features in {source.description}, and a fit takes at most "
            f"{MAX_FEATURES:,}. Choose some with features= or exclude=."
        )
    if not roles.features and not roles.optional_date_parts:
        raise SqltreeError(
            f"There is no column in {source.description} left to predict {roles.target.name!r} from."
            + "".join(f" {name!r} is left out: {reason}." for name, reason in roles.excluded_columns.items())
        )


def check_feature_options(features: list[Feature], options: Mapping[str, Any]) -> None:
    """Raise if the option `special` or `monotone` names a column that is not a feature of a suitable type."""
    numeric_names = {
        feature.name
        for feature in features
        if feature.feature_type is FeatureType.NUMERIC and feature.data_type.is_numeric
    }
    ordered_names = {
        feature.name for feature in features if feature.feature_type is not FeatureType.CATEGORICAL
    }
    for option, allowed_names, expected_type in (
        ("special", numeric_names, "numeric"),
        ("monotone", ordered_names, "numeric or ordinal"),
    ):
        for name in options.get(option, ()):
            if name not in allowed_names:
                raise SqltreeError(
                    f"The option {option} names {name!r}, which is not a {expected_type} feature."
                )


def _add_group_feature(target: Column, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `options` with the column of the option `by`, if any, made a categorical feature."""
    if (group_column_name := options.get("by")) is None:
        return options
    if group_column_name in (target.name, options.get("weight")):
        raise SqltreeError(
            f"by={group_column_name!r} names the target or the weight. Name a column that groups the rows."
        )
    option_overrides = {
        "categorical": (*options.get("categorical", ()), group_column_name),
        "exclude": tuple(name for name in options.get("exclude", ()) if name != group_column_name),
        "ordinal": {
            name: order for name, order in options.get("ordinal", {}).items() if name != group_column_name
        },
    }
    if "features" in options:
        option_overrides["features"] = tuple(dict.fromkeys([*options["features"], group_column_name]))
    return {**options, **option_overrides}
