"""Choosing the type of a text column from the formats that its values match.

When two formats match and give different values, the result is an ambiguity that the user must resolve.
This module runs no queries: `column_profiling` collects the profiles.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from sqltree.sources.files.options import File, format_option_usage
from sqltree.sources.files.value_formats import (
    COMMA_FLOAT,
    CONTAINS_COMMA,
    CONTAINS_POINT,
    CONTAINS_TIME,
    DATE_FORMATS,
    NUMBER_FORMATS,
    NUMERIC_CODE,
    POINT_FLOAT,
    RESEMBLES_NUMBER_OR_DATE,
    UNAMBIGUOUS_FORMATS,
    ValueFormat,
    build_date_format,
)

_CONTAINS_FORMAT_BY_DECIMAL_MARK = {".": CONTAINS_POINT, ",": CONTAINS_COMMA}
_OTHER_DECIMAL_MARK = {".": ",", ",": "."}
# A column whose distinct numbers or dates exceed this count and reach this fraction is not categorical.
_MAX_NUMBER_OR_DATE_CATEGORIES = 20
_MIN_PARSABLE_FRACTION = 0.9
_SHORT_MARKER_PATTERN = r"[^\d@]{1,8}|.{1,3}"  # such as unknown, or 2+


class TypeAmbiguity(NamedTuple):
    """A message saying that a column's type may have been inferred wrongly, and which option resolves it."""

    message: str
    is_fatal: bool  # if true, using the column is an error; otherwise the message becomes a note


class ValueGroup(NamedTuple):
    """The distinct values of a column that match exactly the same set of formats."""

    formats: frozenset[ValueFormat]
    distinct_count: int
    example: str


@dataclass(frozen=True)
class TextProfile:
    """The distinct non-missing values of a text column, grouped by the formats that they match."""

    groups: list[ValueGroup]
    is_clean: bool  # no cell has padding or an NA marker, so a plain CAST (faster to plan) is enough

    @property
    def distinct_count(self) -> int:
        return sum(group.distinct_count for group in self.groups)

    def count_matches(self, value_format: ValueFormat) -> int:
        """Return the number of distinct values that match `value_format`."""
        return sum(group.distinct_count for group in self.groups if value_format in group.formats)

    def matches_format(self, value_format: ValueFormat) -> bool:
        """Return whether every value matches `value_format`."""
        return all(value_format in group.formats for group in self.groups)

    def get_example(self, value_format: ValueFormat, matching: bool = True) -> str:
        """Return the smallest value that matches `value_format`, or that does not if `matching` is false."""
        return min(group.example for group in self.groups if (value_format in group.formats) == matching)

    def find_number_formats(self) -> dict[str, ValueFormat]:
        """Return, by decimal mark, the simplest number format that every value matches."""
        return {
            number_format.decimal_mark: number_format
            for number_format in reversed(NUMBER_FORMATS)
            if self.matches_format(number_format)
        }


class InferredType(NamedTuple):
    """The result of type inference for one text column."""

    value_format: ValueFormat | None = None  # None if the column remains text
    narrowed_type: str = ""  # a narrower SQL type that holds every value, such as DATE for TIMESTAMP
    ambiguity: TypeAmbiguity | None = None
    unparsable_value: str | None = None  # an example of the values that force the column to remain text
    is_clean: bool = False  # as in `TextProfile`


@dataclass(frozen=True)
class TypeInferrer:
    """Infers the SQL types of one file's text columns from the number and date formats that their values match."""

    file: File
    default_decimal_mark: str  # suggested by the delimiter
    observed_decimal_marks: frozenset[str] = frozenset()  # those that some column uses unambiguously

    @property
    def user_date_formats(self) -> tuple[ValueFormat, ...]:
        """The format for the file's `date_format` option, or an empty tuple if that is unset."""
        return (build_date_format(self.file.date_format),) if self.file.date_format else ()

    @property
    def date_formats(self) -> tuple[ValueFormat, ...]:
        return self.user_date_formats + DATE_FORMATS

    def detect_decimal_marks(self, profiles: Mapping[str, TextProfile]) -> Self:
        """Return a copy that records which decimal marks ("." or ",") some column uses unambiguously.

        `profiles` gives, by column name, the formats that the column's values match.
        """
        decimal_marks: set[str] = set()
        for profile in profiles.values():
            number_formats = profile.find_number_formats()
            if len(number_formats) == 1:
                decimal_marks.update(
                    decimal_mark
                    for decimal_mark in number_formats
                    if profile.count_matches(_CONTAINS_FORMAT_BY_DECIMAL_MARK[decimal_mark])
                )
        return replace(self, observed_decimal_marks=frozenset(decimal_marks))

    def infer_type(self, name: str, profile: TextProfile) -> InferredType:
        """Infer a text column's type from `profile`, the formats that its values match. `name` is used only in
        messages.
        """
        return self._choose_type(name, profile)._replace(is_clean=profile.is_clean)

    def _choose_type(self, name: str, profile: TextProfile) -> InferredType:
        if not profile.groups:
            return InferredType()
        if date_formats := list(filter(profile.matches_format, self.user_date_formats)):
            return _infer_date_type(name, profile, date_formats)
        if value_format := next(filter(profile.matches_format, UNAMBIGUOUS_FORMATS), None):
            return InferredType(None if value_format.sql_type == "VARCHAR" else value_format)
        if number_formats := profile.find_number_formats():
            return self._infer_number_type(name, profile, number_formats)
        if date_formats := list(filter(profile.matches_format, self.date_formats)):
            return _infer_date_type(name, profile, date_formats)
        if profile.matches_format(NUMERIC_CODE):
            return InferredType()
        return self._diagnose_text_column(name, profile)

    def _infer_number_type(
        self, name: str, profile: TextProfile, formats_by_mark: dict[str, ValueFormat]
    ) -> InferredType:
        """Return the numeric type of the text column `name`, or a fatal ambiguity if its decimal mark is undecidable.

        `formats_by_mark` has, for each possible decimal mark, the number format that all values in `profile` match.
        """
        observed_separator = next(
            (
                separator
                for separator in ".,"
                if profile.count_matches(_CONTAINS_FORMAT_BY_DECIMAL_MARK[separator])
            ),
            None,
        )
        if len(formats_by_mark) == 1 or observed_separator is None:
            decimal_mark = next(iter(formats_by_mark))
        elif resolved_mark := self.file.decimal or self._resolve_decimal_mark(observed_separator):
            decimal_mark = resolved_mark
        else:
            message = (
                f"The column {name!r} holds "
                f"{profile.get_example(_CONTAINS_FORMAT_BY_DECIMAL_MARK[observed_separator])!r}, whose "
                f"{observed_separator!r} may mark decimals or thousands. Name the decimal mark: "
                f"{format_option_usage('decimal', observed_separator)} or {_OTHER_DECIMAL_MARK[observed_separator]!r}."
            )
            return InferredType(ambiguity=TypeAmbiguity(message, is_fatal=True))
        number_format = formats_by_mark[decimal_mark]
        is_integer = (
            number_format not in (POINT_FLOAT, COMMA_FLOAT)
            and "%" not in number_format.pattern
            and not profile.count_matches(_CONTAINS_FORMAT_BY_DECIMAL_MARK[decimal_mark])
        )
        return InferredType(number_format, "BIGINT" if is_integer else "")

    def _resolve_decimal_mark(self, observed_separator: str) -> str | None:
        """Return the decimal mark for values such as 1.234, whose `observed_separator` could also separate thousands.

        Return None if the file's delimiter and its other columns do not determine the mark.
        """
        observed_marks = self.observed_decimal_marks
        if observed_separator == self.default_decimal_mark:
            return None if observed_marks == {_OTHER_DECIMAL_MARK[observed_separator]} else observed_separator
        return next(iter(observed_marks)) if len(observed_marks) == 1 else None

    def _diagnose_text_column(self, name: str, profile: TextProfile) -> InferredType:
        """Return the text type for the column `name`, whose values do not all match one number or date format.

        If most of them look like numbers or dates, the result includes a warning or an error that cites one that does
        not.
        """
        candidate_formats = [
            value_format
            for value_format in (*UNAMBIGUOUS_FORMATS, *NUMBER_FORMATS, *self.date_formats)
            if value_format.sql_type not in ("BOOLEAN", "VARCHAR")
        ]
        best_format = max(candidate_formats, key=profile.count_matches)
        match_count = profile.count_matches(best_format)
        unparsable_value = profile.get_example(best_format, matching=False)
        na_option_usage = format_option_usage("na", unparsable_value)
        if (
            match_count > _MAX_NUMBER_OR_DATE_CATEGORIES
            and match_count >= _MIN_PARSABLE_FRACTION * profile.distinct_count
        ):
            type_description = "number" if best_format.sql_type in ("BIGINT", "DOUBLE") else "date or time"
            message = (
                f"The column {name!r} holds {unparsable_value!r} where other rows have a {type_description} such as "
                f"{profile.get_example(best_format)!r}. Correct it; or if it means missing, pass {na_option_usage}; "
                f"or if the column holds codes, {format_option_usage('text', name)}."
            )
            return InferredType(
                ambiguity=TypeAmbiguity(message, is_fatal=True), unparsable_value=unparsable_value
            )
        if profile.count_matches(RESEMBLES_NUMBER_OR_DATE) > profile.distinct_count / 2:
            # This message is stored with the model, so it quotes no value that could be personal data.
            is_marker = re.fullmatch(_SHORT_MARKER_PATTERN, unparsable_value)
            message = (
                f"The column {name!r} was read as text, since {repr(unparsable_value) if is_marker else 'a value'} is "
                f"not a plain number or date. If that means missing, pass "
                f"{na_option_usage if is_marker else 'it as the option na of sqltree.File [--na]'}."
            )
            return InferredType(
                ambiguity=TypeAmbiguity(message, is_fatal=False), unparsable_value=unparsable_value
            )
        return InferredType(unparsable_value=unparsable_value if match_count else None)


def _infer_date_type(name: str, profile: TextProfile, matching_formats: list[ValueFormat]) -> InferredType:
    """Return the DATE or TIMESTAMP type for the text column `name`, whose values all match `matching_formats`.

    If those formats disagree on the order of day, month and year, return a fatal ambiguity instead.
    """
    # "May" matches both %b and %B, which is not an ambiguity.
    first_format, *other_formats = dict.fromkeys(
        value_format.date_format.replace("%B", "%b") for value_format in matching_formats
    )
    if other_formats:
        message = (
            f"The column {name!r} holds {profile.get_example(matching_formats[0])!r}, and none of its dates shows "
            f"the order of day, month and year. Name it: {format_option_usage('date_format', first_format)} or "
            f"{' or '.join(map(repr, other_formats))}."
        )
        return InferredType(ambiguity=TypeAmbiguity(message, is_fatal=True))
    has_time = profile.count_matches(CONTAINS_TIME) or "%M" in first_format
    return InferredType(matching_formats[0], "" if has_time else "DATE")
