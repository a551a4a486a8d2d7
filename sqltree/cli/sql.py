"""The `sql` command, which runs DMX mining statements and ordinary SQL from a script or a shell."""

import os
import re
import sys
from typing import BinaryIO

import click

from sqltree.cli.inputs import open_session
from sqltree.cli.options import trace_option
from sqltree.cli.result_printer import OUTPUT_FORMATS, ResultPrinter
from sqltree.engines.factory import is_server_url
from sqltree.errors import SqltreeError
lazy from sqltree.cli.shell import SqlShell

_STATEMENT_START_PATTERN = re.compile(
    r"(?i)\s*(select|with|from|create|alter|insert|delete|drop|show|evaluate|export|import|call|activate|retrain|tune)\s"
)


@click.command("sql")
@click.argument("database", required=False)
@click.option("--db", "database_flag", metavar="FILE|URL", help="The same as DATABASE.")
@click.option("-c", "--command", "commands", multiple=True, metavar="SQL", help="Run this, and exit.")
@click.option(
    "-f", "--file", "script_file", type=click.File("rb"), help="Run this script before any -c, and exit."
)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(OUTPUT_FORMATS),
    default="table",
    help="How rows are printed.",
)
@click.option(
    "--max-rows", type=click.IntRange(0), default=100, show_default=True, help="In a table; 0 is all."
)
@click.option(
    "--verbatim", is_flag=True, help="In CSV, do not escape text that looks like a spreadsheet formula."
)
@click.option("--read-only", is_flag=True, help="Open the database so that nothing can change it.")
@trace_option
def run_sql(
    database: str | None,
    database_flag: str | None,
    commands: tuple[str, ...],
    script_file: BinaryIO | None,
    output_format: str,
    max_rows: int,
    verbatim: bool,
    read_only: bool,
) -> None:
    """Run mining statements and ordinary SQL.

    They come from -c, -f or standard input; at a terminal this is a shell. DATABASE is a DuckDB file, created
    if it does not exist, or a postgresql:// URL; without it nothing is kept. A script stops at its first error.
    """
    if database and database_flag:
        raise SqltreeError("Give DATABASE or --db, not both. SQL goes after -c, and a script after -f.")
    database = database or database_flag
    if database and not is_server_url(database) and database.lower().endswith((".sql", ".dmx")):
        raise SqltreeError(f"{database!r} looks like a script, not a database. Run it with -f.")
    if database and _STATEMENT_START_PATTERN.match(database) and not os.path.exists(database):
        raise SqltreeError("The argument is a database, and this looks like SQL. Give it with -c.")
    if script_file is None and not commands and not sys.stdin.isatty():
        script_file = sys.stdin.buffer
    scripts = [_read_script(script_file), *commands] if script_file else list(commands)
    with open_session(database, create=not read_only) as db:
        result_printer = ResultPrinter(db, output_format, max_rows, verbatim)
        for script in scripts:
            result_printer.run_script(script)
        if not scripts:
            SqlShell(result_printer).run_loop()


def _read_script(script_file: BinaryIO) -> str:
    """Return the file's text, decoded as UTF-16 if it has that byte-order mark and otherwise as UTF-8."""
    script_bytes = script_file.read()
    # SQL Server Management Studio saves its queries as UTF-16.
    encoding = "utf-16" if script_bytes.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    try:
        return script_bytes.decode(encoding)
    except UnicodeDecodeError as error:
        line_number = script_bytes.count(b"\n", 0, error.start) + 1
        raise SqltreeError(
            f"Line {line_number} of the script is not {error.encoding.upper()}. Save it as UTF-8."
        ) from error
