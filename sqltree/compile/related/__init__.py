"""The SQL that aggregates related rows for each case. Training and scoring both use it."""
