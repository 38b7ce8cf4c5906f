"""Detect label noise by the distance from the class prototype (RoLT; Wei et al. 2021)."""

from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from svckit.diagnostics import check_features
from svckit.validation import LabelsLike, check_number
from svckit_train.data.batches import Batch
from svckit_train.heads import logits_of
from svckit_train.losses._functional import upcast_half
from svckit_train.recipes.checks import require_pointwise_loss
from svckit_train.recipes.registry import change_last, clear_logit_prior, register_recipe
from svckit_train.stages import Objective, Stage
from svckit_train.training import Training

_MIN_MIXTURE_ROWS = 6
_EM_ITERATIONS = 30
_MIN_VARIANCE = 1e-6
_BLOCK_ROWS = 1024


@register_recipe("prototype_noise_detection")
def prototype_noise_detection(stages: list[Stage], start: float = 0.4) -> list[Stage]:
    """Give soft labels to rows that are far from their class's prototype (Wei et al. 2021).

    After the fraction `start` of the stage, each epoch flags rows as `find_noisy_rows` does. Their
    target is 0.4 of the model's prediction, and 0.2 each of the nearest prototype's class, the
    given label and the uniform distribution.
    """
    objective = partial(RoLTObjective, start=check_number("start", start, 0, 1))
    checks = [partial(require_pointwise_loss, method="prototype_noise_detection")]
    return change_last(stages, objective=objective, checks=checks, finish=[clear_logit_prior])


def find_noisy_rows(features: ArrayLike | Tensor, y: LabelsLike) -> np.ndarray:
    """Flag the rows that are far from the prototype of their label.

    A mixture of two Gaussians splits each class's distances, and the farther component is flagged.
    It splits a clean class too, so a flag marks a candidate for review. Classes of up to five rows
    are never flagged, and every class keeps at least one row.

    Parameters
    ----------
    features : array-like of shape (n_rows, n_features)
    y : array-like of shape (n_rows,)

    Returns
    -------
    ndarray of shape (n_rows,), bool

    References
    ----------
    Wei, Shi, Tu and Li (2021). Robust Long-Tailed Learning under Label Noise. arXiv:2108.11569.

    Examples
    --------
    >>> find_noisy_rows([[1, 0]] * 8 + [[0, 1]] * 8, [0] * 9 + [1] * 7).nonzero()
    (array([8]),)
    """
    values, labels = check_features(features, y)
    return _detect_noise(upcast_half(torch.tensor(values)), torch.tensor(labels))[0].numpy()


def _detect_noise(features: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mask of flagged rows, and the class of each row's nearest prototype."""
    classes, y = y.unique(return_inverse=True)
    unit_features = F.normalize(features - features.mean(0))
    is_noisy = torch.zeros_like(y, dtype=torch.bool)
    for _ in range(2):
        prototypes = compute_prototypes(unit_features[~is_noisy], y[~is_noisy], len(classes))
        is_noisy = _find_far_component((unit_features - prototypes[y]).norm(dim=1).double(), y)
    nearest = [(block @ prototypes.T).argmax(1) for block in unit_features.split(_BLOCK_ROWS)]
    return is_noisy, classes[torch.cat(nearest)]


def compute_prototypes(unit_features: Tensor, y: Tensor, n_classes: int) -> Tensor:
    """Return the normalized mean of each class, or zeros for a class without rows."""
    sums = unit_features.new_zeros(n_classes, unit_features.shape[1])
    return F.normalize(sums.index_add_(0, y, unit_features))


def _find_far_component(distances: Tensor, y: Tensor) -> Tensor:
    """Fit the mixtures of all classes at once; thousands of separate fits would take minutes."""

    def sum_by_class(values: Tensor) -> Tensor:
        return torch.zeros_like(values).index_add_(0, y, values)[y]

    values, counts = distances[:, None], y.bincount()[y, None]
    residuals = values - sum_by_class(values) / counts
    has_variance = sum_by_class(residuals**2) / counts > _MIN_VARIANCE
    posteriors = torch.cat([residuals <= 0, residuals > 0], dim=1).double()
    for _ in range(_EM_ITERATIONS):
        masses = sum_by_class(posteriors) + 1e-12
        means = sum_by_class(posteriors * values) / masses
        squares = (values - means) ** 2
        variances = sum_by_class(posteriors * squares) / masses + _MIN_VARIANCE
        posteriors = (masses.log() - (variances.log() + squares / variances) / 2).softmax(1)
    # A far component with a large variance is also the likelier one for the very nearest rows.
    is_far = (posteriors.argmax(1) == means.argmax(1)) & (distances > means.amin(1))
    return is_far & (has_variance & (counts >= _MIN_MIXTURE_ROWS))[:, 0]


class RoLTObjective(Objective):
    """The stage's loss on clean rows, and cross-entropy with a soft target on flagged rows."""

    def __init__(self, training: Training, start: float) -> None:
        super().__init__(training)
        self.start, self.labels = start, torch.tensor(training.labels)
        self.nearest_classes = self.labels.to(training.device)
        self.is_noisy = torch.zeros_like(self.nearest_classes, dtype=torch.bool)

    def before_epoch(self, training: Training) -> None:
        if training.progress >= self.start:
            results = _detect_noise(training.features().float(), self.labels)
            self.is_noisy, self.nearest_classes = (each.to(training.device) for each in results)

    def forward(self, batch: Batch) -> Tensor:
        logits, y = self.loss.prepare(logits_of(self.network, self.view(batch.x)), batch.y)
        with torch.autocast(y.device.type, enabled=False):
            adjusted, predicted = self.loss.adjust(logits, y), logits.argmax(1)
            log_p = adjusted.log_softmax(1)
            targets = torch.stack([predicted, predicted, self.nearest_classes[batch.rows], y], 1)
            soft_losses = -0.2 * (log_p.gather(1, targets).sum(1) + log_p.mean(1))
            losses = soft_losses.where(self.is_noisy[batch.rows], self.loss.row_values(adjusted, y))
            return self.loss.average(losses, y)
