"""`EmbeddingClassifier`: a classifier for frozen embeddings and classes with few rows."""

from collections.abc import Mapping
from copy import copy
from dataclasses import fields
from typing import Self

import numpy as np
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from svckit._storage import SavableEstimator, storable
from svckit._utils.arrays import is_tensor, to_numpy
from svckit._utils.threads import map_blocks
from svckit._utils.typing import ArrayLike
from svckit.heads._combiner import Combiner, make_initial_combiner
from svckit.heads._episodes import BLOCK_VALUES, cross_fit_combiner
from svckit.heads._similarity import Similarities, fit_similarities
from svckit.heads._summary import Normalizer, read_block, summarize_rows
from svckit.heads._targets import check_targets, compute_accuracy
from svckit.validation import (
    ClassesLike,
    InputError,
    LabelsLike,
    RandomStateLike,
    encode_labels,
    factorize_labels,
    resolve_seed,
)


@storable(
    "estimator.embedding_classifier",
    *("classes_", "train_counts_", "logit_prior_", "uses_class_embeddings_", "arrays_"),
    *("n_features_in_", "feature_names_in_"),
)
class EmbeddingClassifier(ClassifierMixin, SavableEstimator):
    """Classify frozen embeddings, including classes with few or no training rows.

    Several closed-form models rate each class: whitened class means, a kernel density, a kernel
    ridge regression and the class name. A small network that all classes share combines them
    according to the row count of the class. It is fitted on training rows that the closed-form
    models did not see, so there is nothing to tune.

    Parameters
    ----------
    classes : array-like of shape (K,), optional
        Every class, in the order of the logits' columns, including those without a training row.
        By default the sorted distinct labels, or ``range(K)`` for integer labels with
        `class_embeddings`.
    class_embeddings : array-like of shape (K, d), optional
        The encoder's embedding of each class name. Names are ignored if they do not resemble the
        rows of their classes, as for numeric codes.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the held-out rows and the network.
    n_jobs : int, optional
        The number of threads. None uses up to eight cores, and -1 all.

    Attributes
    ----------
    classes_ : ndarray of shape (K,)
    train_counts_ : ndarray of shape (K,)
        The number of training rows of each class.
    logit_prior_ : ndarray of shape (K,)
        The class prior that the logits reflect, proportional to ``train_counts_ + 1``.
    uses_class_embeddings_ : bool
        Whether `class_embeddings` was given and found informative.
    arrays_ : dict of ndarray
        The fitted model, for `compute_logits`.
    n_features_in_ : int

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> head = EmbeddingClassifier().fit(X[:200], y[:200])
    >>> head.decision_function(X[200:]).shape
    (1597, 10)
    >>> head.score(X[200:], y[200:]) > 0.8
    True
    """

    def __init__(
        self,
        classes: ClassesLike | None = None,
        class_embeddings: ArrayLike | None = None,
        *,
        random_state: RandomStateLike = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.classes = classes
        self.class_embeddings = class_embeddings
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: ArrayLike, y: LabelsLike) -> Self:
        """Fit on training rows, in linear time and bounded memory.

        Parameters
        ----------
        X : array-like or tensor of shape (n, d)
            Embeddings of any scale. A memory map is read block by block.
        y : array-like of shape (n,)
            Class names, or indices into `classes`.

        Returns
        -------
        self
        """
        X, seed = self._check_embeddings(X, reset=True), resolve_seed(self.random_state)
        names = self._check_class_embeddings()
        classes = self._resolve_classes(y, names)
        labels = encode_labels(y, len(classes), classes, len(X))
        normalizer, summary = summarize_rows(X, labels, len(classes), names, seed, self.n_jobs)
        combiner = cross_fit_combiner(summary, seed, self.n_jobs)
        similarities = fit_similarities(summary)
        if combiner is None:
            feature_count = len(similarities.compute_features(summary.exemplars[:1]))
            combiner = make_initial_combiner(feature_count)

        self.classes_, self.train_counts_ = classes, np.bincount(labels, minlength=len(classes))
        self.logit_prior_ = (self.train_counts_ + 1) / (len(labels) + len(classes))
        self.uses_class_embeddings_ = bool(len(summary.names))
        self.arrays_ = vars(normalizer) | vars(similarities) | vars(combiner)
        self.arrays_["log_prior"] = np.log(self.logit_prior_).astype(np.float32)
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Return the logits, which are log-probabilities under `logit_prior_`.

        Parameters
        ----------
        X : array-like or tensor of shape (n, d)

        Returns
        -------
        ndarray of shape (n, K)
            In the order of `classes_`. For two classes, the (n,) log-odds of the second, as in
            scikit-learn; `SetPredictor` accepts both forms.
        """
        logits = self.predict_log_proba(X)
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the (n, K) log-probabilities of the (n, d) embeddings `X`."""
        check_is_fitted(self, "arrays_")
        return compute_logits(self._check_embeddings(X, reset=False), self.arrays_, self.n_jobs)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the (n, K) probabilities of the (n, d) embeddings `X`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the (n,) most probable classes of the (n, d) embeddings `X`."""
        indices = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[indices]

    def score(self, X: ArrayLike, y: LabelsLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy of `predict`.

        Parameters
        ----------
        X : array-like or tensor of shape (n, d)
        y : array-like of shape (n,)
            Class names, or indices into them.
        sample_weight : array-like of shape (n,), optional

        Returns
        -------
        float
        """
        return compute_accuracy(self.predict_log_proba(X), y, self.classes_, sample_weight)

    def _prepare_save(self) -> Self:
        stored = copy(self)
        stored.random_state = self.random_state if isinstance(self.random_state, int) else None
        return stored

    def _check_embeddings(self, X: ArrayLike, *, reset: bool) -> np.ndarray:
        # `read_block` checks the values, so that a memory map is not loaded here.
        X = to_numpy(X) if is_tensor(X) else X
        return validate_data(
            self, X, reset=reset, ensure_all_finite=False, ensure_min_samples=int(reset)
        )

    def _check_class_embeddings(self) -> np.ndarray | None:
        if self.class_embeddings is None:
            return None
        names = check_array(to_numpy(self.class_embeddings), ensure_all_finite=False)
        if names.shape[1] != self.n_features_in_:
            raise InputError(
                f"class_embeddings has {names.shape[1]} columns, but X has {self.n_features_in_}. "
                "Encode the class names with the model that encoded the rows.",
                parameter="class_embeddings",
            )
        return read_block(names, slice(None), "class_embeddings")

    def _resolve_classes(self, y: LabelsLike, names: np.ndarray | None) -> np.ndarray:
        if self.classes is not None:
            classes = factorize_labels(y, self.classes)[1]
            assert classes is not None
        else:
            classes = np.unique(check_targets(y))
            if names is not None and classes.dtype.kind in "iu" and len(classes) != len(names):
                classes = np.arange(len(names))
        if names is not None and len(names) != len(classes):
            raise InputError(
                f"class_embeddings has {len(names)} rows for {len(classes)} classes. Pass "
                "classes= with one name for each row of class_embeddings, in the same order.",
                parameter="classes",
            )
        return classes


def compute_logits(
    embeddings: ArrayLike, arrays: Mapping[str, np.ndarray], n_jobs: int | None = None
) -> np.ndarray:
    """Evaluate an `EmbeddingClassifier` that is stored as plain arrays, as in a torch module.

    Parameters
    ----------
    embeddings : array-like or tensor of shape (n, d)
    arrays : mapping of ndarray
        The `arrays_` of a fitted classifier.
    n_jobs : int, optional
        The number of threads.

    Returns
    -------
    ndarray of shape (n, K)
        Log-probabilities, in float32 unless `embeddings` is float64.
    """

    def restore_part[T: (Normalizer, Similarities, Combiner)](cls: type[T]) -> T:
        return cls(**{field.name: arrays[field.name] for field in fields(cls)})

    normalizer, similarities = restore_part(Normalizer), restore_part(Similarities)
    combiner = restore_part(Combiner)
    X, log_prior = to_numpy(embeddings), arrays["log_prior"]
    dtype = np.float64 if X.dtype == np.float64 else np.float32
    result: np.ndarray = np.empty((len(X), len(log_prior)), dtype=dtype)

    def fill_block(block: slice) -> None:
        rows = normalizer.normalize(read_block(X, block, dtype=dtype))
        features = similarities.compute_features(rows)
        result[block] = log_softmax(combiner.compute_logits(features) + log_prior, axis=1)

    width = max(len(log_prior), len(similarities.exemplars) // 16, X.shape[1] // 4)
    map_blocks(fill_block, len(X), width, n_jobs, BLOCK_VALUES // 2)
    return result
