"""Reuse of an in-memory session by successive tests, since starting DuckDB costs more than most statements."""

import re
from contextlib import contextmanager

import sqltree

# A query, or a statement with which sqltree creates and removes its own temporary state.
_STATELESS_STATEMENT = re.compile(
    r"\s*(SELECT|WITH|FROM|CREATE TEMPORARY TABLE sqltree_|DROP TABLE|BEGIN$|COMMIT$|ROLLBACK$)"
)


class SessionPool:
    """Holds the session of the previous test, if that test left it as it was opened."""

    def __init__(self):
        self._idle_session = None

    @contextmanager
    def open_session(self):
        session, self._idle_session = self._idle_session or sqltree.connect(), None
        with session.engine.trace_statements() as statements:
            yield session
        if _is_unchanged(session, statements):
            self._idle_session = session
        else:
            session.close()


def _is_unchanged(session, statements):
    """Return whether `statements` left no setting, transaction, relation or other object in `session`."""
    if not all(map(_STATELESS_STATEMENT.match, statements)):
        return False
    if statements.count("BEGIN") != statements.count("COMMIT") + statements.count("ROLLBACK"):
        return False
    with session.engine.lock_connection():  # drops the relations of the results that were garbage-collected
        return not session.engine.list_relations()
