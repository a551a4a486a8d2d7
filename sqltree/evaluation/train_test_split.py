"""`split`: division of a source into training rows and test rows, at random, by key or by date."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any

from sqltree.engines.base import Engine
from sqltree.engines.temp_tables import TempTableScope
from sqltree.errors import EngineError, SqltreeError
from sqltree.evaluation.folds import get_date_column, make_null_date_error
from sqltree.keywords import check_option_names
from sqltree.learn.parameters import parse_options
from sqltree.model.schema import DataType
from sqltree.sources.files.raw_text import RawTextCopies
from sqltree.sources.frames.frame import Frame
from sqltree.sources.frames.result import FrameResult
from sqltree.sources.resolution import open_source
from sqltree.sources.result import Result
from sqltree.sources.source import Column, Source, add_raw_text_copies
from sqltree.sources.weights import build_weight_sql, get_weight_column
from sqltree.training.queries.row_splitter import FoldAssignment, RowSplitter, make_rescannable
from sqltree.training.unit_inference import infer_validation_unit
from sqltree.training.validation_unit import ValidationUnit

_TRAIN_FOLD, _TEST_FOLD = 0, 1
_DEFAULT_TEST_SHARE = 0.25
_OPTIONS = ("test", "key", "date", "cutoff", "stratify", "weight", "weight_type", "seed")


class _FoldResult(Result):
    """A lazy query for the training rows or the test rows of a train/test split.

    The two results share a temporary table, which is dropped when neither is referenced.
    """

    def __init__(
        self,
        engine: Engine,
        fold_assignment: FoldAssignment,
        fold: int,
        frame: Frame | None,
        raw_text: RawTextCopies | None,
    ) -> None:
        super().__init__(engine, fold_assignment.select_folds([fold]), frame=frame, raw_text=raw_text)
        self._assignment = fold_assignment  # keeps the table alive
        self._reads_temporary_data = True


class _FrameFoldResult(_FoldResult, FrameResult):
    """The training rows or the test rows of a data frame."""


def split_source(
    engine: Engine,
    data: object,
    *,
    test: float | None = None,
    key: str | bool | None = None,
    date: str | None = None,
    cutoff: object = None,
    stratify: str | None = None,
    weight: str | None = None,
    weight_type: str | None = None,
    seed: int = 0,
    **unknown_options: object,
) -> tuple[Result, Result]:
    """Copy `data` to a temporary table, and return its training rows and its test rows.

    The test rows are the share `test` (0.25 by default) of the values of the column `key`, of the latest rows by
    `date`, or otherwise of random rows; or they are the rows whose `date` is at least `cutoff`. A random split keeps
    together duplicates and the rows of an inferred entity key, unless `key=False`.
    """
    check_option_names(unknown_options, _OPTIONS, "split option")
    _validate_options(test, key, date, cutoff, stratify, weight)
    test_share = _DEFAULT_TEST_SHARE if test is None else float(test)
    options = parse_options({"seed": seed, "key": key, "weight": weight or None, "weight_type": weight_type})
    with (
        open_source(engine, data, with_row_numbers=True) as parsed_source,
        TempTableScope(engine) as temp_tables,
    ):
        column_names = [column.name for column in parsed_source.columns]
        parsed_source.check_inferred_types(column_names)
        source, raw_text = add_raw_text_copies(engine, parsed_source, column_names)
        weight_column = get_weight_column(source, weight) if weight else None
        if date or key:
            splitter = RowSplitter(temp_tables, source, options.get("seed", 0), ValidationUnit())
            if not date:
                is_test_sql = splitter.compile_key_sample_predicate(
                    source.get_column(options["key"]), test_share
                )
            elif cutoff is None:
                date_column = get_date_column(source, date)
                is_test_sql = _build_latest_predicate(
                    engine, splitter, date_column, test_share, weight_column
                )
            else:
                date_column = get_date_column(source, date)
                is_test_sql = (
                    f"{splitter.compile_column(date_column)} >= {_parse_cutoff(engine, date_column, cutoff)}"
                )
            fold_assignment = splitter.assign_by_expression(is_test_sql, 2)
        else:
            stratify_column = source.get_column(stratify) if stratify else None
            fold_assignment = _assign_at_random(
                temp_tables, source, test_share, stratify_column, weight_column, options
            )
        deciding_option = "key" if key else "cutoff" if cutoff is not None else "test"
        _check_fold_sizes(temp_tables, fold_assignment, source, date, deciding_option)
        temp_tables.transfer_tables(fold_assignment)
    training_rows, test_rows = (
        _make_fold_result(engine, fold_assignment, fold, source.frame, raw_text)
        for fold in (_TRAIN_FOLD, _TEST_FOLD)
    )
    return training_rows, test_rows


def _make_fold_result(
    engine: Engine,
    fold_assignment: FoldAssignment,
    fold: int,
    frame: Frame | None,
    raw_text: RawTextCopies | None,
) -> Result:
    """Return a lazy query for the rows in `fold`. `frame` or `raw_text` is set if they come from a frame or a text file."""
    if frame and fold_assignment.weight and fold_assignment.weight.name in frame.table.column_names:
        frame = replace(frame, rewritten_names=frame.rewritten_names | {fold_assignment.weight.name})
    if raw_text and fold_assignment.weight:
        raw_text = raw_text.ignore_copy(fold_assignment.weight.name)
    result_class = _FrameFoldResult if frame else _FoldResult
    return result_class(engine, fold_assignment, fold, frame, raw_text)


def _validate_options(
    test: object, key: object, date: object, cutoff: object, stratify: object, weight: object
) -> None:
    if test is not None and not (isinstance(test, Real) and 0 < float(test) < 1):
        raise SqltreeError(f"test must be a share between 0 and 1, such as 0.25, not {test!r}.")
    if key and date:
        raise SqltreeError("Give key or date, not both: a key's rows may lie on both sides of a date.")
    if cutoff is not None and not date:
        raise SqltreeError(f"cutoff={cutoff!r} needs date=<column> to compare it with.")
    if cutoff is not None and test is not None:
        raise SqltreeError("Give test or cutoff, not both: each decides how many rows are held out.")
    if stratify and (key or date or weight):
        raise SqltreeError(
            "stratify assigns individual rows, so it cannot be combined with key, date or weight. Leave one out."
        )


def _assign_at_random(
    temp_tables: TempTableScope,
    source: Source,
    test_share: float,
    stratify_column: Column | None,
    weight_column: Column | None,
    options: Mapping[str, Any],
) -> FoldAssignment:
    """Return a fold assignment that puts a random `test_share` of `source` in the test set, per value of any
    `stratify_column`.

    Rows that are inferred to share an entity key, or to be duplicates, stay together.
    """
    rescannable_source = make_rescannable(temp_tables, source)
    validation_unit = infer_validation_unit(
        temp_tables, rescannable_source, options, stratify_column.name if stratify_column else None
    )
    splitter = RowSplitter(
        temp_tables,
        rescannable_source,
        options.get("seed", 0),
        validation_unit,
        [weight_column] if weight_column else [],
    )
    if weight_column and not validation_unit.keeps_rows_whole:
        fold_assignment = splitter.assign_by_weight(weight_column, (1 - test_share, test_share))
    else:
        shuffled_units = splitter.shuffle_units(stratify_column)
        # A unit is held out where the rounded cumulative share increases, so each stratum gets its share.
        unit_index_sql, test_share_sql = (
            shuffled_units.unit_index_sql,
            temp_tables.engine.dialect.format_double(test_share),
        )
        is_test_sql = (
            f"floor(({unit_index_sql} + 1) * {test_share_sql} + "
            f"0.5) - floor({unit_index_sql} * {test_share_sql} + 0.5)"
        )
        fold_assignment = splitter.assign_by_expression(is_test_sql, 2, shuffled_units.relation_sql)
    temp_tables.drop_table(rescannable_source.sql)
    return fold_assignment


def _build_latest_predicate(
    engine: Engine,
    splitter: RowSplitter,
    date_column: Column,
    test_share: float,
    weight_column: Column | None,
) -> str:
    """Return SQL that is true for the latest `test_share` of the rows, and NULL for a row without a date.

    Rows with the same date stay together, in the fold that most of them would be in.
    """
    dialect, date_sql = engine.dialect, splitter.compile_column(date_column)
    weight_sum_sql = (
        f"sum(coalesce({build_weight_sql(weight_column, dialect)}, 0))" if weight_column else "sum(1)"
    )
    cumulative_midpoint_sql = (
        f"{weight_sum_sql} OVER (ORDER BY {date_sql} ASC NULLS LAST) "
        f"- {weight_sum_sql} OVER (PARTITION BY {date_sql}) * 0.5"
    )
    training_weight_sql = f"{dialect.format_double(1 - test_share)} * {weight_sum_sql} OVER ()"
    return f"CASE WHEN {date_sql} IS NOT NULL THEN {cumulative_midpoint_sql} > {training_weight_sql} END"


def _parse_cutoff(engine: Engine, date_column: Column, date_cutoff: object) -> str:
    """Return SQL for `date_cutoff`, the start of the test period, in the type of `date_column`.

    Raise `SqltreeError` if the engine cannot convert the value.
    """
    dialect, is_numeric = engine.dialect, date_column.data_type and date_column.data_type.is_numeric
    sql_type = "DOUBLE" if is_numeric and not str(date_cutoff).isdigit() else date_column.sql_type
    cutoff_sql = dialect.try_cast(dialect.format_literal(str(date_cutoff), DataType.TEXT), sql_type)
    with suppress(EngineError):  # PostgreSQL has no TRY_CAST, and raises an error instead of returning NULL
        if engine.fetch_all(f"SELECT {cutoff_sql} IS NULL") == [(False,)]:
            return cutoff_sql
    example_cutoff = "2024" if is_numeric else "'2024-01-31'"
    raise SqltreeError(
        f"cutoff={date_cutoff!r} is not a {date_column.sql_type} like {date_column.name!r}. Write it as {example_cutoff}."
    )


def _check_fold_sizes(
    temp_tables: TempTableScope,
    fold_assignment: FoldAssignment,
    source: Source,
    date_column_name: str | None,
    deciding_option: str,
) -> None:
    """Raise `SqltreeError` if a row is in neither the training nor the test set, or if either set is empty.

    The message names the date column whose NULLs left rows unassigned, or advises changing the option named
    `deciding_option`.
    """
    train_count_sql, test_count_sql = (
        fold_assignment.unit_counts[_TRAIN_FOLD],
        fold_assignment.unit_counts[_TEST_FOLD],
    )
    [(row_count, assigned_count, train_size, test_size)] = temp_tables.engine.fetch_all(
        f"SELECT count(*), count({test_count_sql}), sum({train_count_sql}), sum({test_count_sql}) FROM {fold_assignment.table}"
    )
    if not row_count:
        raise SqltreeError(f"There are no rows in {source.description} to split.")
    if assigned_count < row_count:
        raise make_null_date_error(temp_tables, str(date_column_name), row_count - assigned_count)
    if not train_size or not test_size:
        remedy = f"another value of {deciding_option}"
        if deciding_option == "key":
            remedy = "another seed or a larger number of keys"
        raise SqltreeError(
            f"The split leaves no {'test' if train_size else 'training'} rows among the {row_count:,} in "
            f"{source.description}. Try {remedy}."
        )
