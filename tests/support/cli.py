"""Running the `sqltree` command inside the test process."""

import shlex

from click.testing import CliRunner

from sqltree.cli import main


def invoke_cli(*arguments, stdin=None, env=None):
    """Run `sqltree` with `arguments` (converted to strings), and return click's `Result`.

    Unexpected exceptions propagate to the test.
    """
    return CliRunner().invoke(main, list(map(str, arguments)), input=stdin, env=env, catch_exceptions=False)


def run_command_line(line, exit_code=0):
    """Run the shell command `line`, with or without a leading `sqltree`, and assert its `exit_code`."""
    result = invoke_cli(*shlex.split(line.removeprefix("sqltree ")))
    assert result.exit_code == exit_code, result.output
    return result
