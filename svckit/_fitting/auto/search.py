"""Find the linear score with the smallest smoothed sets at a given coverage."""

from collections.abc import Callable, Sequence

import numpy as np

from svckit._blocks.context import FitContext
from svckit._fitting.auto.features import Feature
from svckit._fitting.auto.pairs import PairSample
from svckit.calibration._quantile import WeightedScores

# Log sizes are averaged over these powers of the target coverage, since one level is too noisy.
_COVERAGE_EXPONENTS = np.array([0.5, 1.0, 1.75, 3.0])
# The width of the sigmoid that smooths set membership, in nats.
_SMOOTHING = 0.35
_NEWTON_STEP_COUNT = 3
_MAX_EVALUATION_COUNT = 30
_LOSS_TOLERANCE = 1e-4
# The initial second derivative of the log size, per squared nat.
_TYPICAL_CURVATURE = 0.1
# The candidate Lagrange multipliers of marginal coverage, relative to that of macro coverage.
_MARGINAL_MULTIPLIERS = (0.0, 0.03, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 20.0)
_THRESHOLD_TOLERANCE = 0.1


class SizeObjective:
    """The mean log size of the smoothed sets, as a function of the feature weights."""

    def __init__(self, pairs: PairSample, context: FitContext, start: np.ndarray) -> None:
        self.pairs = pairs
        self.weights = pairs.true_weights.astype(np.float32)
        #: One over the effective number of rows.
        self.noise = float(pairs.true_weights @ pairs.true_weights)
        self.alphas = _list_error_rates(pairs, context, start)

    def compute_log_size(self, weights: np.ndarray) -> float:
        thresholds, _ = self._find_thresholds(_project(self.pairs.true_features, weights))
        membership = _sigmoid(thresholds - _project(self.pairs.other_features, weights))
        return float(np.log(membership @ self.pairs.other_weights + 1e-9).mean())

    def minimize(
        self, start: np.ndarray, free: Sequence[int], ridge: np.ndarray, constraints: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return the weights, scaled so that the gap has weight 1, and their penalized log size.

        Only the `free` features move from `start`, and negative ``constraints @ weights`` are
        penalized.
        """
        pairs = self.pairs
        directions, varying = self._make_directions(free)
        if not len(varying):
            return start, self.compute_log_size(start)
        penalty = ridge[varying] * self.noise
        center = (self.weights @ pairs.true_features).astype(np.float32)
        true_features, other_features = pairs.true_features - center, pairs.other_features - center
        true_scores, other_scores = _project(true_features, start), _project(other_features, start)
        true_moves = _project(true_features, directions)
        other_moves = np.asfortranarray(_project(other_features, directions))
        slack, jacobian = constraints @ start, constraints @ directions

        def evaluate(step: np.ndarray) -> tuple[float, np.ndarray]:
            move = step.astype(np.float32)
            thresholds, densities = self._find_thresholds(true_scores + true_moves @ move)
            membership = _sigmoid(thresholds - (other_scores + other_moves @ move))
            sizes = membership @ pairs.other_weights + 1e-9
            slopes = membership * (1 - membership) * pairs.other_weights
            # The threshold follows the true pairs near it, and the size its distance to the others.
            gradients = (densities @ true_moves) * slopes.sum(axis=1)[
                :, None
            ] - slopes @ other_moves
            violations = np.minimum(slack + jacobian @ step, 0)
            value = np.log(sizes, dtype=np.float64).mean() + penalty @ step**2
            gradient = (gradients / sizes[:, None]).mean(axis=0) + 2 * penalty * step
            return value + violations @ violations, gradient + 2 * violations @ jacobian

        step, loss = _run_bfgs(evaluate, 2 * penalty + _TYPICAL_CURVATURE)
        weights = start + directions @ step
        if not weights[Feature.GAP] > 0.1 or not np.isfinite(weights).all():
            return start, self.compute_log_size(start)
        return weights / weights[Feature.GAP], loss

    def _make_directions(self, free: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return a change of the weights for each non-constant feature, scaled to unit variance.

        The gap is regressed out of the features of both row and class. Otherwise the search would
        use them as noisy copies of the gap, to narrow its own smoothing.
        """
        pairs = self.pairs
        directions = np.eye(len(Feature))
        if max(free) >= Feature.SLOPE:
            quantiles = np.linspace(0, pairs.other_weights.sum(), len(self.weights) + 2)[1:-1]
            sampled = pairs.other_features[pairs.other_weights.cumsum().searchsorted(quantiles)]
            features = np.vstack([pairs.true_features, sampled], dtype=np.float64)
            gaps = features[:, Feature.GAP] - features[:, Feature.GAP].mean()
            pairwise = slice(Feature.SLOPE, Feature.NORM)
            directions[Feature.GAP, pairwise] = -gaps @ features[:, pairwise] / (gaps @ gaps + 1e-9)
        values = pairs.true_features @ directions[:, free]
        deviations = np.sqrt(pairs.true_weights @ (values - pairs.true_weights @ values) ** 2)
        varying = np.array(free)[deviations > 1e-3]
        return directions[:, varying] / deviations[deviations > 1e-3], varying

    def _find_thresholds(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (levels, 1) smoothed quantiles, and their gradients in the scores."""
        thresholds = WeightedScores(scores, self.weights).find_threshold(self.alphas)[:, None]
        thresholds = thresholds.astype(np.float32)
        for _ in range(_NEWTON_STEP_COUNT):
            misses = _sigmoid(scores - thresholds)
            densities = misses * (1 - misses) * self.weights
            totals = densities.sum(axis=1, keepdims=True) + 1e-20
            thresholds += ((misses @ self.weights - self.alphas)[:, None] / totals).clip(-1, 1)
        return thresholds, densities / totals


def find_marginal_offsets(
    pairs: PairSample, weights: np.ndarray, context: FitContext
) -> np.ndarray:
    """Return class offsets that favor the frequent classes until marginal coverage does not bind.

    The smallest sets under both constraints weight class k by ``importance / frequency + mu``. The
    multiplier mu is the smallest at which the macro threshold is the larger one.
    """
    assert context.importances is not None
    assert context.label_counts is not None
    labels, counts = pairs.true_labels, context.label_counts
    importances = context.importances / (context.importances[counts > 0].sum() + 1e-30)
    # Discounting one row keeps each tuning row's own label out of its offset.
    ratios = (counts - 1).clip(0) / counts.sum() / importances.clip(1e-3 / len(counts))
    tuning_counts = np.bincount(labels, minlength=len(counts))
    marginal_weights = counts[labels] / tuning_counts[labels] / counts[tuning_counts > 0].sum()
    # Classes without a tuning row are rare, so they get no offset. Otherwise they are assumed to
    # score like the rest.
    missing = context.importances[tuning_counts == 0].sum() * (counts.sum() > len(labels))
    macro_weights = np.outer([1 - missing, missing], context.compute_row_weights(labels)).ravel()
    scores, alphas = pairs.true_features @ weights, _list_error_rates(pairs, context, weights)
    reserve = (importances / counts.clip(1)).max()
    for multiplier in _MARGINAL_MULTIPLIERS:
        offsets = -np.log1p(multiplier * ratios)
        shifted = scores + offsets[labels]
        marginal = WeightedScores(shifted, marginal_weights).find_threshold(alphas)
        table = WeightedScores(np.concatenate([shifted, scores]), macro_weights)
        macro = table.find_threshold((alphas - reserve).clip(0))
        if (marginal - macro).mean() <= _THRESHOLD_TOLERANCE:
            break
    return (offsets - offsets.min()).astype(np.float32)


def _run_bfgs(
    evaluate: Callable[[np.ndarray], tuple[float, np.ndarray]], curvatures: np.ndarray
) -> tuple[np.ndarray, float]:
    """Minimize from the origin. Importing `scipy.optimize` would take longer than most fits."""
    hessian, point, step_size = np.diag(curvatures), np.zeros(len(curvatures)), 1.0
    loss, gradient = evaluate(point)
    for _ in range(_MAX_EVALUATION_COUNT):
        step = -step_size * np.linalg.solve(hessian, gradient)
        if not -gradient @ step > _LOSS_TOLERANCE:
            break
        step /= max(1.0, np.abs(step).max())
        new_loss, new_gradient = evaluate(point + step)
        change, predicted = new_gradient - gradient, hessian @ step
        if change @ step > 0.01 * predicted @ step:  # keeps the Hessian positive definite
            hessian += np.outer(change, change) / (change @ step)
            hessian -= np.outer(predicted, predicted) / (predicted @ step)
        if new_loss < loss:
            point, loss, gradient, step_size = point + step, new_loss, new_gradient, 1.0
        else:
            step_size *= 0.6
    return point, float(loss)


def _list_error_rates(pairs: PairSample, context: FitContext, weights: np.ndarray) -> np.ndarray:
    """Return rates from alpha upwards; for a size target, alpha is the error rate at that size."""
    alpha = context.alpha
    if context.size is not None and len(pairs.other_weights):
        table = WeightedScores(pairs.other_features @ weights, pairs.other_weights)
        threshold = table.find_threshold(max(0.0, table.total_weight - context.size))
        alpha = np.clip(pairs.true_weights @ (pairs.true_features @ weights > threshold), 0.01, 0.9)
    return 1 - (1 - alpha) ** _COVERAGE_EXPONENTS


def _project(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return scores in units of the smoothing width."""
    return features @ (weights / _SMOOTHING).astype(np.float32)


def _sigmoid(values: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * values)  # several times faster than scipy's expit
