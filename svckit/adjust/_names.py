"""The registry of adjuster names."""

from svckit.adjust._base import Adjuster
from svckit.adjust._ensemble import Ensemble, GeneralizedLogitAdjustment, SADEAggregate
from svckit.adjust._rebalance import LogitAdjustment, RescaleWeights, TauNormalize
from svckit.adjust._scaling import LWS, MatrixScaling, VectorScaling
from svckit.adjust._temperature import ConfTS, TemperatureScaling
from svckit.adjust._unlabeled import EMPrior, LearnedCostSinkhorn, SinkhornAdjustment
from svckit.validation import make_unknown_name_error

_ADJUSTERS: dict[str, type[Adjuster]] = {
    "temperature_scaling": TemperatureScaling,
    "vector_scaling": VectorScaling,
    "matrix_scaling": MatrixScaling,
    "confts": ConfTS,
    "posthoc_logit_adjustment": LogitAdjustment,
    "tau_normalize": TauNormalize,
    "rescale_weights": RescaleWeights,
    "lws": LWS,
    "sinkhorn_adjustment": SinkhornAdjustment,
    "learned_cost_sinkhorn": LearnedCostSinkhorn,
    "em_prior": EMPrior,
    "zero_shot_ensemble": Ensemble,
    "generalized_logit_adjustment": GeneralizedLogitAdjustment,
    "sade_aggregate": SADEAggregate,
}
_ALIASES = {
    "temperature": "temperature_scaling",
    "vector": "vector_scaling",
    "matrix": "matrix_scaling",
    "logit_adjustment": "posthoc_logit_adjustment",
    "tau_norm": "tau_normalize",
    "sinkhorn": "sinkhorn_adjustment",
    "otlm": "learned_cost_sinkhorn",
    "em": "em_prior",
    "ensemble": "zero_shot_ensemble",
    "gla": "generalized_logit_adjustment",
    "sade": "sade_aggregate",
}


def adjuster_names() -> list[str]:
    """Return the full name of every adjuster; `make_adjuster` also takes short aliases."""
    return list(_ADJUSTERS)


def make_adjuster(name: str, **params: object) -> Adjuster:
    """Build an unfitted adjuster from its name and parameters.

    Parameters
    ----------
    name : str
        One of `adjuster_names`, or a short alias such as "temperature".
    **params
        The parameters of the adjuster's class.

    Returns
    -------
    Adjuster

    Examples
    --------
    >>> make_adjuster("confts", alpha=0.05)
    ConfTS(alpha=0.05)
    """
    adjuster = _ADJUSTERS.get(_ALIASES.get(name, name))
    if adjuster is None:
        raise make_unknown_name_error("adjuster", name, [*_ADJUSTERS, *_ALIASES])
    return adjuster(**params)
