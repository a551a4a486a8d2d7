"""How many of Microsoft's published decision-tree statements run. The statements are not in this repository."""

import json
from collections import Counter
from typing import Any

from benchmarks.harness import BenchmarkOptions, print_table

_OUTCOMES = ("Run as printed", "Run once edited", "Refused by name", "Fail")


def count_dmx_statements(options: BenchmarkOptions) -> None:
    """Run `dmx/setup.sql` and then each statement of `dmx/statements.json`, both in the reference directory.

    An entry has its `source`, `page` and `statement`, any `setup` to run first, and two mappings of text to replace:
    `errata` for misprints, and `node_names` for the nodes of Microsoft's own trained model.
    """
    import sqltree

    if options.reference_directory is None:
        raise SystemExit("The suite dmx needs --reference.")
    directory = options.reference_directory / "dmx"
    counts: dict[str, Counter[str]] = {}
    with sqltree.connect() as db:
        db.sql((directory / "setup.sql").read_text(encoding="utf-8"))
        for entry in json.loads((directory / "statements.json").read_text(encoding="utf-8")):
            if entry["setup"]:
                db.sql(entry["setup"])
            counts.setdefault(entry["source"], Counter())[_run_statement(db, entry)] += 1
    counts["All"] = sum(counts.values(), Counter())
    rows = (
        (source, count.total(), *(count[outcome] for outcome in _OUTCOMES))
        for source, count in counts.items()
    )
    print_table("Microsoft's decision-tree statements", ("Source", "Statements", *_OUTCOMES), rows)


def _run_statement(db: Any, entry: dict[str, Any]) -> str:
    """Run the statement of `entry`, and return its outcome. A query must return a row. Any error is printed."""
    import sqltree

    statement = entry["statement"]
    for printed_text, edited_text in (entry["errata"] | entry["node_names"]).items():
        statement = statement.replace(printed_text, edited_text)
    try:
        if db.sql(statement).df().empty:
            print(f"{entry['page']}: no rows")
            return "Fail"
    except sqltree.SqltreeError as error:
        print(f"{entry['page']}: {error}")
        return "Refused by name" if "is not supported" in str(error) else "Fail"
    return "Run as printed" if statement == entry["statement"] else "Run once edited"
