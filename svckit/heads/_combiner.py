"""A small network, shared by all classes, from the similarities of a row and a class to a logit."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from svckit.heads._similarity import BASE_SIMILARITY, INVERSE_COUNT, IS_EMPTY

_HIDDEN_UNITS = 10
# The outputs before the hidden units: a linear term, and its products with two count features.
_LINEAR_UNITS = 3
# The logit is this multiple of the base similarity until held-out rows show otherwise.
_INITIAL_SCALE = 5.0
_PENALTY = 8.0
_MAX_ITERATIONS = 50


@dataclass(frozen=True)
class Combiner:
    """The weights of the network, of shapes (units, F), (units, 1) and (hidden units,)."""

    input_weights: np.ndarray
    biases: np.ndarray
    output_weights: np.ndarray
    #: (F, 1) the largest value of each feature on the held-out rows.
    feature_maxima: np.ndarray

    def compute_logits(self, features: np.ndarray) -> np.ndarray:
        """Map (F, n, K) features to (n, K) logits under a uniform class prior."""
        pairs = features.reshape(len(features), -1)
        # A copy of a training row is far more similar to its class than any held-out row was.
        # Extrapolating a negative weight that far would rank the class last.
        inputs = np.minimum(pairs, self.feature_maxima)
        return self.run_forward(inputs, pairs)[0].reshape(features.shape[1:])

    def run_forward(self, inputs: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the logits and hidden activations. `inputs` may be the standardized `pairs`."""
        units = self.input_weights @ inputs
        units += self.biases
        hidden = np.maximum(units[_LINEAR_UNITS:], 0, out=units[_LINEAR_UNITS:])
        logits = self.output_weights @ hidden + _INITIAL_SCALE * pairs[BASE_SIMILARITY] + units[0]
        logits += units[1] * pairs[INVERSE_COUNT] + units[2] * pairs[IS_EMPTY]
        return logits, hidden


def fit_combiner(
    features: np.ndarray,
    offsets: np.ndarray,
    row_weights: np.ndarray,
    effective_row_count: float,
    generator: np.random.Generator,
) -> Combiner:
    """Minimize the penalized log loss of held-out rows.

    Parameters
    ----------
    features : ndarray of shape (F, m, n)
        The features of m candidate classes for each of n rows. The first candidate is the true one.
    offsets : ndarray of shape (m, n)
        The log of the number of classes that each candidate represents.
    row_weights : ndarray of shape (n,)
    effective_row_count : float
        Divides the L2 penalty.
    generator : numpy.random.Generator
        Draws the initial hidden units.
    """
    pairs = features.reshape(len(features), -1)
    means, deviations = pairs.mean(axis=1, keepdims=True), pairs.std(axis=1, keepdims=True)
    maxima = pairs.max(axis=1, keepdims=True)
    # A constant feature has no identifiable weight, so its weight is zero.
    scales = (deviations > 1e-4) / deviations.clip(1e-4)
    inputs = (pairs - means) * scales
    weights = (row_weights / row_weights.sum()).astype(np.float32)
    penalty, unit_count = _PENALTY / effective_row_count, _LINEAR_UNITS + _HIDDEN_UNITS

    def unpack_parameters(vector: np.ndarray) -> Combiner:
        matrix = vector[:-_HIDDEN_UNITS].astype(np.float32).reshape(unit_count, -1)
        output_weights = vector[-_HIDDEN_UNITS:].astype(np.float32)
        return Combiner(matrix[:, :-1], matrix[:, -1:], output_weights, maxima)

    def compute_loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        combiner = unpack_parameters(vector)
        logits, hidden = combiner.run_forward(inputs, pairs)
        log_probabilities = log_softmax(logits.reshape(offsets.shape) + offsets, axis=0)
        # The clip avoids subnormal numbers, which are slow.
        errors = np.exp(log_probabilities.clip(-30))
        errors[0] -= 1
        errors = (errors * weights).ravel()
        unit_errors = np.empty((unit_count, len(errors)), dtype=np.float32)
        unit_errors[:_LINEAR_UNITS] = (
            errors,
            errors * pairs[INVERSE_COUNT],
            errors * pairs[IS_EMPTY],
        )
        np.multiply(hidden > 0, errors, out=unit_errors[_LINEAR_UNITS:])
        matrix = np.column_stack([unit_errors @ inputs.T, unit_errors.sum(axis=1)])
        matrix[_LINEAR_UNITS:] *= combiner.output_weights[:, None]
        gradient = np.concatenate([matrix.ravel(), hidden @ errors]) + penalty * vector
        return penalty / 2 * vector @ vector - float(log_probabilities[0] @ weights), gradient

    initial = 0.2 * generator.standard_normal(unit_count * (len(pairs) + 1) + _HIDDEN_UNITS)
    initial[: _LINEAR_UNITS * (len(pairs) + 1)] = 0
    options = {"maxiter": _MAX_ITERATIONS, "maxcor": 30}
    result = minimize(compute_loss, initial, jac=True, method="L-BFGS-B", options=options)
    fitted = unpack_parameters(result.x)
    input_weights = fitted.input_weights * scales.T
    biases = fitted.biases - input_weights @ means
    return Combiner(input_weights, biases, fitted.output_weights, maxima)


def make_initial_combiner(feature_count: int) -> Combiner:
    """Return the combiner that uses the base similarity alone."""
    shapes = (_LINEAR_UNITS, feature_count), (_LINEAR_UNITS, 1), 0, (feature_count, 1)
    return Combiner(*(np.zeros(shape, dtype=np.float32) for shape in shapes))
