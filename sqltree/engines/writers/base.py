"""The steps of writing a table or view that all engines share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from sqltree.engines.base import Engine
from sqltree.engines.temp_tables import make_unique_name
from sqltree.errors import EngineError, SqltreeError

type RelationType = Literal["TABLE", "VIEW"]


class Destination(NamedTuple):
    """A table or view to write."""

    relation_type: RelationType
    name: str  # as the user wrote it, for messages
    parts: Sequence[str]  # qualified so that a lookup and a CREATE mean the same relation


class RelationWriter[EngineT: Engine = Engine](ABC):
    """Stores a query as a table or view. Call its methods inside the engine's operation scope.

    A replacement is refused if the query reads the old relation. It keeps that relation's grants, and leaves the
    relation unchanged if any step fails.
    """

    def __init__(self, engine: EngineT) -> None:
        self._engine = engine

    def write_relation(
        self, relation_type: RelationType, name: str, name_parts: Sequence[str], query: str, replace: bool
    ) -> None:
        """Create the table or view `name`, whose components are `name_parts`, from `query`.

        With `replace`, an existing relation of the same type is replaced.
        """
        destination = Destination(relation_type, name, self._qualify_name(name_parts))
        existing_type = self._find_relation_type(destination) if replace else None
        if existing_type is None:
            self._create_relation(destination, query)
        elif existing_type == relation_type:
            self._replace_relation(destination, query)
        else:
            raise SqltreeError(
                f"{name!r} is a {existing_type.lower()}, which a {relation_type.lower()} cannot replace. "
                "Drop it, or choose another name."
            )

    def list_database_files(self) -> list[str]:
        """Return the paths of the local files that hold the open databases."""
        return []

    def list_input_files(self, query: str) -> list[str]:
        """Return the paths of the local files that `query` reads. Raise SqltreeError if they cannot be determined."""
        return []

    @abstractmethod
    def _qualify_name(self, name_parts: Sequence[str]) -> list[str]:
        """Return `name_parts` with the qualifiers that the database's CREATE statement would assume."""

    @abstractmethod
    def _find_relation_type(self, destination: Destination) -> str | None:
        """Return the type of the existing relation at `destination`, such as "TABLE", or None if there is none."""

    @abstractmethod
    def _replace_relation(self, destination: Destination, query: str) -> None:
        """Replace the existing relation at `destination`, or raise SqltreeError if `query` may read it."""

    def _create_relation(self, destination: Destination, query: str) -> None:
        self._engine.fetch_all(
            f"CREATE {destination.relation_type} {self._quote_name(destination)} AS\n{query}"
        )

    @contextmanager
    def _stage_relation(self, destination: Destination, query: str) -> Iterator[Destination]:
        """Create `query` under a unique name beside `destination` and yield it. Drop it if the block raises."""
        staged = destination._replace(parts=[*destination.parts[:-1], make_unique_name("staged")])
        try:
            self._create_relation(staged, query)
            yield staged
        except BaseException:
            with suppress(EngineError):
                self._engine.fetch_all(f"DROP {staged.relation_type} IF EXISTS {self._quote_name(staged)}")
            raise

    def _quote_name(self, destination: Destination) -> str:
        return self._engine.dialect.quote_qualified_name(destination.parts)


def make_input_error(name: str) -> SqltreeError:
    """Return the error for replacing the table, view or file `name`, which the result reads."""
    return SqltreeError(f"The result reads {name!r}, so replacing it would lose data. Choose another name.")


def make_unknown_inputs_error(reason: str) -> SqltreeError:
    """Return the error for a replacement by a query whose inputs cannot be listed, because of `reason`."""
    return SqltreeError(
        f"Cannot determine what the result reads ({reason}), so replacing the output could lose data. "
        "Remove the old output first, or choose another name."
    )
