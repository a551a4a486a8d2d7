"""The query planner's estimate of a source's rows, by which a large model's scoring form is chosen."""

import re

from sqltree.engines.base import Engine
from sqltree.sources.source import Source


def estimate_row_count(engine: Engine, source: Source) -> int | None:
    """Return the estimated number of rows of `source`, without reading them, or None if the plan has no estimate."""
    pattern = engine.dialect.row_estimate_pattern
    if not pattern:
        return None
    [(*_, plan)] = engine.fetch_all(f"EXPLAIN (FORMAT JSON) SELECT * FROM {source.sql} AS source_rows")
    first_match = re.search(pattern, str(plan))
    return int(first_match[1]) if first_match else None
