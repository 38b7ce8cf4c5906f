"""One temperature for all classes, chosen for likelihood or for small APS sets."""

import numpy as np

from svckit._blocks.context import LearnsFrom
from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import Rows
from svckit._blocks.sampling import subsample_rows
from svckit._storage import storable
from svckit._utils.arrays import count_true
from svckit._utils.threads import map_blocks
from svckit.adjust._base import AffineAdjuster
from svckit.adjust._numerics import (
    MAX_MASKED_LOGIT,
    MIN_EXPONENT,
    SMALL_BLOCK_VALUES,
    compute_mean_softmax,
    dot_rows,
    get_true_logits,
    sum_blocks,
    sum_rows,
    to_dataset,
)
from svckit.validation import (
    ClassesLike,
    check_positive,
    check_rate,
)

_MIN_UNREGULARIZED_ERRORS = 10
_LOG_SCALE_LIMIT = 12.0
_MEAN_PREDICTION_ROWS = 200
_MAX_SIZE_ROWS = 3000


@storable("adjuster.temperature_scaling", "temperature_", "mean_prediction_")
class TemperatureScaling(AffineAdjuster):
    """Divide the logits by the temperature that maximizes held-out likelihood.

    With fewer than ten misclassified rows the likelihood hardly bounds the temperature from
    below, so a weak prior then shrinks it toward 1.

    Parameters
    ----------
    temperature : float, optional
        A fixed temperature, with which nothing is learned.
    classes : array-like of shape (K,), optional
        The class names.

    Attributes
    ----------
    temperature_ : float
        The divisor of the logits.

    References
    ----------
    C. Guo, G. Pleiss, Y. Sun and K. Weinberger. On Calibration of Modern Neural Networks. ICML,
    2017. https://arxiv.org/abs/1706.04599

    Examples
    --------
    >>> TemperatureScaling(2.0).fit_transform([[4.0, -2.0, 1.0]])
    array([[ 2. , -1. ,  0.5]])
    """

    def __init__(
        self, temperature: float | None = None, *, classes: ClassesLike | None = None
    ) -> None:
        self.temperature = temperature
        self.classes = classes

    @property
    def learns_from(self) -> LearnsFrom:
        return "labels" if self.temperature is None else "nothing"

    def _fit(self, z: np.ndarray, labels: np.ndarray) -> None:
        if self.temperature is None:
            self.temperature_ = 1 / fit_inverse_temperature(z, labels)
        else:
            self.temperature_ = check_positive("temperature", self.temperature)
        self.scale_, self.offset_ = 1 / self.temperature_, 0.0
        is_learned = self.temperature is None
        self.mean_prediction_ = _estimate_mean_prediction(z, self.scale_) if is_learned else None

    def output_prior(self, prior: np.ndarray | None) -> np.ndarray | None:
        if prior is None:
            return None
        power = _estimate_prior_power(prior, float(self.scale_), self.mean_prediction_)
        return _temper_prior(prior, power)


@storable("adjuster.confts", "temperature_", "calibrating_scale_", "mean_prediction_")
class ConfTS(AffineAdjuster):
    """Choose the temperature that makes APS sets small.

    It minimizes the mean squared gap between the true labels' APS scores and their
    ``1 - alpha`` quantile. That gap vanishes as the temperature goes to 0, so the search runs
    from the likelihood's temperature down to a quarter of it, and stops where the quantile comes
    within 1e-6 of 1. If that temperature gives larger APS sets on these rows than the input does,
    the temperature is 1. The resulting probabilities are overconfident.

    Parameters
    ----------
    alpha : float, optional
        The error rate that the sets will have; 0.1 by default.
    classes : array-like of shape (K,), optional
        The class names.

    Attributes
    ----------
    temperature_ : float
        The divisor of the logits.

    References
    ----------
    H. Xi, J. Huang, K. Liu, L. Feng and H. Wei. Does Confidence Calibration Improve Conformal
    Prediction? TMLR, 2025. https://arxiv.org/abs/2402.04344
    """

    def __init__(self, alpha: float | None = None, *, classes: ClassesLike | None = None) -> None:
        self.alpha = alpha
        self.classes = classes

    def _fit(self, z: np.ndarray, labels: np.ndarray) -> None:
        alpha = 0.1 if self.alpha is None else check_rate("alpha", self.alpha)
        scales = fit_inverse_temperature(z, labels) * np.geomspace(1, 4, 9)

        def compute_tail_masses(rows: slice) -> np.ndarray:
            block, tops = z[rows], z[rows].max(axis=1)
            is_below = (block < get_true_logits(block, labels[rows])[:, None]).astype(z.dtype)
            masses = (np.exp(_scale_logits(block, tops, scale)) for scale in scales)
            return np.array([dot_rows(mass, is_below) / sum_rows(mass) for mass in masses])

        # One minus the APS score, which keeps the precision that the score itself loses near 1.
        blocks = map_blocks(compute_tail_masses, len(z), z.shape[1], None, SMALL_BLOCK_VALUES)
        tails = np.hstack(blocks, dtype=np.float64)
        quantiles = np.quantile(tails, alpha, axis=1)
        losses = np.mean((tails - quantiles[:, None]) ** 2, axis=1)
        self.scale_ = float(scales[np.argmin(np.where(quantiles >= 1e-6, losses, np.inf))])
        sample = subsample_rows(to_dataset(z, labels), _MAX_SIZE_ROWS, 0)
        if _estimate_aps_size(sample, self.scale_, alpha) > _estimate_aps_size(sample, 1.0, alpha):
            self.scale_ = 1.0
        self.offset_, self.temperature_ = 0.0, 1 / self.scale_
        self.calibrating_scale_ = float(scales[0])
        self.mean_prediction_ = _estimate_mean_prediction(z, self.calibrating_scale_)

    def output_prior(self, prior: np.ndarray | None) -> np.ndarray | None:
        if prior is None:
            return None
        power = _estimate_prior_power(prior, self.calibrating_scale_, self.mean_prediction_)
        return _temper_prior(prior, power * float(self.scale_) / self.calibrating_scale_)


def fit_inverse_temperature(z: np.ndarray, labels: np.ndarray) -> float:
    """Return the inverse temperature of greatest likelihood, by safeguarded Newton steps."""
    tops = z.max(axis=1)
    with np.errstate(over="ignore"):
        true_gaps = get_true_logits(z, labels).astype(np.float64) - tops
    is_unmasked = true_gaps > MAX_MASKED_LOGIT  # a masked true label has no gradient
    total_gap = -true_gaps[is_unmasked].sum()
    prior_weight = max(
        0.0, 1 - np.count_nonzero(true_gaps[is_unmasked]) / _MIN_UNREGULARIZED_ERRORS
    )

    def sum_moments(rows: slice) -> np.ndarray:
        gaps = _scale_logits(z[rows], tops[rows], scale)
        mass = np.exp(gaps)
        total = sum_rows(mass)
        mass *= gaps
        mean = sum_rows(mass) / total
        variance = dot_rows(mass, gaps) / total - mean**2
        return np.array([mean, variance], dtype=np.float64) @ is_unmasked[rows]

    # Starting from the optimum of a sample leaves about two passes over all rows.
    log_scale = (
        np.log(fit_inverse_temperature(z[::8], labels[::8]))
        if z.size > 1e5 and len(z) > 1000
        else 0.0
    )
    low, high = -_LOG_SCALE_LIMIT, _LOG_SCALE_LIMIT
    for _ in range(60):
        scale = float(np.exp(log_scale))
        mean, variance = sum_blocks(sum_moments, *z.shape)
        slope = mean + scale * total_gap + prior_weight * log_scale
        curvature = variance + prior_weight
        low, high = (low, log_scale) if slope > 0 else (log_scale, high)
        step = float(np.clip(-slope / max(curvature, 1e-12), -2, 2))
        if abs(step) > 0.75 * (high - low):  # bisect, because Newton steps may oscillate
            step = (low + high) / 2 - log_scale
        log_scale += step
        if abs(step) < 3e-3:  # convergence is quadratic: the error left is about 1e-5
            break
    return float(np.exp(log_scale))


def _estimate_aps_size(dataset: RowDataset, scale: float, alpha: float) -> float:
    """Return the mean size of the APS sets of the scaled logits, with the random number at 1/2."""

    def compute_label_tails(rows: Rows) -> np.ndarray:
        rows = rows.at_temperature(1 / scale)
        tails = rows.total_mass - rows.label_head_mass + rows.mass_of(rows.label_gap) / 2
        return tails * rows.per_unit

    def count_labels(rows: Rows) -> np.ndarray:
        rows = rows.at_temperature(1 / scale)
        head_mass, gaps = rows.head_mass(rows.n_classes), rows.sorted_gaps(rows.n_classes)
        tails = rows.total_mass - head_mass + rows.mass_of(gaps) / 2
        return count_true(tails * rows.per_unit >= threshold)

    threshold = np.quantile(dataset.compute_column(compute_label_tails), alpha, method="lower")
    return float(dataset.compute_column(count_labels).mean())


def _estimate_mean_prediction(z: np.ndarray, scale: float) -> np.ndarray:
    sample = subsample_rows(to_dataset(z), _MEAN_PREDICTION_ROWS, 0)
    return compute_mean_softmax(sample.read_logits(), scale)[1]


def _estimate_prior_power(
    prior: np.ndarray, scale: float, mean_prediction: np.ndarray | None
) -> float:
    """Return the power of `prior` that is left in the logits once they are multiplied by `scale`.

    It is `scale` if they held the prior once, and 1 if it was inflated like the rest of them.
    Real models lie in between; the slope of their mean prediction on the prior estimates it.
    """
    if mean_prediction is None:
        return scale
    is_predicted = mean_prediction > 1e-20
    log_prior = np.log(prior[is_predicted])
    if np.ptp(log_prior) < 1e-6:
        return 1.0
    log_prior -= log_prior.mean()
    slope = log_prior @ np.log(mean_prediction[is_predicted]) / (log_prior @ log_prior)
    return float(np.clip(slope, min(1, scale), max(1, scale)))


def _temper_prior(prior: np.ndarray, power: float) -> np.ndarray:
    powers = (prior / prior.max()) ** power
    return powers / powers.sum()


def _scale_logits(z: np.ndarray, tops: np.ndarray, scale: float) -> np.ndarray:
    """Return ``scale * (z - tops)``, with masks made finite."""
    with np.errstate(over="ignore"):
        gaps = z - tops[:, None]
        gaps *= float(scale)
    return np.maximum(gaps, MIN_EXPONENT, out=gaps)
