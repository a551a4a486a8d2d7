"""The user's views that depend on a saved model: through its functions, or by holding one version's SQL."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqltree.catalog.schema import ModelVersion
from sqltree.errors import SqltreeError

FROZEN_ALIAS_PREFIX = "sqltree_frozen_"


class View(NamedTuple):
    """A view in the user's database, or with no `relation_sql` a macro or function that a view may call."""

    name: str
    relation_sql: str | None  # reads its rows
    definition: str  # has at least the names of the objects that it reads, and its frozen aliases

    def mentions(self, name: str) -> bool:
        """Return whether `definition` has `name` as a whole word, ignoring case."""
        return bool(re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", self.definition.replace('""', '"')))


def make_broken_view_error(model_version: ModelVersion, view_name: str, reason: str) -> SqltreeError:
    """Return the error that refuses to activate `model_version`, since the view `view_name` would fail for `reason`."""
    return SqltreeError(
        f"Version {model_version.version} of {model_version.name!r} cannot become active, since the view {view_name!r} "
        f"would break. Change or drop the view first, or save the version as inactive. {reason}"
    )


def make_frozen_alias(save_id: str) -> str:
    """Return the table alias that marks a view as holding the SQL of the version `save_id`.

    Unlike a comment, an alias survives in the definition that a database stores.
    """
    return f"{FROZEN_ALIAS_PREFIX}{save_id}"


def select_dependent_views(views: Sequence[View], function_names: Iterable[str]) -> list[View]:
    """Return those of `views` that call any of `function_names`, directly or through other views and functions."""
    dependents: list[View] = []
    pending_names = list(function_names)
    while pending_names:
        name = pending_names.pop()
        new_dependents = [view for view in views if view not in dependents and view.mentions(name)]
        dependents += new_dependents
        pending_names += (view.name for view in new_dependents)
    return [view for view in dependents if view.relation_sql]
