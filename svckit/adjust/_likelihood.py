"""Penalized maximum likelihood for corrections that have parameters for every class."""

from typing import Literal, Protocol

import numpy as np

from svckit._blocks.identity import identify_rows
from svckit._utils.threads import split_row_blocks
from svckit.adjust._numerics import (
    MAX_MASKED_LOGIT,
    compute_mean_softmax,
    exponentiate_in_place,
    get_true_logits,
    minimize_scaled,
    sum_blocks,
    to_dataset,
)
from svckit.adjust._temperature import fit_inverse_temperature
from svckit.validation import (
    InputError,
    check_positive,
)

type Penalty = float | Literal["auto"]

_PENALTIES = (1e4, 1e3, 100.0, 10.0, 1.0, 0.1)
_SHARED_PENALTY = 1.0


class Correction(Protocol):
    """Logits as a differentiable function of parameters ``theta``; 0 is the starting point."""

    curvature: np.ndarray  # the approximate Hessian diagonal of the summed loss

    def get_penalties(self, penalty: float) -> np.ndarray: ...

    def compute_features(self, z: np.ndarray) -> np.ndarray: ...

    def compute_logits(
        self, theta: np.ndarray, z: np.ndarray, features: np.ndarray
    ) -> np.ndarray: ...

    def compute_gradient(
        self, theta: np.ndarray, features: np.ndarray, residuals: np.ndarray
    ) -> np.ndarray: ...


class Likelihood:
    """The weighted cross-entropy of labeled rows."""

    def __init__(self, z: np.ndarray, labels: np.ndarray, *, balanced: bool = False) -> None:
        self.z, self.labels = z, labels
        self.unmasked_rows = np.flatnonzero(get_true_logits(z, labels) > MAX_MASKED_LOGIT)
        if not self.unmasked_rows.size:
            raise InputError(
                "Every row masks its own label (a logit of -inf, or a probability of 0). "
                "Check that y follows the order of the columns."
            )
        counts = np.bincount(labels[self.unmasked_rows], minlength=z.shape[1])
        self.class_weights = np.ones(len(counts))
        self.exclusion = np.zeros(len(counts), dtype=z.dtype)
        if balanced:
            weights = (counts > 0) / np.maximum(counts, 1)
            # Scaled to the effective number of rows, so that a penalty keeps its meaning.
            self.class_weights = weights * (counts @ weights) / (counts @ weights**2)
            # A class without rows is masked: the likelihood would only decrease its logit.
            self.exclusion[counts == 0] = MAX_MASKED_LOGIT
        self.class_mass = counts * self.class_weights

    def maximize(self, correction: Correction, penalty: Penalty) -> tuple[np.ndarray, float]:
        """Return the best parameters and the penalty that they were fitted with."""
        theta = np.zeros_like(correction.curvature)
        if penalty == "auto":
            theta, penalty = self._select_penalty(correction, theta)
        penalty = check_positive("penalty", penalty, or_zero=True)
        return self._minimize_loss(correction, theta, penalty, self.unmasked_rows), penalty

    def _select_penalty(
        self, correction: Correction, theta: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Decrease the penalty while the loss on a held-out third of the rows decreases."""
        # The split is by content, so it keeps duplicates together and ignores the row order.
        z = np.where(self.z > MAX_MASKED_LOGIT, self.z, -np.inf)
        identity = identify_rows(to_dataset(z, self.labels).take(self.unmasked_rows))
        ranks = identity.make_generator(0).permutation(identity.observation_count)
        is_held_out = ranks[identity.ids] < identity.observation_count // 3
        held_out, training = self.unmasked_rows[is_held_out], self.unmasked_rows[~is_held_out]
        best_loss, best = np.inf, (theta, _PENALTIES[0])
        for penalty in _PENALTIES if held_out.size else ():
            theta = self._minimize_loss(correction, theta, penalty, training)
            loss = self._compute_loss(correction, theta, held_out)[0]
            # A weaker penalty must gain 1 nat, so that noise in a few rows cannot select it.
            if loss < best_loss - 1:
                best_loss, best = loss, (theta, penalty)
            elif loss > best_loss + 1:
                break
        return best

    def _minimize_loss(
        self, correction: Correction, start: np.ndarray, penalty: float, rows: np.ndarray
    ) -> np.ndarray:
        penalties = correction.get_penalties(penalty)

        def evaluate_objective(theta: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = self._compute_loss(correction, theta, rows)
            return loss + np.sum(penalties * theta**2) / 2, gradient + penalties * theta

        curvature = correction.curvature + penalties
        return minimize_scaled(evaluate_objective, start, curvature, maxiter=200, ftol=1e-6)

    def _compute_loss(
        self, correction: Correction, theta: np.ndarray, rows: np.ndarray
    ) -> tuple[float, np.ndarray]:
        def compute_block_loss(block: slice) -> np.ndarray:
            z, labels = self.z[rows[block]], self.labels[rows[block]]
            weights = self.class_weights[labels]
            features = correction.compute_features(z)
            values = correction.compute_logits(theta, z, features)
            values += self.exclusion
            true = get_true_logits(values, labels)
            totals, log_totals = exponentiate_in_place(values)
            values *= (weights / totals).astype(z.dtype)[:, None]
            values[np.arange(len(z)), labels] -= weights
            gradient = correction.compute_gradient(theta, features, values)
            return np.append(gradient, weights @ (log_totals - true))

        sums = sum_blocks(compute_block_loss, len(rows), self.z.shape[1])
        return float(sums[-1]), sums[:-1].reshape(theta.shape)


class PerClassCorrection:
    """``scale * z + offset``, starting from temperature scaling.

    The log-scale and the offset of a class are each a shared linear function of its log-frequency,
    plus a penalized residual. A class without rows is thus corrected like equally frequent ones.
    ``theta`` has a row for the log-scales and one for the offsets: intercept, slope, residuals.
    """

    def __init__(
        self, likelihood: Likelihood, *, scales: bool = True, offsets: bool = True
    ) -> None:
        self.initial_scale = fit_inverse_temperature(likelihood.z, likelihood.labels)
        true = get_true_logits(likelihood.z, likelihood.labels)[likelihood.unmasked_rows].astype(
            np.float64
        )
        # Scaling about a typical true logit decorrelates the scales from the offsets.
        self.pivot = float(true.mean()) if offsets else 0.0
        self.spread = max(
            1.0, self.initial_scale * float(np.sqrt(np.mean((true - self.pivot) ** 2)))
        )
        implied = compute_mean_softmax(likelihood.z, self.initial_scale)[1]
        frequency = np.log(implied + 0.01 / len(likelihood.z))
        self.frequency = (frequency - frequency.mean()) / max(frequency.std(), 1.0)
        self.is_free = np.array([[scales], [offsets]]).repeat(len(implied) + 2, axis=1)
        self.is_free[:, 0] = True, False  # a shared offset has no effect
        total = likelihood.class_mass.sum()
        per_class = (likelihood.class_mass + total * implied) / 4 + 0.1
        self.curvature = np.tile(np.r_[total, total, per_class], (2, 1))

    def compute_terms(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scale and the offset of every class."""
        log_scale, offset = theta[:, :1] + theta[:, 1:2] * self.frequency + theta[:, 2:]
        scale = self.initial_scale * np.exp(np.clip(log_scale / self.spread, -5, 5))
        return scale, offset + self.pivot * (self.initial_scale - scale)

    def get_penalties(self, penalty: float) -> np.ndarray:
        return np.r_[_SHARED_PENALTY, _SHARED_PENALTY, np.full(len(self.frequency), penalty)]

    def compute_features(self, z: np.ndarray) -> np.ndarray:
        return np.maximum(z, MAX_MASKED_LOGIT)

    def compute_logits(self, theta: np.ndarray, z: np.ndarray, features: np.ndarray) -> np.ndarray:
        scale, offset = self.compute_terms(theta)
        return features * scale.astype(z.dtype) + offset.astype(z.dtype)

    def compute_gradient(
        self, theta: np.ndarray, features: np.ndarray, residuals: np.ndarray
    ) -> np.ndarray:
        by_offset = residuals.sum(axis=0)
        by_scale = np.einsum("ij,ij->j", residuals, features) - self.pivot * by_offset
        per_class = np.array([by_scale * self.compute_terms(theta)[0] / self.spread, by_offset])
        return (
            np.column_stack([per_class.sum(axis=1), per_class @ self.frequency, per_class])
            * self.is_free
        )


class MatrixCorrection:
    """A full matrix and an offset, added to a fitted ``scale * z + offset``.

    ``theta`` has a row for each standardized input logit, and a last one for the offset.
    """

    def __init__(self, likelihood: Likelihood, scale: np.ndarray, offset: np.ndarray) -> None:
        self.scale, self.offset = scale, offset
        z = likelihood.z
        self.floor = float(z.min(where=z > MAX_MASKED_LOGIT, initial=np.inf)) - 1
        blocks = list(split_row_blocks(*z.shape))
        self.center = sum(self._replace_masks(z[rows]).sum(axis=0, dtype=float) for rows in blocks)
        self.center /= len(z)
        squares = sum(np.sum((self._replace_masks(z[rows]) - self.center) ** 2) for rows in blocks)
        self.spread = float(np.sqrt(squares / z.size)) or 1.0
        self.curvature = np.tile(likelihood.class_mass / 2 + 1, (z.shape[1] + 1, 1))

    def compute_terms(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return ``A`` and ``d`` of ``A z + d``."""
        mixing = theta[:-1].T / self.spread
        return mixing + np.diag(self.scale), self.offset + theta[-1] - mixing @ self.center

    def get_penalties(self, penalty: float) -> np.ndarray:
        return np.array(penalty)

    def compute_features(self, z: np.ndarray) -> np.ndarray:
        features = np.ones((len(z), z.shape[1] + 1), dtype=z.dtype)
        features[:, :-1] = (self._replace_masks(z) - self.center) / self.spread
        return features

    def compute_logits(self, theta: np.ndarray, z: np.ndarray, features: np.ndarray) -> np.ndarray:
        values = features @ theta.astype(z.dtype)
        values += np.maximum(z, MAX_MASKED_LOGIT) * self.scale + self.offset
        return values

    def compute_gradient(
        self, theta: np.ndarray, features: np.ndarray, residuals: np.ndarray
    ) -> np.ndarray:
        return features.T @ residuals

    def _replace_masks(self, z: np.ndarray) -> np.ndarray:
        return np.where(z > MAX_MASKED_LOGIT, z, self.floor)
