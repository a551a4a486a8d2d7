-- A nightly champion and challenger run, for DuckDB or PostgreSQL:  sqltree sql DATABASE -f examples/nightly.sql
-- It needs a mining model `risk`, trained on the view `training_loans`, and a view `recent_loans` of later labelled rows.
-- docs/production.md sets them up.

RETRAIN MINING MODEL risk INACTIVE COMMENT 'nightly' EVALUATE ON recent_loans;

CREATE TABLE IF NOT EXISTS risk_contests (
    run_at TIMESTAMP, version BIGINT, auc FLOAT8, auc_gain FLOAT8, auc_gain_lower FLOAT8
);

INSERT INTO risk_contests
SELECT current_timestamp, version, auc, auc_difference, auc_difference_lower
FROM sqltree.compare(risk, risk@latest, recent_loans) WHERE role = 'challenger';

-- Promote the challenger only if the whole 95% interval of its gain is above zero.
ACTIVATE MINING MODEL risk@latest
WHERE (SELECT auc_gain_lower FROM risk_contests ORDER BY run_at DESC, version DESC LIMIT 1) > 0;

SHOW MINING MODEL risk;
