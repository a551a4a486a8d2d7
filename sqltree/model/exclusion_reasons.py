"""The reasons for which training excludes a row. They are the keys of `rows_left_out` in saved models."""

NULL_TARGET = "the target is NULL"
NULL_WEIGHT = "the weight is NULL"
ZERO_WEIGHT = "the weight is 0"
NO_EXPOSURE = "the exposure is NULL or 0"
ALL_FEATURES_NULL = "every feature is NULL"
