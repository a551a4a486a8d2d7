"""Decide the weight type, and whether a key's rows or copies must stay together."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqltree.engines.base import Engine
from sqltree.engines.temp_tables import TempTableScope
from sqltree.errors import SqltreeError
from sqltree.learn.objectives.quantization import round_significant
from sqltree.model.validation_summary import WeightType
from sqltree.sources.source import Column, Source
from sqltree.sources.weights import get_weight_column
from sqltree.training.unit_inference.design_effect import compute_key_design_effect
from sqltree.training.unit_inference.keys import find_aliases, find_key, is_identifier, may_be_identifier
from sqltree.training.unit_inference.patterns import (
    PatternCounts,
    count_patterns,
    has_copies,
    is_table_of_counts,
)
from sqltree.training.unit_inference.sample import (
    ColumnProfile,
    RowSample,
    UsableRows,
    create_row_sample,
    list_key_candidates,
    select_profiled_columns,
)
from sqltree.training.unit_inference.screening import has_distinct_measurements, may_have_key
from sqltree.training.validation_unit import ValidationUnit

_MIN_ROWS_TO_DETECT_CLUSTERS = 40  # no test can find a key or copies in fewer rows
_DESIGN_EFFECT_DIGITS = 3  # rounding hides the effect of row order on floating-point sums


def infer_validation_unit(
    temp_tables: TempTableScope,
    source: Source,
    options: Mapping[str, Any],
    target: str | None = None,
    features: Sequence[str] | None = None,
    row_count: int | None = None,
) -> ValidationUnit:
    """Infer which rows of `source` must share a fold (those with one entity key, or duplicates), and whether weights
    are frequencies or sample weights.

    `source` is scanned several times. `options` are parsed training options, of which `key` and `weight_type`
    override the inference. `features` default to all columns but the target, weight, key and date. `row_count` is the
    source's, and is queried if None.
    """
    engine = temp_tables.engine
    weight_column = get_weight_column(source, options["weight"]) if "weight" in options else None
    declared_weight_type = options.get("weight_type", "auto")
    weight_type = (
        WeightType(declared_weight_type) if weight_column and declared_weight_type != "auto" else None
    )
    needs_weight_type = weight_column is not None and weight_type is None
    if options.get("key") is False and not needs_weight_type:
        return ValidationUnit(weight_type)
    if row_count is None:
        [(row_count,)] = engine.fetch_all(f"SELECT count(*) FROM {source.sql} AS source_rows")
    if row_count < _MIN_ROWS_TO_DETECT_CLUSTERS and not (needs_weight_type or options.get("key")):
        return ValidationUnit(weight_type)

    target_column = None if target is None else source.get_column(target)
    rows = UsableRows(engine.dialect, source, target_column, weight_column, row_count)
    key_column, date_column = (
        source.get_column(options[option_name]) if options.get(option_name) else None
        for option_name in ("key", "date")
    )
    role_columns = [column for column in (target_column, weight_column, key_column, date_column) if column]
    feature_columns = [
        column
        for column in (source.columns if features is None else map(source.get_column, features))
        if column.data_type and column not in role_columns
    ]
    examined_columns = {*feature_columns, *map(source.get_column, list_key_candidates(source))} - {
        *role_columns
    }
    profiled_columns = select_profiled_columns(
        [column for column in source.columns if column in examined_columns]
    )
    columns = [column for column in dict.fromkeys([*profiled_columns, *role_columns]) if column.data_type]
    if not columns:
        return ValidationUnit(weight_type)

    if (
        rows.sample_fraction < 1
        and not key_column
        and (options.get("key") is False or not may_have_key(engine, rows, profiled_columns))
        and has_distinct_measurements(engine, rows, feature_columns)
    ):
        return ValidationUnit(WeightType.SAMPLE if needs_weight_type else weight_type)

    sample = create_row_sample(temp_tables, rows, columns)
    inferrer = _UnitInferrer(engine, rows, sample, feature_columns)
    if needs_weight_type:
        weight_type = inferrer.infer_weight_type()
    if key_column:
        inferrer.check_key(key_column)
        validation_unit = inferrer.build_key_unit(key_column, weight_type, is_declared=True)
    elif options.get("key") is False or (needs_weight_type and weight_type is WeightType.FREQUENCY):
        validation_unit = ValidationUnit(weight_type)
    else:
        protected_columns = _list_columns_ineligible_as_key(source, options)
        validation_unit = inferrer.detect_clusters(
            [column for column in profiled_columns if column not in protected_columns], weight_type
        )
    temp_tables.drop_table(sample.table)
    return validation_unit


def _list_columns_ineligible_as_key(source: Source, options: Mapping[str, Any]) -> set[Column]:
    """Return the columns that `ordinal`, `monotone`, `special`, `by` or `guide` names, which cannot be an inferred
    key.
    """
    names = [*options.get("ordinal", ()), *options.get("monotone", ()), *options.get("special", ())]
    if "by" in options:
        names.append(options["by"])
    if options.get("guide"):
        names += options["guide"].columns
    lowercase_names = {name.lower() for name in names}
    return {column for column in source.columns if column.name.lower() in lowercase_names}


class _UnitInferrer:
    """Tests whether `rows` are pre-aggregated counts, share an entity key or have duplicates. `sample` is a sample of
    `rows`.
    """

    def __init__(
        self, engine: Engine, rows: UsableRows, sample: RowSample, features: Sequence[Column]
    ) -> None:
        self._engine, self._rows, self._sample, self._features = engine, rows, sample, features
        self._unprofiled_features = [column for column in features if column.name not in sample.profiles]
        # The features and the target, without row numbers and the like, which differ even between copies.
        self._compared_profiles = [
            profile
            for profile in sample.profiles.values()
            if profile.column == rows.target
            or (profile.column in features and not sample.is_row_identifier(profile))
        ]

    def infer_weight_type(self) -> WeightType:
        """Return FREQUENCY if the weights are integer counts of distinct rows, as after a GROUP BY, and otherwise
        SAMPLE.
        """
        rows, sample = self._rows, self._sample
        assert rows.weight
        weight_profile = sample.profiles[rows.weight.name]
        profiles = [profile for profile in sample.profiles.values() if profile != weight_profile]
        if weight_profile.has_fractions or weight_profile.maximum <= 1 or not profiles:
            return WeightType.SAMPLE
        if sample.row_count >= _MIN_ROWS_TO_DETECT_CLUSTERS and any(map(sample.is_continuous, profiles)):
            return WeightType.SAMPLE
        non_identifier_profiles = [
            profile
            for profile in profiles
            if profile.column == rows.target
            or not (sample.is_row_identifier(profile) and is_identifier(sample, profile))
        ]
        if len(non_identifier_profiles) > 1:  # otherwise the unique column is the only feature
            profiles = non_identifier_profiles
        pattern_counts = count_patterns(self._engine, rows, profiles, self._unprofiled_features)
        return WeightType.FREQUENCY if is_table_of_counts(pattern_counts, rows.target) else WeightType.SAMPLE

    def check_key(self, key: Column) -> None:
        """Raise `SqltreeError` if the declared `key` column has an unsupported type, or the same value in all sampled
        rows.
        """
        description = f"The key {key.name!r} in {self._rows.source.description}"
        if key.data_type is None:
            raise SqltreeError(f"{description} is {key.sql_type}. Cast it to text or a number.")
        profile = self._sample.profiles[key.name]
        if profile.distinct_count == 1 and profile.value_count == self._sample.row_count > 1:
            raise SqltreeError(
                f"{description} has one value, so no rows could be held out. Name a column that identifies an entity."
            )

    def build_key_unit(
        self, key: Column, weight_type: WeightType | None, is_declared: bool
    ) -> ValidationUnit:
        """Return the `ValidationUnit` that keeps the rows with equal `key` in one fold.

        Unless `is_declared` (named by the user), `key` stays a feature if it is a numeric quantity and not an
        identifier.
        """
        sample, profile = self._sample, self._sample.profiles[key.name]
        features = [
            other_profile
            for other_profile in self._compared_profiles
            if other_profile.column != self._rows.target
        ]
        identifier_names = [key.name] if is_declared or may_be_identifier(sample, profile) else []
        alias_names = find_aliases(self._engine, sample, profile, features)
        if any(column.name not in (key.name, *alias_names) for column in self._features):
            identifier_names += alias_names
        design_effect = compute_key_design_effect(
            self._engine, self._rows, key, has_frequencies=weight_type is WeightType.FREQUENCY
        )
        return ValidationUnit(
            weight_type,
            key.name,
            tuple(identifier_names),
            design_effect=round_significant(design_effect, _DESIGN_EFFECT_DIGITS),
        )

    def detect_clusters(
        self, candidate_columns: Sequence[Column], weight_type: WeightType | None
    ) -> ValidationUnit:
        """Return which rows must share a fold: those with an equal entity key, if one of `candidate_columns` is such
        a key, else duplicate rows, else none.
        """
        sample, target = self._sample, self._rows.target
        candidate_profiles = [
            sample.profiles[column.name] for column in candidate_columns if [column] != self._features
        ]
        key_profile = find_key(self._engine, sample, candidate_profiles, self._compared_profiles, target)
        if key_profile and may_be_identifier(sample, key_profile):
            return self.build_key_unit(key_profile.column, weight_type, is_declared=False)

        duplicate_counts = None if weight_type is WeightType.FREQUENCY else self._count_duplicate_rows()
        if duplicate_counts:  # an entity whose rows are all identical looks like one row to `find_key`
            for profile in candidate_profiles:
                group_size_ratio = sample.estimate_rows_per_value(profile) / duplicate_counts.rows_per_pattern
                if (
                    0.9 < group_size_ratio < 1.1
                    and is_identifier(sample, profile)
                    and not sample.is_row_identifier(profile)
                ):
                    return self.build_key_unit(profile.column, weight_type, is_declared=False)
        if key_profile:
            return self.build_key_unit(key_profile.column, weight_type, is_declared=False)
        if duplicate_counts:
            return ValidationUnit(
                weight_type,
                duplicate_columns=self._list_duplicate_columns(duplicate_counts),
                design_effect=round_significant(duplicate_counts.design_effect, _DESIGN_EFFECT_DIGITS),
            )
        return ValidationUnit(weight_type)

    def _count_duplicate_rows(self) -> PatternCounts | None:
        """Return the counts of distinct (features, target) combinations if rows are duplicated beyond chance, else
        None.
        """
        sample = self._sample
        compares_all_columns = len(self._compared_profiles) == len(sample.profiles)
        if compares_all_columns and sample.distinct_row_count > 0.99 * sample.row_count:
            return None
        if not self._compared_profiles or any(map(sample.is_continuous, self._compared_profiles)):
            return None
        pattern_counts = count_patterns(
            self._engine, self._rows, self._compared_profiles, self._unprofiled_features
        )
        return pattern_counts if has_copies(pattern_counts, self._rows.target) else None

    def _list_duplicate_columns(self, duplicate_counts: PatternCounts) -> tuple[str, ...]:
        """Return the names of the columns that identify duplicate rows: the features, and possibly the target.

        The target is included if ignoring it would remove more than half of the distinct rows counted in
        `duplicate_counts`.
        """

        def is_needed(profile: ColumnProfile) -> bool:
            return (
                profile.column != self._rows.target
                or duplicate_counts.merged_counts[profile] > duplicate_counts.pattern_count / 2
            )

        names = [profile.name for profile in self._compared_profiles if is_needed(profile)]
        return (*names, *(column.name for column in self._unprofiled_features))
