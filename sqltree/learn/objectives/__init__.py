"""Training objectives: the statistics that each row contributes, and the quantities derived from their sums.

To add an objective for a numeric target, subclass `NumericObjective`.
"""

from sqltree.learn.objectives.base import NodeSummary, Objective
from sqltree.learn.objectives.boosting_losses import BoostingLoss, LossDerivatives, ScoreColumns
from sqltree.learn.objectives.classification import Classification
from sqltree.learn.objectives.numeric import NumericObjective
from sqltree.learn.objectives.quantization import compute_quantization_step, quantize_sql
from sqltree.learn.objectives.second_order import PackedSecondOrderLoss, SecondOrderLoss
from sqltree.learn.objectives.squared_error import SquaredError
from sqltree.learn.objectives.winsorized import WinsorizedSquaredError

__all__ = [
    "BoostingLoss",
    "Classification",
    "LossDerivatives",
    "NodeSummary",
    "NumericObjective",
    "Objective",
    "PackedSecondOrderLoss",
    "ScoreColumns",
    "SecondOrderLoss",
    "SquaredError",
    "WinsorizedSquaredError",
    "compute_quantization_step",
    "quantize_sql",
]
