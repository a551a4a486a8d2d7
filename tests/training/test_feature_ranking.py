"""`rank_features` in Python, SQL and the command line."""

import io

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.metrics import roc_auc_score

import sqltree
from sqltree.cli import main


@pytest.fixture(scope="module")
def loans():
    rng = np.random.default_rng(2102)
    frame = pd.DataFrame({"loan_id": range(2000), "income": rng.normal(size=2000).round(2)})
    frame["region"] = rng.choice(["it's", "north", "south", None], 2000)
    frame["town"] = rng.integers(80, size=2000).astype(str)
    frame["amount"] = 0.4 * (frame.region == "north") - frame.income + rng.logistic(size=2000)
    frame["status"] = np.where(frame.amount > 1.5, "bad", "good")
    frame["recovered"] = np.where((frame.status == "bad") & (frame.loan_id % 25 > 0), 1.5, None).astype(float)
    return frame


def compute_information_value(groups, is_positive):
    shares = pd.crosstab(groups, is_positive, normalize="columns")
    return ((shares[True] - shares[False]) * np.log(shares[True] / shares[False])).sum()


def test_scores_match_direct_computation(any_engine_db, loans):
    ranking = any_engine_db.rank_features(loans.drop(columns="amount"), "status").set_index("feature")
    assert ranking.index.tolist() == ["recovered", "income", "region", "town", "loan_id"]
    assert ranking.leak.tolist()[:4] == [True, False, False, False]
    assert ranking.information_value["town"] > ranking.information_value["region"]  # by chance
    assert ranking.left_out.notna().tolist() == [False] * 4 + [True]
    regions, is_bad = loans.region.fillna("NULL"), loans.status == "bad"
    assert ranking.loc["region", ["information_value", "auc", "null_rate"]].tolist() == pytest.approx(
        [
            compute_information_value(regions, is_bad),
            roc_auc_score(is_bad, is_bad.groupby(regions).transform("mean")),
            loans.region.isna().mean(),
        ]
    )


def test_monotonic_bins_count_the_rows_that_their_conditions_select(db, loans):
    frame = loans[["income", "status"]].copy()
    frame.loc[:99, "income"], frame.loc[100:199, "income"] = None, -9
    options = {"by_bin": True, "bins": 40, "special": {"income": [-9]}}
    bins = db.rank_features(frame, "status", monotone=True, **options)
    assert bins.condition.tolist()[-2:] == ["income = -9", "income IS NULL"]
    assert 4 < len(bins) < 30 and (np.diff(bins.weight_of_evidence[:-2]) < 0).all()
    for row in bins[:-1].itertuples():
        selected = frame.dropna().query(row.condition.replace("<>", "!=").replace(" = ", " == "))
        assert (len(selected), (selected.status == "bad").sum()) == (row.rows, row.positives)
    opposite = db.rank_features(frame, "status", monotone={"income": -1}, label="good", **options)
    assert len(opposite) == 3


def test_several_classes_average_each_class_against_the_rest(db, loans):
    frame = loans[["region"]].assign(
        grade=pd.cut(loans.amount, [-99, 0, 2, 99], labels=list("abc")).astype(str)
    )
    values = {
        grade: compute_information_value(frame.region.fillna(""), frame.grade == grade) for grade in "abc"
    }
    assert db.rank_features(frame, "grade").information_value[0] == pytest.approx(
        frame.grade.map(values).mean()
    )
    assert db.rank_features(frame, "grade", label="b").information_value[0] == pytest.approx(values["b"])


def test_weighted_numeric_target_gets_explained_variance_and_means(db, loans):
    frame = loans[["region", "amount"]].assign(weight=0.001 * (1 + loans.loan_id % 3))
    repeated = frame.loc[frame.index.repeat(1 + loans.loan_id % 3)]
    groups = repeated.groupby("region", dropna=False).amount
    bins = db.rank_features(frame, "amount", weight="weight", by_bin=True)
    assert bins["mean"].tolist() == pytest.approx(groups.mean().tolist())
    assert bins.rows.tolist() == pytest.approx((0.001 * groups.size()).tolist())
    r_squared = db.rank_features(frame, "amount", weight="weight").r_squared[0]
    assert r_squared == pytest.approx(groups.transform("mean").var() / repeated.amount.var())


def test_sql_and_command_line_give_the_same_rows(db, workdir):
    expected = db.rank_features("examples/penguins.csv", "sex", bins=4, monotone=True)
    from_sql = db.sql(
        "SELECT * FROM sqltree.rank_features('examples/penguins.csv', 'sex', bins = 4, monotone = TRUE)"
    )
    arguments = ["rank-features", "examples/penguins.csv", "--target", "sex", "--bins", "4", "--monotone"]
    for actual in (from_sql.df(), pd.read_csv(io.StringIO(CliRunner().invoke(main, arguments).stdout))):
        assert actual.feature.tolist() == expected.feature.tolist()
        assert actual.auc.tolist() == pytest.approx(expected.auc.tolist(), nan_ok=True)


@pytest.mark.parametrize(
    ("target_sql", "options", "message"),
    [
        ("'a'", {}, "only one value"),
        ("i % 3", {"monotone": {"x": 1}}, "refers to one class"),
        ("i % 2", {"bins": 1}, "bins"),
        ("i % 2", {"max_depth": 1}, "max_depth"),
    ],
)
def test_invalid_input_is_named(db, target_sql, options, message):
    with pytest.raises(sqltree.SqltreeError, match=message):
        db.rank_features(f"SELECT i % 5 AS x, {target_sql} AS y FROM range(20) t(i)", "y", **options)
