"""Rendering of the Jinja templates in `assets/`, with every value escaped by default."""

from functools import cache
from typing import Any

lazy from jinja2 import Environment, PackageLoader, StrictUndefined


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("sqltree.report", "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


def render_template(file_name: str, /, **variables: Any) -> str:
    """Return the template `assets/<file_name>`, rendered with `variables`."""
    return _get_environment().get_template(file_name).render(variables)
