"""Boosting with each objective against LightGBM with the same one, on French motor policies (freMTPL2)."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

from benchmarks.harness import (
    BenchmarkOptions,
    TableRow,
    connect_duckdb,
    format_ratio,
    print_table,
    time_call,
)

_FEATURES = ["VehPower", "VehAge", "DrivAge", "BonusMalus", "VehBrand", "VehGas", "Area", "Density", "Region"]
_HEADER = (
    "Target",
    "Objective",
    "Test loss",
    "LightGBM",
    "Ratio",
    "Predicted / observed, training",
    "Test",
    "LightGBM, test",
    "Lowest prediction",
    "Time against LightGBM",
)


class _Case(NamedTuple):
    """A target column, the rows that have it, and the options of sqltree and of LightGBM."""

    target: str
    row_filter: str
    options: dict[str, Any]
    peer_options: dict[str, Any]


_CASES = {
    "poisson": _Case("claims", "claims >= 0", {"exposure": "Exposure"}, {}),
    "tweedie": _Case("amount", "amount >= 0", {"exposure": "Exposure"}, {"tweedie_variance_power": 1.5}),
    "gamma": _Case("amount", "amount > 0", {}, {}),
    "quantile": _Case("amount", "amount > 0", {"quantile": 0.9}, {"alpha": 0.9}),
    "absolute_error": _Case("amount", "amount > 0", {}, {"objective": "l1"}),
}


def benchmark_objectives(options: BenchmarkOptions) -> None:
    """Compare each objective, or those that `--only` names. `--reference` is the directory of the two freMTPL2 files."""
    if options.reference_directory is None:
        raise click.UsageError(
            "--reference must name the directory of freMTPL2freq.parquet and freMTPL2sev.parquet."
        )
    for row_count in options.row_counts or (None,):
        policies = _load_policies(options.reference_directory, row_count)
        title = f"Boosting on {len(policies):,} policies of freMTPL2, a fifth of them for testing"
        print_table(title, _HEADER, _compare_objectives(policies, options))


def _load_policies(directory: Path, row_count: int | None) -> Any:
    """Return a data frame of at most `row_count` policies, each with its number and total amount of claims."""
    with connect_duckdb() as connection:
        policies = connection.execute(
            f"""SELECT {", ".join(_FEATURES)}, Exposure, ClaimNb AS claims, coalesce(amount, 0) AS amount,
                hash(IDpol) % 5 = 0 AS is_test
            FROM read_parquet(?) LEFT JOIN (
                SELECT IDpol, round(sum(ClaimAmount), 2) AS amount FROM read_parquet(?) GROUP BY IDpol
            ) USING (IDpol) ORDER BY hash(IDpol) LIMIT ?""",
            [str(directory / "freMTPL2freq.parquet"), str(directory / "freMTPL2sev.parquet"), row_count],
        ).df()
    return policies.astype(dict.fromkeys(("VehBrand", "VehGas", "Area", "Region"), "category"))


def _compare_objectives(policies: Any, options: BenchmarkOptions) -> Iterator[TableRow]:
    for objective, case in _CASES.items():
        if options.includes_contender(objective):
            rows = policies.query(case.row_filter)
            yield _compare_objective(objective, case, rows[~rows.is_test], rows[rows.is_test])


def _compare_objective(objective: str, case: _Case, training_rows: Any, test_rows: Any) -> TableRow:
    import sqltree

    def get_exposure(rows: Any) -> Any:
        return rows["Exposure"] if "exposure" in case.options else 1 + 0 * rows["Exposure"]

    def format_balance(rates: Any, rows: Any) -> str:
        is_mean = objective not in ("quantile", "absolute_error")
        return f"{(rates * get_exposure(rows)).sum() / rows[case.target].sum():.3f}" if is_mean else ""

    with sqltree.connect() as db:
        seconds, model = time_call(
            lambda: db.train(
                training_rows,
                case.target,
                algorithm="boosting",
                features=_FEATURES,
                objective=objective,
                **case.options,
            )
        )
        training_rates, test_rates = (
            db.predict(model, rows).df()["prediction"].to_numpy() for rows in (training_rows, test_rows)
        )
    training_exposure, test_exposure = get_exposure(training_rows), get_exposure(test_rows)
    peer_seconds, peer = time_call(
        lambda: _fit_lightgbm(
            {"objective": objective, **case.peer_options},
            training_rows[_FEATURES],
            training_rows[case.target] / training_exposure,
            training_exposure,
        )
    )
    peer_rates = peer.predict(test_rows[_FEATURES])
    loss, peer_loss = (
        _compute_loss(objective, test_rows[case.target] / test_exposure, rates, test_exposure)
        for rates in (test_rates, peer_rates)
    )
    return (
        case.target,
        objective,
        f"{loss:.5g}",
        f"{peer_loss:.5g}",
        f"{loss / peer_loss:.4f}",
        format_balance(training_rates, training_rows),
        format_balance(test_rates, test_rows),
        format_balance(peer_rates, test_rows),
        f"{test_rates.min():.3g}",
        format_ratio(seconds, peer_seconds),
    )


def _fit_lightgbm(parameters: dict[str, Any], features: Any, rates: Any, exposure: Any) -> Any:
    """Fit LightGBM with up to 1,000 rounds, stopping early on a tenth of the rows, which improves on its defaults."""
    import lightgbm

    rows = lightgbm.Dataset(features, rates, weight=exposure, free_raw_data=False)
    validation_count = len(features) // 10
    return lightgbm.train(
        {**parameters, "verbose": -1, "early_stopping_round": 10},
        rows.subset(list(range(validation_count, len(features)))),
        num_boost_round=1000,
        valid_sets=[rows.subset(list(range(validation_count)))],
    )


def _compute_loss(objective: str, actual: Any, predicted: Any, exposure: Any) -> float:
    """Return scikit-learn's loss for `objective`, weighted by `exposure`."""
    from sklearn import metrics

    if objective == "quantile":
        return float(
            metrics.mean_pinball_loss(actual, predicted, alpha=_CASES[objective].options["quantile"])
        )
    if objective == "absolute_error":
        return float(metrics.mean_absolute_error(actual, predicted))
    power = {"poisson": 1, "tweedie": 1.5, "gamma": 2}[objective]
    return float(metrics.mean_tweedie_deviance(actual, predicted, sample_weight=exposure, power=power))
