"""A fitted scikit-learn classifier as a source of logits over a fixed list of classes."""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator, clone
from sklearn.dummy import DummyClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from svckit._storage import Serializable, storable
from svckit.classifier._rows import select_rows
from svckit.validation import PSEUDO_COUNT, ParameterError, encode_labels

# This much of the prior is added to every probability, which orders the classes at zero.
_SMOOTHING = 1e-9
_MARGIN_PRIOR_EXPONENT = 0.05


@storable("classifier.model", "estimator", "columns", "prior")
@dataclass
class ClassifierModel(Serializable):
    estimator: BaseEstimator
    #: The index among all classes of each of ``estimator.classes_``.
    columns: np.ndarray
    #: (K,) the class frequencies that the estimator was trained on.
    prior: np.ndarray

    @classmethod
    def wrap(cls, estimator: BaseEstimator, classes: np.ndarray, counts: np.ndarray) -> Self:
        """Take a fitted `estimator`, and the (K,) training rows of each class."""
        columns = encode_labels(estimator.classes_, len(classes), classes)
        prior = np.maximum(counts, PSEUDO_COUNT) / counts.sum()
        if (declared := getattr(get_final_step(estimator), "logit_prior_", None)) is not None:
            prior[columns] = declared
        elif not hasattr(estimator, "predict_proba"):
            # Margins vary far less with the class frequency than log-probabilities do.
            prior = prior**_MARGIN_PRIOR_EXPONENT / np.sum(prior**_MARGIN_PRIOR_EXPONENT)
        return cls(estimator, columns, prior)

    def compute_logits(self, X: ArrayLike) -> np.ndarray:
        """Return finite (n, K) log-probabilities.

        Nothing is known of a class that the estimator never saw, so its probability is its prior.
        That is raised to the level of the rarest known classes, for estimators that ignore priors.
        """
        if hasattr(self.estimator, "predict_proba"):
            known = self.estimator.predict_proba(X)
        else:
            scores = np.asarray(self.estimator.decision_function(X), dtype=np.float64)
            known = softmax(
                np.column_stack([-scores, scores]) / 2 if scores.ndim == 1 else scores, axis=1
            )
        if known.shape[1] != len(self.columns):
            raise ParameterError(
                f"estimator gives {known.shape[1]} scores for {len(self.columns)} classes. It must "
                "give one per class, as SVC does with decision_function_shape='ovr'.",
                parameter="estimator",
            )
        rarest = np.argsort(self.prior[self.columns], stable=True)[: 1 + len(self.columns) // 4]
        ratios = (known[:, rarest] / self.prior[self.columns[rarest]]).mean(axis=1, keepdims=True)
        probabilities = self.prior * ratios.clip(1)
        probabilities[:, self.columns] = known + _SMOOTHING * self.prior[self.columns]
        return np.log(probabilities, out=probabilities)


def fit_estimator(
    estimator: BaseEstimator, X: ArrayLike, y: np.ndarray, indices: np.ndarray
) -> BaseEstimator:
    """Fit a clone on the rows `indices`."""
    labels = y[indices]
    # Most classifiers refuse a single class, which a split of few rows can leave.
    is_constant = (labels == labels[0]).all() and (y != labels[0]).any()
    with warnings.catch_warnings():
        # On a long tail this is expected, and does not indicate a regression target.
        warnings.filterwarnings("ignore", "The number of unique classes is greater")
        return (DummyClassifier() if is_constant else clone(estimator)).fit(
            select_rows(X, indices), labels
        )


def get_final_step(estimator: BaseEstimator) -> BaseEstimator:
    """Return the classifier inside pipelines and `FrozenEstimator`."""
    while isinstance(estimator, Pipeline | FrozenEstimator):
        estimator = estimator[-1] if isinstance(estimator, Pipeline) else estimator.estimator
    return estimator
