"""Post-hoc corrections of logits, as scikit-learn transformers and for ``adjust=``."""

from svckit.adjust._base import Adjuster
from svckit.adjust._ensemble import Ensemble, GeneralizedLogitAdjustment, SADEAggregate
from svckit.adjust._names import adjuster_names, make_adjuster
from svckit.adjust._rebalance import LogitAdjustment, RescaleWeights, TauNormalize
from svckit.adjust._scaling import LWS, MatrixScaling, VectorScaling
from svckit.adjust._temperature import ConfTS, TemperatureScaling
from svckit.adjust._unlabeled import EMPrior, LearnedCostSinkhorn, SinkhornAdjustment

__all__ = [
    "LWS",
    "Adjuster",
    "ConfTS",
    "EMPrior",
    "Ensemble",
    "GeneralizedLogitAdjustment",
    "LearnedCostSinkhorn",
    "LogitAdjustment",
    "MatrixScaling",
    "RescaleWeights",
    "SADEAggregate",
    "SinkhornAdjustment",
    "TauNormalize",
    "TemperatureScaling",
    "VectorScaling",
    "adjuster_names",
    "make_adjuster",
]
