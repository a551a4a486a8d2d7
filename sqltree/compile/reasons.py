"""The ranking of a row's feature contributions, for the columns `reason_<rank>` of `explain`."""

from collections.abc import Mapping

from sqlglot import exp

from sqltree.compile.missing_values import make_null_text
from sqltree.compile.scoring_plan import Projection
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType, Feature
from sqltree.sql.builders import (
    make_choice,
    make_column,
    make_double,
    make_function_call,
    make_greatest,
    make_integer,
    make_literal,
)
from sqltree.sql.expressions import combine_terms, make_case

# A reason must contribute at least this fraction of the largest absolute contribution in its row.
_MIN_RELATIVE_CONTRIBUTION = 0.05


def rank_features(model: ModelData, contributions: Mapping[Feature, float]) -> list[str]:
    """Return the names of the features with a material positive contribution, largest first.

    Regression uses absolute values.
    """
    if model.target.is_regression:
        contributions = {feature: abs(contribution) for feature, contribution in contributions.items()}
    max_magnitude = max(map(abs, contributions.values()), default=0.0)
    min_contribution = max(_compute_zero_tolerance(model), _MIN_RELATIVE_CONTRIBUTION * max_magnitude)
    sorted_contributions = sorted(
        contributions.items(), key=lambda feature_and_contribution: -feature_and_contribution[1]
    )
    return [feature.name for feature, contribution in sorted_contributions if contribution > min_contribution]


def compile_top_feature_columns(
    model: ModelData, contribution_columns: Mapping[Feature, str], reason_count: int, prefix: str
) -> tuple[list[Projection], Projection]:
    """Compile the SQL that names each row's `reason_count` features with the largest contributions.

    Return the projections that compute the ranking, in columns that start with `prefix`, and the expressions of the
    output columns `reason_1`, `reason_2`, and so on.
    """
    cutoff_column = f"{prefix}min_contribution"
    relative_cutoffs = [
        combine_terms(
            exp.Mul, [make_double(_MIN_RELATIVE_CONTRIBUTION), make_function_call("ABS", make_column(name))]
        )
        for name in contribution_columns.values()
    ]
    cutoff = make_greatest([make_double(_compute_zero_tolerance(model)), *relative_cutoffs])
    projections: list[Projection] = [{cutoff_column: cutoff}]
    outputs: Projection = {}
    position_columns: list[str] = []  # for each rank so far, the 1-based position of its feature

    def compile_candidates() -> list[exp.Expr]:
        """Return each feature's contribution (its magnitude for regression), or 0 if it is already ranked."""
        candidate_contributions = []
        for feature_position, column_name in enumerate(contribution_columns.values(), 1):
            contribution = make_column(column_name)
            if model.target.is_regression:
                contribution = make_function_call("ABS", contribution)
            ranked_feature_arms = [
                (
                    exp.EQ(
                        this=make_column(earlier_position_column), expression=make_integer(feature_position)
                    ),
                    make_double(0),
                )
                for earlier_position_column in position_columns
            ]
            candidate_contributions.append(make_case(ranked_feature_arms, contribution))
        return candidate_contributions

    for rank in range(1, reason_count + 1):
        if rank > len(contribution_columns):
            outputs[f"reason_{rank}"] = make_null_text()
            continue
        max_contribution_column, position_column = f"{prefix}max_{rank}", f"{prefix}argmax_{rank}"
        argmax_arms: list[tuple[exp.Expr, exp.Expr]] = [
            (
                exp.LTE(this=make_column(max_contribution_column), expression=make_column(cutoff_column)),
                exp.Null(),
            )
        ]
        argmax_arms += [
            (
                exp.EQ(this=candidate_contribution, expression=make_column(max_contribution_column)),
                make_integer(feature_position),
            )
            for feature_position, candidate_contribution in enumerate(compile_candidates(), 1)
        ]
        projections.append({max_contribution_column: make_greatest(compile_candidates())})
        projections.append({position_column: make_case(argmax_arms, None)})
        position_columns.append(position_column)
        # The trailing NULL stops make_choice from folding a list of one feature into a constant.
        feature_names = [
            *(make_literal(feature.name, DataType.TEXT) for feature in contribution_columns),
            make_null_text(),
        ]
        outputs[f"reason_{rank}"] = make_choice(feature_names, make_column(position_column))
    return projections, outputs


def _compute_zero_tolerance(model: ModelData) -> float:
    """Return the size up to which a contribution is treated as floating-point rounding error."""
    return 1e-12 * (abs(model.root.value) if model.target.is_regression else 1.0)
