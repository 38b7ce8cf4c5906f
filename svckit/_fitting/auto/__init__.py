"""``method="auto"``: fit the monotone score that gives the smallest sets at the target coverage.

The tuning rows give a sample of (row, label) pairs: the true ones, which determine the coverage,
and a few others from each row, which determine the size. A few coefficients are then fitted to a
smoothed mean size, starting from PAS or LAC and regularized towards it.
"""

import numpy as np

from svckit._blocks.context import FitContext
from svckit._blocks.dataset import RowDataset
from svckit._fitting.auto.features import Feature, FeatureMap
from svckit._fitting.auto.pairs import PairSample, sample_pairs
from svckit._fitting.auto.search import SizeObjective, find_marginal_offsets
from svckit._fitting.tuning import MethodPreset
from svckit._utils.threads import limit_blas_threads
from svckit.scores import _learned  # noqa: F401  (registers the score of version 1 files)
from svckit.scores._auto import AutoScore

# The ridge penalty towards the start, per row and squared nat of change in a typical score.
_RIDGE = 12.0
_PRIOR_RIDGE = 1.5
# By how much, in log size times rows, a later start or the extended features must win.
_START_MARGIN = 8.0
_EXTENDED_MARGIN = 8.0
# The extended features are slower to evaluate, so they must also gain this much log size.
_MIN_EXTENDED_GAIN = 0.01
_MIN_SOFTMAX_WEIGHT = 0.05
_MAX_TILT_WEIGHT = 0.85
_MIN_TILT_WEIGHT = 0.03
_MANY_CLASSES = 50

_BASIC_FEATURES = [
    Feature.SOFTMAX,
    Feature.INVERSE_PRIOR_TILT,
    Feature.PRIOR,
    Feature.FLOORED_PRIOR,
    Feature.GAIN,
]
_EXTENDED_FEATURES = _BASIC_FEATURES + list(Feature)[Feature.IMPLIED_PRIOR :]


def configure_auto(context: FitContext) -> MethodPreset:
    if context.importances is None:
        return MethodPreset(AutoScore(), _tune, max_rows=3000, min_rows=100)
    # With many classes, the prototypes gain more from further rows than the threshold does.
    fraction = 0.4 if context.n_classes >= _MANY_CLASSES else 0.3
    return MethodPreset(AutoScore(), _tune, fraction, max_rows=5000, min_rows=20)


@limit_blas_threads()
def _tune(context: FitContext, dataset: RowDataset) -> AutoScore:
    feature_map = FeatureMap.fit(context, dataset)
    pairs = sample_pairs(feature_map, context, dataset)
    starts = _list_starts(feature_map, context)
    objective = SizeObjective(pairs, context, starts[0])
    log_sizes = np.array([objective.compute_log_size(start) for start in starts])
    log_sizes[0] -= _START_MARGIN * objective.noise
    start = starts[log_sizes.argmin()]

    ridge = np.full(len(Feature), _RIDGE)
    ridge[[Feature.PRIOR, Feature.FLOORED_PRIOR]] = _PRIOR_RIDGE
    constraints = _make_constraints()
    weights, loss = objective.minimize(start, _BASIC_FEATURES, ridge, constraints)
    is_extended = False
    if feature_map.embedding is not None:
        extended, extended_loss = objective.minimize(start, _EXTENDED_FEATURES, ridge, constraints)
        if loss - extended_loss > _MIN_EXTENDED_GAIN + _EXTENDED_MARGIN * objective.noise:
            weights, is_extended = extended, True
    score = _make_score(weights, feature_map, pairs, is_extended)
    if context.is_joint:
        score.offsets += find_marginal_offsets(pairs, weights, context)
    return score


def _list_starts(feature_map: FeatureMap, context: FitContext) -> np.ndarray:
    """Return candidate weights, the most likely first."""
    starts = np.zeros((3, len(Feature)))
    starts[:, [Feature.GAP, Feature.SOFTMAX]] = 1
    with_prior, without_prior, corrected = starts
    # If few classes have rows, those with none count no more than those with one.
    prior_feature = Feature.FLOORED_PRIOR if feature_map.is_sparse else Feature.PRIOR
    with_prior[prior_feature] = feature_map.exponent
    # For logits that were corrected for the prior, restore the softmax over the rows' own classes.
    corrected[[Feature.SOFTMAX, Feature.FREQUENCY_TILT]] = 1 - _MAX_TILT_WEIGHT, _MAX_TILT_WEIGHT
    corrected[Feature.GAIN] = -1
    if context.importances is None:
        return np.array([without_prior, with_prior, corrected])
    starts[:, Feature.GAIN] = -1
    return starts[::-1] if feature_map.is_corrected else starts


def _make_constraints() -> np.ndarray:
    """Return A such that ``A @ weights >= 0`` keeps the score monotone in the label's logit."""
    gap, softmax, inverse, frequency = np.eye(len(Feature))[: Feature.FREQUENCY_TILT + 1]
    return np.array(
        [
            softmax - _MIN_SOFTMAX_WEIGHT * gap,
            inverse,
            _MAX_TILT_WEIGHT * gap - inverse - frequency,
            gap - softmax - inverse - frequency,
        ]
    )


def _make_score(
    weights: np.ndarray, feature_map: FeatureMap, pairs: PairSample, is_extended: bool
) -> AutoScore:
    # The solver meets the constraints only up to its tolerance, so they are imposed again.
    tilt_weights = weights[[Feature.INVERSE_PRIOR_TILT, Feature.FREQUENCY_TILT]].clip(0)
    tilt_weights *= _MAX_TILT_WEIGHT / max(_MAX_TILT_WEIGHT, tilt_weights.sum())
    is_used = tilt_weights > _MIN_TILT_WEIGHT
    tilt_weight = tilt_weights[is_used].sum()
    softmax_weight = float(np.clip(weights[Feature.SOFTMAX], _MIN_SOFTMAX_WEIGHT, 1 - tilt_weight))
    offsets = feature_map.compute_class_features() @ weights[Feature.PRIOR : Feature.SLOPE]
    score = AutoScore(feature_map.temperature, softmax_weight=softmax_weight, uses_log_odds=True)
    if is_used.any():
        score.tilts, score.tilt_weights = feature_map.tilts[is_used], tilt_weights[is_used]
    if is_extended:
        assert feature_map.embedding is not None
        slopes = (1 + weights[Feature.SLOPE] * feature_map.slope_covariate).clip(0.5, 2)
        # The slopes were fitted about a fixed -log p. Move that pivot to the fitted row terms.
        means = pairs.true_weights @ pairs.true_features
        pivot = feature_map.slope_pivot + (softmax_weight - 1) * means[Feature.SOFTMAX]
        pivot += (tilt_weights * is_used) @ means[Feature.INVERSE_PRIOR_TILT : Feature.PRIOR]
        offsets += (1 - slopes) * pivot
        score.slopes = slopes.astype(np.float32)
        score.prototypes = feature_map.embedding.make_prototypes(*weights[Feature.PROTOTYPE :])
        # A label that is not the top one has a softmax probability of at most 1/2.
        score.prototypes.limit_derivatives(0.95 * slopes * (1 - softmax_weight / 2 - tilt_weight))
    score.offsets = (offsets - offsets.min()).astype(np.float32)
    return score
