"""Converting Excel workbooks and non-UTF-8 text to UTF-8, which DuckDB reads without an extension."""

import csv
import posixpath
import re
import shutil
from pathlib import Path
from typing import Any
lazy from xml.etree import ElementTree
lazy from zipfile import ZipFile

from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.sources.files.options import File, format_option_usage

# A cell with a formula and an absent or empty value. One of type "str" has the saved value "".
_UNSAVED_FORMULA_PATTERN = (
    rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)
_RELATIONSHIP_ID_ATTRIBUTE = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}id"

type _CellRange = tuple[tuple[int, int], tuple[int, int]]  # the first and last (row index, column index)


def convert_to_utf8(file: File, input_path: str, output_path: Path) -> None:
    """Copy `input_path`, which is encoded in `file.encoding`, to `output_path` as UTF-8 with LF line endings."""
    try:
        with (
            open(input_path, encoding=file.encoding) as input_file,
            output_path.open("w", encoding="utf-8", newline="") as output_file,
        ):
            shutil.copyfileobj(input_file, output_file)
    except LookupError:
        raise SqltreeError(f"There is no encoding {file.encoding!r}. Try 'cp1252' or 'utf-16'.") from None
    except UnicodeError as error:
        raise SqltreeError(
            f"It is not plain {file.encoding} text ({error}). Name another encoding."
        ) from None


def convert_sheet_to_csv(file: File, input_path: str, output_path: Path) -> None:
    """Write one sheet of the workbook `input_path` to `output_path` as CSV.

    Use `file.sheet` if it is set, and otherwise the only visible sheet that contains a table.
    """
    try:
        import python_calamine as calamine
    except ImportError as error:
        raise SqltreeError(
            "A workbook needs python-calamine. Install sqltree with its extra `xlsx`."
        ) from error
    try:
        with calamine.CalamineWorkbook.from_path(input_path) as workbook:
            if file.sheet and file.sheet not in workbook.sheet_names:
                raise make_not_found_error("sheet", file.sheet, workbook.sheet_names)
            visible_names = [
                metadata.name
                for metadata in workbook.sheets_metadata
                if metadata.visible == calamine.SheetVisibleEnum.Visible
                and metadata.typ == calamine.SheetTypeEnum.WorkSheet
            ]
            sheet_names = [file.sheet] if file.sheet else visible_names
            sheets = [workbook.get_sheet_by_name(name, load_merged_cells=True) for name in sheet_names]
            # If some sheet has several columns, the single-column sheets are assumed to be notes.
            multi_column_sheets = [sheet for sheet in sheets if sheet.width > 1]
            data_sheets = multi_column_sheets or [sheet for sheet in sheets if sheet.height]
    except calamine.CalamineError as error:
        raise SqltreeError(
            f"It is not a readable workbook ({error}). Save it again as .xlsx, with no password."
        ) from error
    if len(data_sheets) > 1:
        sheet_names = [sheet.name for sheet in data_sheets]
        raise SqltreeError(
            f"It has the sheets {', '.join(map(repr, sheet_names))}. "
            f"Choose one: {format_option_usage('sheet', sheet_names[0])}."
        )
    with output_path.open("w", encoding="utf-8", newline="") as output_file:
        for sheet in data_sheets:
            _check_formulas_have_values(input_path, sheet.name)
            rows = sheet.to_python(skip_empty_area=False)
            _fill_merged_cells(rows, sheet.merged_cell_ranges or [])
            _, first_column_index = sheet.start or (0, 0)
            csv.writer(output_file).writerows(
                [_convert_cell(cell, file.decimal) for cell in row[first_column_index:]] for row in rows
            )


def _check_formulas_have_values(workbook_path: str, sheet_name: str) -> None:
    """Raise SqltreeError if the sheet has a formula with no saved value, which calamine reads as an empty cell."""
    with ZipFile(workbook_path) as archive:
        sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        relationship_id = next(
            sheet.get(_RELATIONSHIP_ID_ATTRIBUTE) for sheet in sheets if sheet.get("name") == sheet_name
        )
        for relationship in ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels")):
            if relationship.get("Id") != relationship_id:
                continue
            sheet_xml = archive.read(posixpath.join("/xl", relationship.attrib["Target"]).lstrip("/"))
            if formula_match := re.search(_UNSAVED_FORMULA_PATTERN, sheet_xml):
                raise SqltreeError(
                    f"The formula in cell {formula_match[1].decode()} of the sheet {sheet_name!r} has no saved value. "
                    "Open the workbook in a spreadsheet program, and save it."
                )


def _fill_merged_cells(rows: list[list[Any]], merged_ranges: list[_CellRange]) -> None:
    """Copy the value of each of `merged_ranges`, which only its first cell stores, to its other cells in `rows`.

    A range that spans columns is a title or a note, and is left as it is, if it is alone in its row or if no
    earlier row has several values and no such range.
    """
    spanning_row_indices = {first[0] for first, last in merged_ranges if first[1] < last[1]}

    def has_several_values(row_index: int) -> bool:
        return sum(cell != "" for cell in rows[row_index]) > 1

    plain_row_indices = (index for index in range(len(rows)) if index not in spanning_row_indices)
    header_index = next(filter(has_several_values, plain_row_indices), 0)
    for (first_row, first_column), (last_row, last_column) in sorted(merged_ranges):
        if first_row >= len(rows) or first_column >= len(rows[0]):
            continue
        if first_column < last_column and (first_row < header_index or not has_several_values(first_row)):
            continue
        for row in rows[first_row : last_row + 1]:
            for column_index in range(first_column, min(last_column + 1, len(row))):
                row[column_index] = rows[first_row][first_column]


def _convert_cell(cell: object, decimal_mark: str | None) -> object:
    """Return a workbook cell's value in a form that type inference reads correctly, given the option `decimal_mark`."""
    if not isinstance(cell, float):
        return cell
    if cell.is_integer() and abs(cell) < 2**53:  # a workbook stores every number as a double
        return int(cell)
    has_three_decimals = str(cell)[-4:-3] == "."
    # Where a comma marks decimals, the point in 1.234 would separate thousands.
    return f"{cell}0" if has_three_decimals and decimal_mark == "," else cell
