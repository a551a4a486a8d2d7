"""Splitting scripts into statements."""

import pytest

from sqltree.dmx.parsing.tokenizer import is_script_complete
from sqltree.sql.dialects import EMBEDDED_DIALECT


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("SELECT 1", False),
        ("SELECT 1; -- c", True),
        ("SELECT ';", False),
        ("SELECT [it's];", True),
        ("1; /*", False),
    ],
)
def test_script_is_complete_after_semicolon(text, expected):
    assert is_script_complete(text, EMBEDDED_DIALECT) is expected
