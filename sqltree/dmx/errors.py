"""Exceptions for syntax errors in a script."""

from sqltree.errors import EngineError, SqltreeError


class ScriptSyntaxError(SqltreeError):
    """A syntax error whose message already gives its line and column in the script."""


class EngineSyntaxError(ScriptSyntaxError, EngineError):
    """A syntax error found by the database's parser. `sql` is the rewritten statement that it rejected."""
