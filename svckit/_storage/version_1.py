"""Migration from format version 1, which stored class names and ``vars()``.

The tables describe released files, so they never change.
"""

from svckit._storage import registry
from svckit._storage.registry import UNSET, Serializable

_TAGS = {
    "Omitted": "omitted",
    "LAC": "score.lac",
    "PAS": "score.pas",
    "Margin": "score.margin",
    "RAPS": "score.raps",
    "APS": "score.aps",
    "SAPS": "score.saps",
    "TopK": "score.top_k",
    "Rank": "score.rank",
    "PlainRank": "score.plain_rank",
    "Entmax": "score.entmax",
    "SOCOP": "score.socop",
    "KNN": "score.knn",
    "TACP": "score.tacp",
    "ClassSimilarity": "score.class_similarity",
    "Energy": "score.energy",
    "LearnedScore": "score.learned",
    "Prototypes": "score.prototypes",
    "FixedTopK": "rule.fixed_top_k",
    "PointwiseError": "rule.pointwise_error",
    "_ModelMass": "calibration.pointwise",
    "AverageError": "rule.average_error",
    "_PlainQuantile": "calibration.empirical_quantile",
    "Penalized": "rule.penalized",
    "FBeta": "rule.f_beta",
    "_FBetaThreshold": "calibration.f_beta",
    "Utility": "rule.utility",
    "HybridSize": "rule.hybrid_size",
    "HybridError": "rule.hybrid_error",
    "WeightedScores": "table.weighted_scores",
    "GroupedScores": "table.grouped_scores",
    "ClassWise": "calibration.class_wise",
    "RC3P": "calibration.rc3p",
    "InterpQ": "calibration.interp_q",
    "Mondrian": "calibration.mondrian",
    "Clustered": "calibration.clustered",
    "ACI": "calibration.aci",
    "Fixed": "calibration.fixed_threshold",
    "MeanSize": "calibration.mean_size",
    "Marginal": "calibration.marginal",
    "Macro": "calibration.macro",
    "PAC": "calibration.pac",
    "RiskControl": "calibration.risk_control",
    "LabelWeighted": "calibration.label_weighted",
    "CovariateWeighted": "calibration.covariate_weighted",
    "Fuzzy": "calibration.fuzzy",
    "Ensemble": "adjuster.ensemble",
    "GeneralizedLogitAdjustment": "adjuster.generalized_logit_adjustment",
    "SADEAggregate": "adjuster.sade_aggregate",
    "LogitAdjustment": "adjuster.logit_adjustment",
    "TauNormalize": "adjuster.tau_normalize",
    "RescaleWeights": "adjuster.rescale_weights",
    "VectorScaling": "adjuster.vector_scaling",
    "LWS": "adjuster.lws",
    "MatrixScaling": "adjuster.matrix_scaling",
    "TemperatureScaling": "adjuster.temperature_scaling",
    "ConfTS": "adjuster.confts",
    "SinkhornAdjustment": "adjuster.sinkhorn",
    "LearnedCostSinkhorn": "adjuster.learned_cost_sinkhorn",
    "EMPrior": "adjuster.em_prior",
    "SetPredictor": "estimator.set_predictor",
}
# Fitted attributes that exist only for some parameter values.
_OPTIONAL_FIELDS = {
    "adjuster.learned_cost_sinkhorn": {"floor_"},
    "calibration.fuzzy": {"levels_"},
    "calibration.label_weighted": {"target_prior_", "weights_", "unseen_", "reserve_"},
}


def get_tag(class_name: str) -> str:
    """Return the tag for a stored class name. The qualified name of a user's class is its tag."""
    return _TAGS.get(class_name, class_name)


def migrate_fields(
    cls: type[Serializable], values: dict[str, object], is_fitted: bool
) -> dict[str, object]:
    """Add the fields that a valid version 1 object may lack; any others stay missing.

    `is_fitted` is False for the value of a constructor parameter, which may be unfitted.
    """
    values = cls._migrate_v1(values)
    is_fitted = is_fitted or any(name.endswith("_") for name in values)
    optional_names = _OPTIONAL_FIELDS.get(registry.get_tag(cls), ())
    parameter_names = registry.get_parameter_names(cls)
    implied: dict[str, object] = {}
    for name, field in registry.get_fields(cls).items():
        # A user's subclass need not set the attributes that its base class declares.
        is_inherited = not registry.is_builtin(cls) and field.attribute not in parameter_names
        if name.endswith("_") and not is_fitted:
            implied[name] = UNSET
        elif field.v1_value is not UNSET or name in optional_names or is_inherited:
            implied[name] = field.v1_value
    return implied | values
