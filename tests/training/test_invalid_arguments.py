"""An invalid argument to `train` raises a SqltreeError that names it, and leaves no temporary tables."""

import pytest

from sqltree import SqltreeError


@pytest.mark.parametrize(
    ("source", "target", "options", "message"),
    [
        ("lons", "status", {}, "'lons'.*Did you mean 'loans'"),
        ("loans", "statos", {}, "'statos'.*Did you mean 'status'"),
        ("loans", "status", {"exclude": ["incom"]}, "'incom'.*Did you mean 'income'"),
        ("loans", "status", {"features": ["incom"]}, "'incom'.*Did you mean 'income'"),
        ("loans", "status", {"weight": "det"}, "'det'.*Did you mean 'debt'"),
        ("loans", "status", {"weight": "debt"}, "(?=.*'debt')(?=.*(negative|-1))"),
        ("loans", "status", {"max_dept": 2}, "'max_dept'.*Did you mean 'max_depth'"),
        ("loans", "status", {"max_depth": -1}, "max_depth.*-1"),
        ("loans", "status", {"algorithm": "c4.5"}, "Did you mean 'c45'"),
        ("loans", "blank", {}, "(?=.*'blank')(?=.*NULL)"),
        ("no_loans", "status", {}, "(?=.*'no_loans')(?=.*(empty|no rows))"),
    ],
)
def test_invalid_argument_is_named_in_error(db, source, target, options, message):
    db.engine.fetch_all(
        "CREATE TABLE loans AS SELECT *, NULL::TEXT AS blank "
        "FROM (VALUES (10, 1, 'bad'), (20, -1, 'good')) v(income, debt, status)"
    )
    db.engine.fetch_all("CREATE TABLE no_loans AS FROM loans LIMIT 0")
    before = db.engine.list_relations()
    with pytest.raises(SqltreeError, match=message):
        db.train(source, target, **options)
    assert db.engine.list_relations() == before
