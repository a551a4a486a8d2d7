"""The exceptions that sqltree raises for invalid input and failed statements."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_MAX_LISTED_NAMES = 12
# In a URL or connection string: the user information, each query parameter's value, and the value of a password.
_CREDENTIAL_PATTERN = re.compile(
    r"""(?P<prefix>://)[^\s"]+(?=@)
    | (?P<parameter>[?&][\w.-]+=)[^\s&'"]+
    | (?P<keyword>(?:password|pwd|token|secret)\s*=\s*)(?:\\?'[^']*'|[^\s;'"]+)""",
    re.IGNORECASE | re.VERBOSE,
)


class SqltreeError(Exception):
    """An error that the user can correct. The message names the argument, its value and the remedy.

    The credentials of any URL or connection string in `message` are replaced by "...".
    """

    def __init__(self, message: str) -> None:
        super().__init__(_CREDENTIAL_PATTERN.sub(r"\g<prefix>\g<parameter>\g<keyword>...", message))


class EngineError(SqltreeError):
    """The database rejected a statement, whose text is in the attribute `sql`."""

    def __init__(self, message: str, sql: str = "") -> None:
        super().__init__(message)
        self.sql = sql


class UnseenValuesWarning(UserWarning):
    """Most values of a column being scored are not among the model's categories or classes."""


class FrozenViewWarning(UserWarning):
    """A view holds the SQL of a model version that is no longer the active one."""


def make_not_found_error(
    object_type: str, name: object, valid_names: Iterable[str], container: str = ""
) -> SqltreeError:
    """Return, without raising it, the error for a `name` that does not exist, suggesting the closest of
    `valid_names`.

    The message reads "There is no <object_type> <name> in <container>.", as in "There is no column 'agee' in the
    table 'loans'."
    """
    names_by_casefold = {valid_name.casefold(): valid_name for valid_name in valid_names}
    unique_names = list(names_by_casefold.values())
    closest_matches = get_close_matches(str(name).casefold(), names_by_casefold, n=1)
    location_phrase = f" in {container}" if container else ""
    message = f"There is no {object_type} {name!r}{location_phrase}."
    if closest_matches:
        message += f" Did you mean {names_by_casefold[closest_matches[0]]!r}?"
    elif unique_names:
        list_ending = ", ..." if len(unique_names) > _MAX_LISTED_NAMES else "."
        message += f" Choose from {', '.join(map(repr, unique_names[:_MAX_LISTED_NAMES]))}{list_ending}"
    return SqltreeError(message)
