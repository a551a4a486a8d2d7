"""Database connections. An engine executes SQL text and manages transactions, settings and temporary tables.

Start with `Engine` in `base.py`. The SQL that differs between databases is in `sqltree.sql.dialects`.
"""
