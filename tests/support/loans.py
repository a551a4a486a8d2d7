"""A synthetic DuckDB table `loans`, and a snapshot of its database for tests that it is left unchanged."""

LOANS_QUERY = """
    SELECT (hash(i) % 50)::INTEGER AS income, ['web', 'shop', NULL][1 + i % 3] AS channel,
           income + hash(i, 1) % 20 + 9 * (i % 3) > 45 AS status,
           1 - i % 5 AS signed, NULL::VARCHAR AS blank
    FROM range({row_count}) AS numbers(i)
"""
LOAN_FEATURES = ["income", "channel"]


def create_loans_table(connection, row_count=400):
    """Create the table `loans` with the target `status`, and the empty table `nothing` with the same columns."""
    connection.execute(f"CREATE TABLE loans AS {LOANS_QUERY.format(row_count=row_count)}")
    connection.execute("CREATE TABLE nothing AS FROM loans LIMIT 0")


def snapshot_database(connection):
    """Return the tables, views, types, attached databases and settings, and a checksum of `loans`."""
    queries = [
        "SELECT database_name, table_name, sql FROM duckdb_tables()",
        "SELECT database_name, view_name FROM duckdb_views() WHERE NOT internal",
        "SELECT type_name FROM duckdb_types() WHERE NOT internal",
        "SELECT database_name FROM duckdb_databases()",
        "SELECT name, value FROM duckdb_settings()",
        "SELECT count(*), sum(hash(loans)) FROM loans",
    ]
    return [connection.sql(f"{query} ORDER BY ALL").fetchall() for query in queries]
