"""Where a session's model objects came from: their training sources and their saved versions."""

import weakref
from collections import defaultdict

from sqltree.catalog.views import make_frozen_alias
from sqltree.model.model_data import ModelData
from sqltree.sources.files.options import File
from sqltree.sources.result import Result


class ModelOrigins:
    """Remembers facts about model objects for as long as each exists. Equal models can have different origins."""

    def __init__(self) -> None:
        self._model_ids_with_file_options: set[int] = set()
        self._save_ids_by_model_id: defaultdict[int, list[str]] = defaultdict(list)

    def record_file_options(self, model: ModelData, source: object) -> None:
        """Record whether `source`, on which `model` was trained, is a `File` with options."""
        if isinstance(source, File) and source != File(source.path):
            self._model_ids_with_file_options.add(id(model))
            weakref.finalize(model, self._model_ids_with_file_options.discard, id(model))

    def get_source(self, model: ModelData) -> str | None:
        """Return the source to store with `model`. A path that needs options is marked as incomplete, since retraining
        from the path alone could read other values.
        """
        return (
            f"File({model.source!r}, ...)" if id(model) in self._model_ids_with_file_options else model.source
        )

    def record_version(self, model: ModelData, save_id: str) -> None:
        """Record that `model` was saved or loaded as the version `save_id`."""
        self._save_ids_by_model_id[id(model)].append(save_id)
        weakref.finalize(model, self._save_ids_by_model_id.pop, id(model), None)

    def mark_result(self, model: ModelData, result: Result) -> Result:
        """Return `result`, a query that applies `model`, marked so that a view of it is known to hold that version."""
        result.view_aliases = list(map(make_frozen_alias, self._save_ids_by_model_id.get(id(model), ())))
        return result
