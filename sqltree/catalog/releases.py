"""A model's versions and their history, the views that froze one, and the metrics that are stored with one."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqltree.catalog.schema import ModelVersion, VersionSelector
from sqltree.catalog.views import make_frozen_alias
from sqltree.errors import FrozenViewWarning
lazy from sqltree.catalog.store import Catalog


class FrozenView(NamedTuple):
    """A view that holds the SQL of one version of a saved model, and so does not follow activations."""

    view: str
    model: str
    version: int
    is_active: bool


def select_version(versions: Sequence[ModelVersion], selector: VersionSelector) -> ModelVersion | None:
    """Return the one of a model's `versions`, which are sorted newest first, that `selector` names, or None."""
    match selector:
        case None:
            candidates = sorted(versions, key=lambda version: not version.is_active)
        case "latest":
            candidates = list(versions)
        case "previous":
            by_activation = sorted(versions, key=lambda version: -version.activation)
            candidates = [
                version for version in by_activation if version.activation and not version.is_active
            ]
        case _:
            candidates = [version for version in versions if version.version == selector]
    return next(iter(candidates), None)


def read_history(catalog: Catalog, name: str) -> tuple[int, int]:
    """Return the last `sequence` of the model `name`, and the highest number of a version that was dropped."""
    history_rows = catalog.select_rows(
        "max(sequence), max(version) FILTER (WHERE action = 'drop')",
        "history",
        f"WHERE name = {catalog.engine.dialect.quote_string(name)}",
    )
    last_sequence, last_dropped_number = history_rows[0] if history_rows else (None, None)
    # A layout 1 catalog has no rows yet for its activations.
    activations = (saved_version.activation for saved_version in catalog.list_versions(name))
    return max([last_sequence or 0, *activations]), last_dropped_number or 0


def is_last_saved(catalog: Catalog, model_version: ModelVersion) -> bool:
    """Return whether no later version of the model was saved, not even one that has since been dropped."""
    _, last_dropped_number = read_history(catalog, model_version.name)
    newest_version = catalog.list_versions(model_version.name)[0]
    return model_version.id == newest_version.id and model_version.version > last_dropped_number


def list_frozen_views(catalog: Catalog, name: str | None = None) -> list[FrozenView]:
    """Return the views that hold a version of any saved model, or of the model `name`."""
    model_versions = catalog.list_versions(name)
    return sorted(
        FrozenView(view.name, model_version.name, model_version.version, model_version.is_active)
        for view in catalog.list_views()
        for model_version in model_versions
        if make_frozen_alias(model_version.id) in view.definition
    )


def warn_of_frozen_views(catalog: Catalog, name: str) -> None:
    """Issue a `FrozenViewWarning` for each view that holds an inactive version of the model `name`."""
    for frozen_view in list_frozen_views(catalog, name):
        if not frozen_view.is_active:
            message = (
                f"The view {frozen_view.view!r} still predicts with version {frozen_view.version} of "
                f"{frozen_view.model!r}. Create it again, or define it over the model's functions."
            )
            warnings.warn(FrozenViewWarning(message), stacklevel=1)


def convert_metrics(metrics: Iterable[tuple[str, float]]) -> dict[str, float | None]:
    """Return the (name, value) pairs `metrics` as a JSON object, in which a value that is not finite is None."""
    return {name: float(value) if math.isfinite(value) else None for name, value in metrics}
