"""Converting a model version to and from rows of the catalog's `versions` and `history` tables."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import groupby
from typing import Any, NamedTuple

from sqltree.catalog.schema import DEFAULT_RELEASE, ModelVersion, Release
from sqltree.model.serialization.document import serialize_model

VERSION_COLUMNS = (
    "position, target, name, source, structure, definition, version, revision, leaves IS NOT NULL, id, "
    "is_current, activation, evaluation"
)


class _VersionRow(NamedTuple):
    """The `VERSION_COLUMNS` of a row of the view `models`, which describes one target of one version."""

    position: int
    target: str
    name: str
    source: str | None
    structure: str | None
    definition: str | None
    version: int
    revision: int
    is_trained: bool
    id: str
    is_active: bool
    activation: int | None
    evaluation: str | None


def _get_utc_time() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None, microsecond=0)


def build_history_row(
    model_version: ModelVersion, action: str, sequence: int, release: Release = DEFAULT_RELEASE
) -> dict[str, object]:
    """Return the column values of the row in `history` that records `action` on `model_version`."""
    return {
        "name": model_version.name,
        "sequence": sequence,
        "action": action,
        "version": model_version.version,
        "logged_at": _get_utc_time(),
        "comment": release.comment,
        "evaluation": release.evaluation,
        "id": model_version.id,
    }


def build_version_rows(model_version: ModelVersion, source: str | None) -> list[dict[str, object]]:
    """Return the rows to insert into the catalog's `versions` table for `model_version`: a dict of column values
    per target. `source` is its redacted source.
    """
    values_shared_by_targets: dict[str, object] = {
        "name": model_version.name,
        "version": model_version.version,
        "revision": model_version.revision,
        "source": source,
        "structure": model_version.structure,
        "saved_at": _get_utc_time(),
        "definition": model_version.definition,
        "id": model_version.id,
    }
    version_rows = [
        {"target": target, "position": target_index, **values_shared_by_targets}
        for target_index, target in enumerate(model_version.targets)
    ]
    for version_row, model in zip(version_rows, model_version.target_models, strict=False):
        version_row |= {
            "algorithm": model.algorithm,
            "options": model.options,
            "rows": float(model.root.row_count),
            "leaves": model.n_leaves,
            "depth": model.depth,
            "document": serialize_model(model),
        }
    return version_rows


def parse_version_rows(rows: Iterable[tuple[Any, ...]]) -> list[ModelVersion]:
    """Return the versions that `rows` of `VERSION_COLUMNS` describe, newest first."""
    version_rows = sorted(map(_VersionRow._make, rows), key=lambda row: (-row.revision, row.id, row.position))
    return [_parse_version(list(target_rows)) for _, target_rows in groupby(version_rows, lambda row: row.id)]


def _parse_version(target_rows: list[_VersionRow]) -> ModelVersion:
    """Build a `ModelVersion` from its rows in the catalog's `versions` table, which has one row per target."""
    first_row = target_rows[0]
    return ModelVersion(
        name=first_row.name,
        targets=tuple(row.target for row in target_rows),
        source=first_row.source,
        structure=first_row.structure,
        definition=parse_json_object(first_row.definition) if first_row.definition else None,
        version=first_row.version,
        revision=first_row.revision,
        is_trained=first_row.is_trained,
        id=first_row.id,
        is_active=first_row.is_active,
        activation=first_row.activation or 0,
        evaluation=parse_json_object(first_row.evaluation) or None,
    )


def parse_json_object(json_text: str | None) -> dict[str, Any]:
    """Return the JSON object `json_text`, or an empty one if it is damaged.

    The error is deferred until the definition is used, so that one damaged row blocks no listing or DROP.
    """
    try:
        definition = json.loads(json_text or "")
    except ValueError:
        return {}
    return definition if isinstance(definition, dict) else {}
