"""Calibrations turn true-label scores into thresholds. Pass one as ``coverage=``."""

from collections.abc import Callable
from functools import partial

from sklearn.base import clone

from svckit._blocks.context import FitContext
from svckit._blocks.dataset import RowDataset
from svckit.calibration._base import Calibration, ScoredRows
from svckit.calibration._fuzzy import Fuzzy
from svckit.calibration._grouped import Clustered, Mondrian
from svckit.calibration._guarantee import Guarantee
from svckit.calibration._macro import Macro
from svckit.calibration._online import ACI
from svckit.calibration._per_class import RC3P, ClassWise, InterpQ
from svckit.calibration._pooled import PAC, Marginal
from svckit.calibration._quantile import conformal_quantile
from svckit.calibration._risk import RiskControl
from svckit.calibration._weighted import CovariateWeighted, LabelWeighted
from svckit.validation import ParameterError, make_unknown_name_error

__all__ = [
    "ACI",
    "PAC",
    "RC3P",
    "Calibration",
    "ClassWise",
    "Clustered",
    "CovariateWeighted",
    "FitContext",
    "Fuzzy",
    "Guarantee",
    "InterpQ",
    "LabelWeighted",
    "Macro",
    "Marginal",
    "Mondrian",
    "RiskControl",
    "RowDataset",
    "ScoredRows",
    "conformal_quantile",
    "coverage_names",
]

_FACTORIES: dict[str, Callable[[], Calibration]] = {
    cls.name: cls
    for cls in (
        *(Marginal, Macro, ClassWise, Mondrian, Clustered, RC3P, InterpQ, Fuzzy),
        *(CovariateWeighted, PAC, RiskControl, ACI),
    )
}
_FACTORIES["macro_all"] = partial(Macro, unseen="include")


def coverage_names() -> list[str]:
    """List the names that ``coverage=`` accepts.

    Returns
    -------
    list of str
    """
    return list(_FACTORIES)


def make_calibration(
    coverage: str | Calibration, confidence: float | None = None, has_class_alphas: bool = False
) -> Calibration:
    """Return an unfitted calibration for a name or an object.

    `has_class_alphas` says that `alpha` will be an array with one error rate per class.
    """
    calibration = clone(coverage) if isinstance(coverage, Calibration) else _create(coverage)
    if has_class_alphas and type(calibration) is Marginal:
        calibration = ClassWise()
    if has_class_alphas and not calibration.supports_class_alphas:
        raise ParameterError(
            f"An alpha per class needs a threshold per class, which coverage={calibration.name!r} "
            "does not calibrate. Use coverage='class_wise', or pass one alpha.",
            parameter="alpha",
        )
    if confidence is not None:
        calibration.set_confidence(confidence)
    return calibration


def _create(name: object) -> Calibration:
    if isinstance(name, str) and name in _FACTORIES:
        return _FACTORIES[name]()
    if isinstance(name, float):
        raise ParameterError(
            f"coverage names a kind of guarantee, such as 'macro'. For a level of {name}, "
            f"pass alpha={1 - name:.3g}.",
            parameter="coverage",
        )
    if isinstance(name, str) and name == LabelWeighted.name:
        LabelWeighted().check_target()
    raise make_unknown_name_error("coverage", name, _FACTORIES)
