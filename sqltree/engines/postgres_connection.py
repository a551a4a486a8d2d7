"""Opening a psycopg connection, cancelling its statement, and translating its errors."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from sqltree.errors import EngineError, SqltreeError

_REMEDIES_BY_SQLSTATE = {
    "22021": "Decode that column in a query, as in convert_from(convert_to(name, 'SQL_ASCII'), 'LATIN1').",
    "22P05": "Leave that text out, or use a database whose encoding is UTF8.",
    "42501": (
        "Ask for the privilege. sqltree needs SELECT on the source and TEMPORARY on the database. Saved models need "
        "USAGE on the schema sqltree_catalog and SELECT on its tables, and the first needs CREATE on the database."
    ),
    "25006": (
        "Writes need a primary server and a session without read_only=True. Training, splitting and data frames use "
        "temporary tables, which a standby or your own read-only transaction cannot create."
    ),
    "25P02": "Roll the transaction back first.",
    "53100": "Free some space on the server's disk, or train on fewer rows or columns.",
    "53400": "Raise that limit, or train on fewer rows or columns.",
    "54000": "Select fewer columns, or narrower types.",
}
_CONCURRENT_SAVE_REMEDY = "Another connection saved to the catalog after this transaction began. Try again."


def open_connection(url: str) -> psycopg.Connection[Any]:
    """Return an autocommit connection to the postgresql:// `url`.

    If `url` is malformed or the connection fails, raise a SqltreeError whose message omits the password.
    """
    # Errors are raised outside the except blocks, and so are not chained: libpq quotes parts of the URL.
    try:
        connection_parameters = conninfo_to_dict(url)
    except psycopg.Error, UnicodeError:
        connection_parameters = None
    # With an unescaped @ or /, part of the password is parsed as the host, the port or the database.
    if connection_parameters is None or any(
        "@" in str(connection_parameters.get(parameter_name)) for parameter_name in ("host", "port", "dbname")
    ):
        raise SqltreeError(
            "Cannot read the PostgreSQL URL. Write postgresql://user:password@host:5432/database, "
            "with any @, /, % or space in the password percent-encoded."
        )
    try:
        # It sets no application_name, which PgBouncer would pass on to the clients that have none.
        return psycopg.connect(url, autocommit=True, client_encoding="UTF8")
    except psycopg.Error as error:
        failure_reason = str(error).splitlines()[0].removeprefix("connection failed: ")
    raise SqltreeError(
        f"Cannot connect to PostgreSQL: {failure_reason}. Check the host, database, user and password."
    )


@contextmanager
def translate_errors(connection: psycopg.Connection[Any], sql: str) -> Iterator[None]:
    """Re-raise psycopg's exceptions as an `EngineError` for the statement `sql`, with a remedy where one is known."""
    try:
        yield
    except UnicodeEncodeError as error:
        character = error.object[error.start]
        raise EngineError(f"The encoding {error.encoding} has no {character!r}.", sql) from error
    except psycopg.Error as error:
        error_message = (error.diag.message_primary or str(error)).splitlines()[0].rstrip(".")
        remedy_text = _REMEDIES_BY_SQLSTATE.get(error.sqlstate or "") or error.diag.message_hint or ""
        if isinstance(error, psycopg.errors.UniqueViolation) and error.diag.schema_name == "sqltree_catalog":
            remedy_text = _CONCURRENT_SAVE_REMEDY
        if connection.closed:
            error_message = f"The connection to PostgreSQL is closed ({error_message})"
            remedy_text = "Connect again. The server drops temporary tables by itself."
        raise EngineError(f"{error_message}. {remedy_text}".strip(), sql) from error


@contextmanager
def cancel_on_interrupt(connection: psycopg.Connection[Any]) -> Iterator[None]:
    """On Ctrl-C, cancel a statement that is still active and discard its results.

    psycopg misses an interrupt just after a statement is sent, and the unread result blocks the connection.
    """
    try:
        yield
    except KeyboardInterrupt:
        if connection.info.transaction_status == TransactionStatus.ACTIVE:
            with suppress(psycopg.Error):
                connection.cancel_safe()
                while connection.pgconn.get_result():
                    pass
        raise


@contextmanager
def open_savepoint(connection: psycopg.Connection[Any], read_only: bool) -> Iterator[None]:
    """Run the `with` block in a savepoint, so that an error or Ctrl-C does not abort the open transaction.

    With `read_only`, the server refuses every write in the block, except to rows of temporary tables.
    """
    access_mode_sql = "; SET TRANSACTION READ ONLY" if read_only else ""
    connection.execute(f"SAVEPOINT sqltree{access_mode_sql}", prepare=False)
    try:
        yield
    except BaseException:
        with suppress(psycopg.Error):
            connection.execute("ROLLBACK TO sqltree; RELEASE sqltree", prepare=False)
        raise
    connection.execute("RELEASE sqltree", prepare=False)
