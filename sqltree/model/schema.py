"""The features of a model, which are columns or derivations of columns, and the target that it predicts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum
from functools import cached_property

from sqltree.errors import make_not_found_error
lazy from sqltree.model.related import RelatedDerivation

# A value of a column. Dates and times are ISO 8601 strings, in UTC if the column has a time zone.
Value = bool | int | float | Decimal | str


class DataType(StrEnum):
    """The type of a column, which determines how its values are compared and written as SQL literals."""

    FLOAT = "float"
    INTEGER = "integer"
    DECIMAL = "decimal"
    BOOLEAN = "boolean"
    TEXT = "text"
    DATE = "date"
    TIME = "time"
    TIMESTAMP = "timestamp"
    TIMESTAMP_NS = "timestamp_ns"
    TIMESTAMP_TZ = "timestamp_tz"

    @cached_property
    def is_numeric(self) -> bool:
        return self in (DataType.FLOAT, DataType.INTEGER, DataType.DECIMAL)

    @cached_property
    def is_temporal(self) -> bool:
        return not self.is_numeric and self not in (DataType.BOOLEAN, DataType.TEXT)


TIMESTAMP_TYPES = (DataType.TIMESTAMP, DataType.TIMESTAMP_NS, DataType.TIMESTAMP_TZ)


class FeatureType(StrEnum):
    """How the learner splits a feature."""

    NUMERIC = "numeric"  # at thresholds
    CATEGORICAL = "categorical"  # into arbitrary sets of values
    ORDINAL = "ordinal"  # into sets of values that are adjacent in a user-declared order


class TextNormalization(StrEnum):
    """A transformation that training applied to a text column, and that scoring must therefore repeat."""

    TRIM = "trim"  # removes leading and trailing spaces; a blank value becomes NULL
    NFC = "nfc"  # Unicode Normalization Form C


@dataclass(frozen=True)
class InputColumn:
    """A column that a model reads from a source, with the type that it had in training."""

    name: str
    data_type: DataType


class DatePart(StrEnum):
    """An integer field of a date or timestamp. It is in UTC for a zoned timestamp, and NULL for an infinite one."""

    HOUR = "hour"  # 0 to 23
    DAY_OF_WEEK = "day_of_week"  # ISO 8601: 1 is Monday and 7 is Sunday
    MONTH = "month"  # 1 to 12

    def applies_to(self, data_type: DataType) -> bool:
        """Return whether this part can be derived from a column of `data_type`."""
        if data_type is DataType.DATE:
            return self is not DatePart.HOUR
        return data_type in TIMESTAMP_TYPES


@dataclass(frozen=True)
class DatePartDerivation:
    """The definition of a derived feature: one `part` (hour, day of week or month) of a date or timestamp `column`."""

    part: DatePart
    column: InputColumn

    @property
    def data_type(self) -> DataType:
        """The type of the derived values."""
        return DataType.INTEGER

    @property
    def input_columns(self) -> tuple[InputColumn, ...]:
        return (self.column,)

    def format_name(self, format_column: Callable[[str], str] = str) -> str:
        """Return a name such as `month(ordered_at)`, with `format_column` applied to the column's name."""
        return f"{self.part}({format_column(self.column.name)})"


# How a feature is computed, as data. Every kind has the members data_type, input_columns and format_name.
type Derivation = DatePartDerivation | RelatedDerivation


@dataclass(frozen=True)
class Feature:
    """A value that a model can split on: the source's column `name`, or else the result of `derivation`.

    `text_normalizations` lists only those that changed some training value, so it is empty for clean text.
    """

    name: str
    data_type: DataType
    feature_type: FeatureType
    derivation: Derivation | None = None
    text_normalizations: tuple[TextNormalization, ...] = ()

    @property
    def input_columns(self) -> tuple[InputColumn, ...]:
        """The columns that this feature's SQL reads. For an aggregate of related rows, a join first adds one."""
        if self.derivation:
            return self.derivation.input_columns
        return (InputColumn(self.name, self.data_type),)


def make_date_part_feature(part: DatePart, column: InputColumn, feature_type: FeatureType) -> Feature:
    """Return the feature that is `part` of `column`, with a name such as `day_of_week(ordered_at)`."""
    derivation = DatePartDerivation(part, column)
    return Feature(derivation.format_name(), derivation.data_type, feature_type, derivation)


def list_input_columns(features: Iterable[Feature]) -> tuple[InputColumn, ...]:
    """Return the distinct columns that `features` read, in order of first use."""
    return tuple(dict.fromkeys(column for feature in features for column in feature.input_columns))


@dataclass(frozen=True)
class Target:
    """The column that a model predicts.

    Attributes:
        sql_type: The SQL type to which predictions are cast.
        classes: The class labels; empty for regression.
        ordered: Whether the classes are ordinal.
        priors: The prior probability of each class, if the user set priors.
        decisions: The labels that the model can predict. Without `payoff` they equal `classes`.
        payoff: The profit, or negated loss, of each decision, indexed `[actual class][decision]`.
    """

    name: str
    data_type: DataType
    sql_type: str
    classes: tuple[Value, ...] = ()
    ordered: bool = False
    priors: tuple[float, ...] | None = None
    decisions: tuple[Value, ...] = ()
    payoff: tuple[tuple[float, ...], ...] | None = None

    @property
    def is_regression(self) -> bool:
        return not self.classes

    @property
    def decisions_are_classes(self) -> bool:
        return self.decisions == self.classes

    @property
    def payoff_scale(self) -> float:
        """The largest absolute profit or loss in the payoff matrix, or 1 if there is no matrix or it is all zeros."""
        return (
            max(
                abs(payoff_value)
                for class_payoffs in self.payoff or [[1.0]]
                for payoff_value in class_payoffs
            )
            or 1.0
        )

    def get_class_index(self, label: object) -> int:
        """Return the index of `label` in `classes`, or raise `SqltreeError` if it is not a class."""
        return find_value_index(label, self.classes, "class", f"the target {self.name!r}")

    def compute_expected_payoffs(self, probabilities: Sequence[float]) -> tuple[float, ...]:
        """Return the expected profit of each label that the model can predict, given the class `probabilities`.

        Without a payoff matrix, these are the probabilities themselves.
        """
        if self.payoff is None:
            return tuple(probabilities)
        return tuple(
            sum(
                probability * payoff
                for probability, payoff in zip(probabilities, decision_payoffs, strict=True)
            )
            for decision_payoffs in zip(*self.payoff, strict=True)
        )

    def choose_decision(self, probabilities: Sequence[float]) -> int:
        """Return the index, in `decisions` (the predictable labels), of the one with the highest expected payoff
        under the class `probabilities`.

        Payoffs within a relative tolerance of 1e-9 are tied, and the lowest index wins a tie.
        """
        payoffs = self.compute_expected_payoffs(probabilities)
        tie_threshold = max(payoffs) - 1e-9 * self.payoff_scale
        return next(
            decision_index for decision_index, payoff in enumerate(payoffs) if payoff >= tie_threshold
        )

    def choose_class(self, probabilities: Sequence[float]) -> int:
        """Return the index of the class with the highest expected payoff under the class `probabilities`.

        If there is no payoff matrix, or its columns are actions other than the classes, this is the most probable
        class.
        """
        if self.decisions_are_classes:
            return self.choose_decision(probabilities)
        return probabilities.index(max(probabilities))


def format_value(value: object) -> str:
    """Return `value` as unquoted text: booleans in lower case, floats without ".0", decimals without exponent."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return repr(float(value)).removesuffix(".0")
    return format(value, "f") if isinstance(value, Decimal) else str(value)


def find_value_index(value: object, values: Sequence[Value], value_description: str, location: str) -> int:
    """Return the index of the first item of `values` that equals `value` or has the same text.

    Text matches because JSON keys and command-line arguments are always strings. If nothing matches, raise a
    `SqltreeError` that names `value_description` (such as "class") and `location` (such as "the target 'y'").
    """
    for index, listed_value in enumerate(values):
        if listed_value == value or format_value(value) in (format_value(listed_value), str(listed_value)):
            return index
    raise make_not_found_error(value_description, value, map(format_value, values), location)
