"""Infer the `ValidationUnit` of a source from aggregates over a bounded hash sample of its rows.

`sample` draws and profiles the sample, `keys` looks for an entity key in it, and `patterns` tells copies and
tables of counts from rows that coincide by chance. `screening` spares most large sources the sample, and
`inference` combines them all.
"""

from sqltree.training.unit_inference.inference import infer_validation_unit
from sqltree.training.unit_inference.sample import list_key_candidates

__all__ = ["infer_validation_unit", "list_key_candidates"]
