"""The folds on which all the trials of a search are compared, and samples of their rows."""

from dataclasses import dataclass, replace
from typing import Self

from sqltree.engines.temp_tables import TempTableScope
from sqltree.learn.parameters import TrainingParameters
from sqltree.training.prepared_source import PreparedSource
from sqltree.training.preprocessing.bit_packing import EncodedTable
from sqltree.training.queries.folds import VALIDATION_FOLD, FoldAssigner, FoldedRows, is_holdout_too_small
from sqltree.training.queries.row_hashing import compile_hash_fold
from sqltree.training.queries.row_sampling import create_sampling_table

_FOLD_COUNT = 5
_MAX_OBSERVATIONS_TO_CROSS_VALIDATE = 10_000
_MAX_ROWS_TO_CROSS_VALIDATE = 200_000


@dataclass(frozen=True)
class ValidationRows:
    """Encoded rows with sampling hashes (`table`), the same rows with their `folds`, and the `validated_folds`."""

    temp_tables: TempTableScope
    table: EncodedTable
    folds: FoldedRows
    validated_folds: tuple[int, ...]

    @classmethod
    def from_table(
        cls, prepared: PreparedSource, table: EncodedTable, parameters: TrainingParameters
    ) -> Self:
        """Divide `table` by its validation rows, dates or row groups, or else at random. Only one fold of a large
        table is validated.
        """
        temp_tables, objective = prepared.temp_tables, prepared.encoder.target_encoding.objective
        table = create_sampling_table(
            temp_tables, table, objective, prepared.encoder.staged.training_weight, parameters.seed
        )
        is_holdout = (
            table.has_validation
            or table.row_count > _MAX_ROWS_TO_CROSS_VALIDATE
            or (
                parameters.effective_sample_size > _MAX_OBSERVATIONS_TO_CROSS_VALIDATE
                and not is_holdout_too_small(table)
            )
        )
        # With the trials' own seed, a fold that they prune on could be the one that is left out here.
        fold_count, seed = prepared.options.get("folds", _FOLD_COUNT), parameters.seed + 1
        assigner = FoldAssigner(temp_tables, objective, fold_count, seed, not prepared.target.is_regression)
        fold_sql = compile_hash_fold(temp_tables.engine.dialect, "row_hash", seed, fold_count)
        folds = assigner.assign_declared_folds(table, is_holdout) or FoldedRows(
            f"(SELECT *, {fold_sql} AS fold FROM {table.relation_sql} AS encoded)", table.is_weighted
        )
        if folds.forward_folds:
            fold_count = folds.forward_folds.fold_count
        return cls(temp_tables, table, folds, (VALIDATION_FOLD,) if is_holdout else tuple(range(fold_count)))

    def sample_rows(self, row_count: float) -> Self:
        """Return about `row_count` of the rows, in the same folds. A smaller sample is a subset of a larger one."""
        if row_count >= self.table.row_count:
            return self
        is_sampled = self.temp_tables.engine.dialect.build_sample_predicate(
            row_count / self.table.row_count, "row_hash"
        )
        sample_table, sampled_count = self.temp_tables.create_table(
            "tuning_sample", f"SELECT * FROM {self.folds.relation_sql} AS folded WHERE {is_sampled}"
        )
        return replace(
            self,
            table=replace(self.table, relation_sql=sample_table, row_count=sampled_count),
            folds=replace(self.folds, relation_sql=sample_table),
        )

    def create_fold_table(self, fold: int, inside: bool) -> EncodedTable:
        """Store the validation rows of `fold` if `inside`, and else its training rows, without the fold's columns.

        The rows of a `validation` source stay with the training rows, because a fit prunes on them.
        """
        table = self.table
        predicate = (
            "TRUE" if table.has_validation and not inside else self.folds.compile_predicate(str(fold), inside)
        )
        columns = ", ".join(
            [table.word_columns, table.target_columns, "weight, is_validation, row_hash", *table.unit_columns]
        )
        fold_table, row_count = self.temp_tables.create_table(
            "tuning_fold", f"SELECT {columns} FROM {self.folds.relation_sql} AS folded WHERE {predicate}"
        )
        return replace(table, relation_sql=fold_table, row_count=row_count)
