"""Estimation of the class prior of unlabeled rows, assuming that only the prior has changed."""

__lazy_modules__ = ["scipy.optimize"]

import numpy as np
from scipy import sparse
from scipy.optimize import lsq_linear

from svckit._blocks.rows import Rows
from svckit._inputs import InputSchema
from svckit._utils.typing import Array
from svckit.adjust import EMPrior
from svckit.validation import (
    ClassesLike,
    CountsLike,
    InputError,
    LabelsLike,
    LogitsLike,
    check_positive,
    compute_class_prior,
)

__all__ = ["bbse_prior", "em_prior"]


def em_prior(
    logits: LogitsLike,
    prior: CountsLike,
    *,
    smoothing: float = 1.0,
    classes: ClassesLike | None = None,
) -> np.ndarray:
    """Estimate the prior by maximum likelihood. The logits must be calibrated.

    Parameters
    ----------
    logits : array-like of shape (n, K)
        Logits or probabilities of the new rows.
    prior : array-like of shape (K,) or mapping
        The class prior that the logits reflect, as counts or probabilities.
    smoothing : float, default=1.0
        A pseudo-count added to the estimated and the expected count of each class, so that a few
        rows neither exclude nor inflate a rare class. 0 gives plain maximum likelihood.
    classes : array-like of shape (K,), optional
        The class names, if `prior` is keyed by name.

    Returns
    -------
    ndarray of shape (K,)

    References
    ----------
    M. Saerens, P. Latinne and C. Decaestecker. Adjusting the Outputs of a Classifier to New a
    Priori Probabilities: A Simple Procedure. Neural Computation 14(1), 2002.

    Examples
    --------
    >>> probabilities = [[0.9, 0.1]] * 740 + [[0.1, 0.9]] * 260
    >>> em_prior(probabilities, prior=[0.5, 0.5]).round(2)
    array([0.8, 0.2])
    """
    return EMPrior(prior, smoothing=smoothing, classes=classes).fit(logits).estimated_prior_


def bbse_prior(
    held_out_logits: LogitsLike,
    y: LabelsLike,
    logits: LogitsLike,
    *,
    penalty: float = 1.0,
    smoothing: float = 1.0,
    classes: ClassesLike | None = None,
) -> np.ndarray:
    """Estimate the prior from a confusion matrix, which needs no calibration.

    It finds the ratios ``w >= 0`` of new to old prior that best explain how often each class is
    predicted, weighting each frequency by its sampling error. On a long tail the confusion matrix
    is singular; the ratios that it leaves undetermined stay near 1.

    Parameters
    ----------
    held_out_logits : array-like of shape (n_held_out, K)
        Logits or probabilities of labeled rows that the model was not trained on.
    y : array-like of shape (n_held_out,)
        Their labels, as column indices or class names.
    logits : array-like of shape (n, K)
        Logits or probabilities of the new rows.
    penalty : float, default=1.0
        The strength of the shrinkage of the ratios to 1: the inverse of their prior variance.
    smoothing : float, default=1.0
        As in `em_prior`; it keeps every class above 0.
    classes : array-like of shape (K,), optional
        The class names.

    Returns
    -------
    ndarray of shape (K,)

    References
    ----------
    Z. Lipton, Y.-X. Wang and A. Smola. Detecting and Correcting for Label Shift with Black Box
    Predictors. ICML, 2018. https://arxiv.org/abs/1802.03916
    """
    penalty = check_positive("penalty", penalty)
    smoothing = check_positive("smoothing", smoothing, or_zero=True)
    schema, old = InputSchema.infer(held_out_logits, y, classes=classes, check_columns=False)
    new = schema.read(logits)
    n_old, n_new, n_classes = len(old), len(new), len(schema.classes)
    if old.labels is None or not n_new:
        raise InputError("bbse_prior needs the labels y, and at least one row of logits.")
    entries = np.full(n_old, 1 / n_old), (old.compute_column(_predict_labels), old.labels)
    confusion = sparse.csr_array(entries, shape=(n_classes, n_classes))
    old_rates = confusion.sum(axis=1)
    new_rates = np.bincount(new.compute_column(_predict_labels), minlength=n_classes) / n_new
    errors = np.sqrt((old_rates + 1 / n_old) / n_old + (new_rates + 1 / n_new) / n_new)
    system = sparse.diags_array(1 / errors) @ confusion
    targets = np.r_[(new_rates - old_rates) / errors, np.zeros(n_classes)]
    shift = np.zeros(n_classes)
    # Reweighting weakens the ridge where the data show a large shift, as a Cauchy prior does.
    for _ in range(3):
        ridge = sparse.diags_array(1 / np.sqrt(1 / penalty + shift**2))
        shift = lsq_linear(sparse.vstack([system, ridge]), targets, (-1, np.inf), tol=1e-8).x

    prior = compute_class_prior(np.bincount(old.labels, minlength=n_classes))
    pseudo_count = smoothing / n_new
    estimate = prior * (prior * (1 + shift) + pseudo_count) / (prior + pseudo_count)
    return estimate / estimate.sum()


def _predict_labels(rows: Rows) -> Array:
    return rows.logits.argmax(1)[:, None]
