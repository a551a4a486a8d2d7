"""Supported file formats, and the `File` class that holds a path and its parsing options."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from enum import StrEnum
from typing import Any

from sqltree.errors import SqltreeError
from sqltree.keywords import check_keywords


class FileFormat(StrEnum):
    """A supported file format. Each value is a regular expression that matches its file extensions."""

    CSV = r"(csv|tsv|txt)(\.gz|\.zst)?"
    JSON = r"(jsonl|ndjson|json)(\.gz|\.zst)?"
    PARQUET = "parquet"
    WORKBOOK = "xlsx|xlsm"


def detect_file_format(path: str) -> FileFormat | None:
    """Return the format that the extension of `path` indicates, or None if it is not supported."""
    for file_format in FileFormat:
        if re.search(rf"\.({file_format})$", path, re.IGNORECASE):
            return file_format
    return None


def is_file_name(text: str) -> bool:
    """Return whether `text` ends with the extension of a supported file format."""
    return detect_file_format(text) is not None


@dataclass(frozen=True)
class FileOption:
    """The declaration of one keyword of `File`, used for validation and to generate its CLI flag."""

    formats: tuple[FileFormat, ...]  # the formats to which the option applies
    help: str
    choices: tuple[str, ...] = ()  # empty if the value is not restricted
    is_list: bool = False
    is_integer: bool = False


def _declare_option(option: FileOption) -> Any:
    """Return a dataclass field that carries `option` and is unset (None, or an empty tuple) by default."""
    return field(default=() if option.is_list else None, metadata={"option": option})


_CSV_FORMATS = (FileFormat.CSV,)
_TABULAR_FORMATS = (FileFormat.CSV, FileFormat.WORKBOOK)
_UNTYPED_FORMATS = (*_TABULAR_FORMATS, FileFormat.JSON)


@dataclass(frozen=True)
class File:
    """A file or glob pattern to use as a source, with options that control how it is parsed.

    A plain path is enough for most files. When a file is ambiguous, the error names the option to pass.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    delimiter: str | None = _declare_option(FileOption(_CSV_FORMATS, "The character between fields."))
    encoding: str | None = _declare_option(
        FileOption((FileFormat.CSV, FileFormat.JSON), "Such as cp1252 or utf-16, if not UTF-8.")
    )
    sheet: str | None = _declare_option(FileOption((FileFormat.WORKBOOK,), "The name of the sheet to read."))
    skip: int | None = _declare_option(
        FileOption(_TABULAR_FORMATS, "The number of lines above the column names.", is_integer=True)
    )
    names: Sequence[str] = _declare_option(
        FileOption(_TABULAR_FORMATS, "The column names, in order, if the file has none.", is_list=True)
    )
    ragged: str | None = _declare_option(
        FileOption(
            _CSV_FORMATS, "Skip lines of the wrong length, or pad short ones with NULL.", ("skip", "pad")
        )
    )
    totals: str | None = _declare_option(
        FileOption(_TABULAR_FORMATS, "What to do with rows that start with Total.", ("skip", "keep"))
    )
    decimal: str | None = _declare_option(
        FileOption(_UNTYPED_FORMATS, "The decimal mark. The other then groups thousands.", (".", ","))
    )
    date_format: str | None = _declare_option(
        FileOption(_UNTYPED_FORMATS, "Such as %d/%m/%Y. A time of day may follow it.")
    )
    na: Sequence[str] = _declare_option(
        FileOption(_UNTYPED_FORMATS, "Values that mean missing, in any column.", is_list=True)
    )
    text: Sequence[str] = _declare_option(
        FileOption(_UNTYPED_FORMATS, "Columns to keep as text, whatever they look like.", is_list=True)
    )

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise SqltreeError(f"A File needs a path, not a {type(self.path).__name__}.")
        for option_name, option in FILE_OPTIONS.items():
            option_value = getattr(self, option_name)
            if option.is_list:
                option_value = _convert_to_strings(option_value)
                object.__setattr__(self, option_name, option_value)
            if option_value != (() if option.is_list else None):
                _validate_option(option_name, option, option_value)
                if self.format not in option.formats:
                    raise SqltreeError(
                        f"The option {option_name} does not apply to {self.name!r}. Leave it out."
                    )
        if self.delimiter in ("\\t", "tab"):  # a literal tab is hard to type in a shell
            object.__setattr__(self, "delimiter", "\t")
        if self.date_format and "%" not in self.date_format:
            raise SqltreeError(f"date_format must be such as '%d/%m/%Y', not {self.date_format!r}.")
        if self.delimiter and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise SqltreeError(f"delimiter must be one character, or 'tab', not {self.delimiter!r}.")

    def __fspath__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        """The path as a string."""
        return os.fspath(self.path)

    @property
    def format(self) -> FileFormat:
        """The format indicated by the extension. An unknown extension means CSV if `delimiter` is set."""
        file_format = detect_file_format(self.name) or (FileFormat.CSV if self.delimiter else None)
        if file_format is None:
            raise SqltreeError(
                f"Cannot tell the format of {self.name!r}. Use a .csv, .tsv, .jsonl, .parquet or .xlsx file, "
                f"or for other delimited text pass {format_option_usage('delimiter', ',')}."
            )
        return file_format


File.__init__ = check_keywords(File.__init__)  # type: ignore[method-assign]

FILE_OPTIONS: dict[str, FileOption] = {
    file_field.name: file_field.metadata["option"] for file_field in fields(File) if file_field.metadata
}


def _convert_to_strings(value: object) -> tuple[str, ...]:
    """Convert None, a single value or a collection to a tuple of strings."""
    if value is None:
        return ()
    return tuple(map(str, value)) if isinstance(value, list | tuple | set) else (str(value),)


def _validate_option(name: str, option: FileOption, value: object) -> None:
    if option.choices and value not in option.choices:
        raise SqltreeError(f"{name} must be {' or '.join(map(repr, option.choices))}, not {value!r}.")
    if option.is_integer:
        if not (type(value) is int and value >= 0):
            raise SqltreeError(f"{name} must be a whole number of lines, not {value!r}.")
    elif not (value and isinstance(value, str | tuple)):
        raise SqltreeError(f"{name} must be a non-empty string, not {value!r}.")


def format_option_flag(name: str) -> str:
    """Return the CLI flag for a Python keyword: `--date-format` for `date_format`."""
    return f"--{name.replace('_', '-')}"


def format_option_usage(name: str, value: str | int) -> str:
    """Return text for an error message that shows how to set a `File` option in Python and in the CLI."""
    return f"sqltree.File(..., {name}={value!r}) [{format_option_flag(name)} {shlex.quote(str(value))}]"
