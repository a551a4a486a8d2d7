"""The lock that keeps a PostgreSQL query from mixing two versions of a model.

The planner reads each function's body when it inlines that call, so an activation that commits between two calls would
give one query both versions. Each public function therefore first calls `GATE_FUNCTION`, which the planner evaluates
and which takes a shared advisory lock. An activation takes the same lock exclusively while it commits.

A transaction keeps the shared lock after planning, so the activation cannot wait for it indefinitely. The lock's key
has the time slot in which the statement began. The activation first locks the next slots, which holds back new
statements, and then waits briefly for the current ones, whose statements have been planned if that wait times out.
"""

from sqltree.catalog.schema import CATALOG_SCHEMA

GATE_FUNCTION = f"{CATALOG_SCHEMA}.await_activation"

_SLOTS_PER_SECOND = 2
_SLOT_COUNT = 32  # slot numbers repeat, which bounds the locks of one transaction
_TIMEOUT_SECONDS = 1  # two slots


def _build_slot(timestamp_sql: str) -> str:
    return (
        f"CAST(floor(extract(epoch FROM {timestamp_sql}) * {_SLOTS_PER_SECOND}) % {_SLOT_COUNT} AS INTEGER)"
    )


GATE_DDL = (
    # Opening any relation makes the session process pending invalidations, and so read the new function bodies.
    f"""CREATE FUNCTION {GATE_FUNCTION}(model TEXT) RETURNS BOOLEAN LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(hashtext(model), {_build_slot("statement_timestamp()")});
    RETURN pg_relation_size('pg_catalog.pg_am') IS NOT NULL;
END $$""",
    # It polls, since a blocking wait could make the deadlock detector cancel a scoring query.
    f"""CREATE FUNCTION {CATALOG_SCHEMA}.await_planning() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    current_slot INTEGER := {_build_slot("clock_timestamp()")} + {_SLOT_COUNT};
    deadline TIMESTAMPTZ := clock_timestamp() + INTERVAL '{_TIMEOUT_SECONDS} second';
BEGIN
    FOR slot IN REVERSE current_slot + 4 .. current_slot - 1 LOOP
        LOOP
            EXIT WHEN pg_try_advisory_xact_lock(hashtext(NEW.name), slot % {_SLOT_COUNT}) OR clock_timestamp() > deadline;
            PERFORM pg_sleep(0.002);
        END LOOP;
    END LOOP;
    RETURN NULL;
END $$""",
    # Deferred, so that an activation in a long transaction holds back no query until the commit.
    f"CREATE CONSTRAINT TRIGGER await_planning AFTER INSERT ON {CATALOG_SCHEMA}.history INITIALLY DEFERRED "
    f"FOR EACH ROW WHEN (NEW.action = 'activate') EXECUTE FUNCTION {CATALOG_SCHEMA}.await_planning()",
)
