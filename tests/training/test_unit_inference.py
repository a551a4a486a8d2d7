"""`infer_validation_unit` on tables whose weights, copies and keys are known by construction."""

import numpy as np
import pandas as pd
import pytest

from sqltree import SqltreeError
from sqltree.engines.temp_tables import TempTableScope
from sqltree.sources.resolution import open_source
from sqltree.training.unit_inference import infer_validation_unit
from sqltree.training.validation_unit import ValidationUnit
from tests.support.interfaces import make_base_table, make_customer_panel

XOR = pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "y": [0, 1, 1, 0]})
GRID = pd.DataFrame(np.indices((4, 4, 4)).reshape(3, -1).T, columns=list("abc"))


@pytest.fixture
def rng():
    return np.random.default_rng(101)


def infer_unit(db, frame, target="y", features=None, **options):
    with TempTableScope(db.engine) as temp_tables, open_source(db.engine, frame) as source:
        return infer_validation_unit(temp_tables, source, options, target, features)


@pytest.mark.parametrize("target", ["y", None])
def test_only_table_of_counts_has_frequency_weights(db, rng, target):
    def infer_weight_type(frame):
        weighted = frame.assign(w=rng.integers(50, 3000, len(frame)))
        return infer_unit(db, weighted, target, weight="w").weight_type

    assert infer_weight_type(XOR) == "frequency"
    assert infer_weight_type(pd.concat([GRID.assign(y=0), GRID.assign(y=1)])) == "frequency"
    assert infer_weight_type(GRID.assign(y=rng.normal(size=64))) == "sample"
    assert infer_weight_type(GRID.assign(y=rng.integers(0, 2, 64))) == "sample"
    assert infer_weight_type(pd.DataFrame(rng.integers(0, 3, (500, 3)), columns=list("aby"))) == "sample"


def test_fractions_are_sample_weights_unless_declared(db):
    assert infer_unit(db, XOR.assign(w=99.5), weight="w").weight_type == "sample"
    assert infer_unit(db, XOR.assign(w=99.5), weight="w", weight_type="frequency").weight_type == "frequency"


def test_copies_are_found_despite_row_numbers(any_engine_db, rng):
    categories = pd.DataFrame(rng.integers(0, 3, (200, 8)), columns=list("abcdefgy"))
    copies = pd.concat([categories] * 4).assign(number=range(800))
    unit = infer_unit(any_engine_db, copies)
    assert unit.duplicate_columns == tuple("abcdefg")
    assert unit.design_effect == pytest.approx(4, abs=0.4)


def test_coincident_rows_are_independent(db, rng):
    products = rng.integers(0, 50, 2000)
    redundant = {"product": products, "price": products * 1.01, "region": rng.integers(0, 4, 2000)}
    for frame in (
        pd.concat([XOR] * 100),
        pd.concat([GRID.assign(y=GRID.sum(axis=1))] * 10),
        pd.DataFrame(redundant).assign(y=rng.integers(0, 2, 2000)),
    ):
        assert infer_unit(db, frame) == ValidationUnit()


def test_key_and_its_alias_are_found(any_engine_db):
    panel = make_customer_panel(101, 100, 5).rename(columns={"customer_id": "kunde"})
    unit = infer_unit(any_engine_db, panel.assign(name="n" + (panel.kunde * 37 % 101).astype(str)))
    assert unit == ValidationUnit(key="kunde", identifier_columns=("kunde", "name"), design_effect=5)


@pytest.mark.parametrize("target", ["y", None])
def test_key_is_found_where_features_are_noisy_or_partly_constant(db, rng, target):
    panel = make_customer_panel(102, 200, 5)
    noisy = panel.assign(**{name: panel[name] + rng.normal(0, 0.4, 1000) for name in "abcde"})
    partly_constant = panel.assign(**{name: rng.normal(size=1000) for name in "cde"})
    for frame in (noisy, partly_constant, panel.drop(columns="month")):
        assert infer_unit(db, frame, target).key == "customer_id"


def test_excluded_key_is_found_and_constant_quantity_replaces_absent_key(db):
    panel = make_customer_panel(103, 100, 5)
    assert infer_unit(db, panel, features=["a", "b", "month"]).key == "customer_id"
    assert infer_unit(db, panel.drop(columns="customer_id")) == ValidationUnit(key="a", design_effect=5)
    assert infer_unit(db, panel, key=False) == ValidationUnit()


@pytest.mark.parametrize("target", ["y", None])
def test_category_that_determines_other_columns_is_not_key(db, rng, target):
    codes, ages = rng.integers(0, 200, 2000), rng.integers(18, 80, 2000)
    frame = make_base_table(104, 2000).assign(
        code=codes, city=(codes * 7 % 41).astype(str), age=ages, born=2020 - ages
    )
    frame["y"] = (rng.random(2000) < rng.random(200)[codes]).astype(int)
    assert infer_unit(db, frame, target) == ValidationUnit()
    assert infer_unit(db, frame[["age", "born", "y"]], target) == ValidationUnit()


def test_large_source_is_sampled(any_engine_db):
    panel = make_customer_panel(105, 5000, 3).assign(a=np.random.default_rng(105).normal(size=15_000))
    assert infer_unit(any_engine_db, panel).key == "customer_id"
    with any_engine_db.trace() as statements:
        assert infer_unit(any_engine_db, make_base_table(105, 15_000)) == ValidationUnit()
    assert not any("unit_sample" in statement for statement in statements)


def test_declared_key_with_one_value_is_rejected(db):
    with pytest.raises(SqltreeError, match="'k' in the data frame has one value"):
        infer_unit(db, XOR.assign(k=1), key="k")
