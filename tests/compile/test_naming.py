from sqltree.compile.naming import assign_output_names, deduplicate_name, find_unused_prefix
from sqltree.sql.dialects import get_dialect


def test_duplicate_names_get_increasing_suffixes_ignoring_case():
    used_names = set()
    assert [deduplicate_name(name, used_names) for name in ("a", "A", "a")] == ["a", "A_1", "a_2"]


def test_prefix_is_extended_until_no_name_starts_with_it():
    assert find_unused_prefix(["x"]) == "sqltree_"
    assert find_unused_prefix(["SQLTREE_leaf", "sqltree__leaf"]) == "sqltree___"


def test_truncated_output_names_stay_unique():
    long_name = "x" * 70
    columns = assign_output_names(
        [], [(f"{long_name}a", "1"), (f"{long_name}b", "2")], get_dialect("postgres")
    )
    assert columns == {f'"{"x" * 59}"': "1", f'"{"x" * 59}_1"': "2"}
