"""Writing tables and views in PostgreSQL, where a replacement is a new relation that must be given the old grants."""

from collections.abc import Sequence

from sqltree.engines.temp_tables import make_unique_name
from sqltree.engines.writers.base import (
    Destination,
    RelationWriter,
    make_input_error,
    make_unknown_inputs_error,
)
from sqltree.errors import SqltreeError

_RELATION_TYPE_QUERY = """
SELECT CASE
  WHEN relkind = 'p' OR relhassubclass THEN 'PARTITIONED TABLE'
  WHEN oid IN (SELECT inhrelid FROM pg_catalog.pg_inherits) THEN 'PARTITION'
  WHEN relkind = 'r' THEN 'TABLE' WHEN relkind = 'v' THEN 'VIEW' WHEN relkind = 'm' THEN 'MATERIALIZED VIEW'
  WHEN relkind = 'f' THEN 'FOREIGN TABLE' ELSE 'DATABASE OBJECT' END
FROM pg_catalog.pg_class WHERE oid = {old}"""

_DEPENDENCY_QUERY = """
WITH RECURSIVE inputs (oid) AS (
  SELECT CAST({view} AS oid)
  UNION SELECT refobjid FROM inputs
  JOIN pg_catalog.pg_class AS input_view ON input_view.oid = inputs.oid AND relkind = 'v'
  JOIN pg_catalog.pg_rewrite AS view_rule ON ev_class = inputs.oid
  JOIN pg_catalog.pg_depend ON objid = view_rule.oid AND classid = 'pg_rewrite'::regclass
    AND refclassid = 'pg_class'::regclass
)
SELECT count(*) > 0 FROM inputs WHERE oid = {old}"""

_SCAN_COUNT_QUERY = """
SELECT sum(pg_stat_get_xact_numscans(oid)) FROM pg_catalog.pg_class
WHERE oid = {old} OR oid IN (SELECT indexrelid FROM pg_catalog.pg_index WHERE indrelid = {old})"""

# Each row is a statement that gives the relation `new`, once it is called `name`, an access rule of `old`. The first
# step revokes what ALTER DEFAULT PRIVILEGES granted.
_ACCESS_STATEMENTS_QUERY = """
WITH old_relation AS (SELECT * FROM pg_catalog.pg_class WHERE oid = {old}),
new_relation AS (SELECT * FROM pg_catalog.pg_class WHERE oid = {new}),
roles AS (SELECT oid, quote_ident(rolname) AS role_sql FROM pg_catalog.pg_roles UNION ALL SELECT 0, 'PUBLIC'),
acls AS (
  SELECT relacl AS acl, '' AS column_sql FROM old_relation
  UNION ALL SELECT attacl, format('(%I)', attname) FROM pg_catalog.pg_attribute
  WHERE attrelid = {old} AND attname IN (SELECT attname FROM pg_catalog.pg_attribute WHERE attrelid = {new})
)
SELECT 1 AS step, format('REVOKE ALL ON %s FROM %s', {name}, role_sql)
FROM new_relation, aclexplode(relacl), roles WHERE roles.oid = grantee AND grantee <> relowner
UNION SELECT 2, format('ALTER TABLE %s OWNER TO %s', {name}, role_sql)
FROM old_relation JOIN roles ON roles.oid = relowner WHERE relowner <> (SELECT relowner FROM new_relation)
UNION SELECT 3, format('GRANT %s %s ON %s TO %s %s', privilege_type, column_sql, {name}, role_sql,
  CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
FROM acls, aclexplode(acl), roles WHERE roles.oid = grantee
UNION SELECT 4, format('ALTER TABLE %s SET (%s)', {name}, unnest(reloptions)) FROM old_relation
UNION SELECT 5, format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', {name}) FROM old_relation WHERE relrowsecurity
UNION SELECT 5, format('ALTER TABLE %s FORCE ROW LEVEL SECURITY', {name}) FROM old_relation WHERE relforcerowsecurity
UNION SELECT 6, format('CREATE POLICY %I ON %s AS %s FOR %s TO %s %s %s', polname, {name},
  CASE WHEN polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END,
  CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE' ELSE 'ALL' END,
  (SELECT string_agg(role_sql, ', ') FROM roles WHERE roles.oid = ANY (polroles)),
  'USING (' || pg_get_expr(polqual, polrelid) || ')', 'WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')')
FROM pg_catalog.pg_policy WHERE polrelid = {old}
ORDER BY step ASC"""


class PostgresWriter(RelationWriter):
    """Builds a replacement under another name, then drops the old relation and renames the new one atomically.

    The owner, grants, row-level security policies and options such as security_invoker are copied.
    """

    def _qualify_name(self, name_parts: Sequence[str]) -> list[str]:
        if len(name_parts) > 1:
            return list(name_parts)
        [(schema,)] = self._engine.fetch_all("SELECT current_schema()")
        if schema is None:
            raise SqltreeError(
                f"The search_path has no schema in which to create {name_parts[0]!r}. Name one."
            )
        return [schema, *name_parts]

    def _find_relation_type(self, destination: Destination) -> str | None:
        type_rows = self._engine.fetch_all(_RELATION_TYPE_QUERY.format(old=self._compile_oid(destination)))
        return type_rows[0][0] if type_rows else None

    def _replace_relation(self, destination: Destination, query: str) -> None:
        engine, relation_type, name = self._engine, destination.relation_type, self._quote_name(destination)
        if self._has_dependency(query, destination):
            raise make_input_error(destination.name)
        # A function's reads are not recorded as dependencies, so the scans that the query performs are counted too.
        if engine.fetch_all("SHOW track_counts") != [("on",)]:
            raise make_unknown_inputs_error("the setting track_counts is off")
        old_oid_sql = self._compile_oid(destination)
        scan_count_query = _SCAN_COUNT_QUERY.format(old=old_oid_sql)
        previous_scan_count = engine.fetch_all(scan_count_query)
        with self._stage_relation(destination, query) as staged:
            if engine.fetch_all(scan_count_query) != previous_scan_count:
                raise make_input_error(destination.name)
            access_rows = engine.fetch_all(
                _ACCESS_STATEMENTS_QUERY.format(
                    old=old_oid_sql, new=self._compile_oid(staged), name=engine.dialect.quote_string(name)
                )
            )
            engine.execute_in_transaction(
                [
                    f"DROP {relation_type} {name}",
                    f"ALTER {relation_type} {self._quote_name(staged)} "
                    f"RENAME TO {engine.dialect.quote_identifier(destination.parts[-1])}",
                    *(statement for _, statement in access_rows),
                ]
            )

    def _has_dependency(self, query: str, destination: Destination) -> bool:
        """Return whether `query` refers to `destination`, directly or through views."""
        view = Destination("VIEW", "", ["pg_temp", make_unique_name("inputs")])
        with self._stage_relation(view, query) as staged_view:
            [(has_dependency,)] = self._engine.fetch_all(
                _DEPENDENCY_QUERY.format(
                    view=self._compile_oid(staged_view), old=self._compile_oid(destination)
                )
            )
            self._engine.fetch_all(f"DROP VIEW {self._quote_name(staged_view)}")
        return bool(has_dependency)

    def _compile_oid(self, destination: Destination) -> str:
        """Return SQL for the object identifier of `destination`, which is NULL if it does not exist."""
        return f"to_regclass({self._engine.dialect.quote_string(self._quote_name(destination))})"
