"""The validation unit: the rows that no fold, holdout or bootstrap sample may separate."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

from sqltree.model.validation_summary import WeightType
from sqltree.sql.dialects import EngineDialect

_HASH_BATCH_SIZE = 200  # PostgreSQL limits the number of values in a ROW


@dataclass(frozen=True)
class ValidationUnit:
    """Which rows of a source form one independent observation, and so must stay in one fold or sample.

    By default each row, or each unit of frequency weight, is independent. No attribute depends on the number of rows,
    so one instance also describes any subset of the source.

    Attributes:
        weight_type: Whether weights are sample weights or frequencies; None without a weight column.
        key: The column whose equal values mark the rows of one entity. A row with a NULL key is independent.
        identifier_columns: The columns that only name the entity, and are not features: `key`, unless it is a
            quantity that was detected in place of an identifier, and its aliases.
        duplicate_columns: Without a key, the columns on which the duplicates of a row agree.
        design_effect: The number of rows that carry the information of one independent row, at least 1.
    """

    weight_type: WeightType | None = None
    key: str | None = None
    identifier_columns: tuple[str, ...] = ()
    duplicate_columns: tuple[str, ...] = ()
    design_effect: float = 1.0

    @property
    def column_names(self) -> tuple[str, ...]:
        """The names of the columns whose equal values put rows in one fold. Empty if rows are independent."""
        return self.duplicate_columns if self.key is None else (self.key,)

    @property
    def has_clustered_rows(self) -> bool:
        return bool(self.column_names)

    @property
    def keeps_rows_whole(self) -> bool:
        """Whether a row's weight must not be divided among folds."""
        return self.has_clustered_rows or self.weight_type is WeightType.SAMPLE


def compile_value_hash(dialect: EngineDialect, values_sql: Sequence[str]) -> str:
    """Return SQL for a non-negative BIGINT hash of one or more values, any of which may be NULL."""
    # Spark's hash skips NULLs, so without the IS NULL flags (1, NULL) and (NULL, 1) would collide.
    hashed_expressions = [sql for value_sql in values_sql for sql in (value_sql, f"({value_sql}) IS NULL")]
    batch_hashes = [
        dialect.hash_values(*batch) for batch in batched(hashed_expressions, _HASH_BATCH_SIZE, strict=False)
    ]
    return f"CAST({dialect.hash_values(*batch_hashes)} % {2**62} AS BIGINT)"
