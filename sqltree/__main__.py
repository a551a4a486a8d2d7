"""`python -m sqltree`."""

from sqltree.cli import main

main(prog_name="sqltree")
