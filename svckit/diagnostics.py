"""Per-class statistics of a model's features and classifier weights.

Each per-class result is in the order of `classes` (by default the label indices, or the sorted
names), and is NaN for a class with too few rows. Pass ``classes=range(K)`` if the last classes may
have no row. `svckit.plots` has a plot for each function.
"""

__lazy_modules__ = ["sklearn.decomposition", "sklearn.manifold", "svckit.heads"]

from typing import NamedTuple

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from svckit._utils.arrays import to_numpy
from svckit._utils.sampling import rank_by_key, rank_in_class
from svckit._utils.threads import map_blocks, split_row_blocks
from svckit._utils.typing import ArrayLike
from svckit.heads._moments import compute_class_moments, sum_by_class
from svckit.metrics._arrays import check_matrix, compute_class_means, divide_or_nan, draw_row_keys
from svckit.metrics._inputs import infer_classes
from svckit.validation import (
    ClassesLike,
    CountsLike,
    LabelsLike,
    RandomStateLike,
    align_counts,
    check_count,
    check_positive,
    encode_labels,
    make_unknown_name_error,
    resolve_seed,
)

__all__ = [
    "Embedding",
    "balancedness",
    "chance_feature_deviation",
    "check_features",
    "classifier_weight_norms",
    "feature_compactness",
    "feature_deviation",
    "head_tail_embedding",
    "linear_probe_accuracy",
    "per_class_feature_variance",
    "prediction_consistency",
]

_MIN_EMBEDDED_CLASS_ROWS = 5


class Embedding(NamedTuple):
    """The result of `head_tail_embedding`.

    Attributes
    ----------
    points : ndarray of shape (m, 2)
        The coordinates of the selected rows.
    rows, labels : ndarray of shape (m,)
        Their row indices and class indices.
    is_tail : ndarray of shape (m,)
        Whether each belongs to a tail class.
    """

    points: np.ndarray
    rows: np.ndarray
    labels: np.ndarray
    is_tail: np.ndarray


class _LabeledFeatures(NamedTuple):
    values: np.ndarray
    labels: np.ndarray
    n_classes: int

    def count_rows(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=self.n_classes)

    def compute_centroids(self, normalize: bool = False) -> np.ndarray:
        """Average the rows of each class, optionally scaled to unit length; NaN without rows."""
        sums = np.zeros((self.n_classes, self.values.shape[1]))
        for block in split_row_blocks(*self.values.shape):
            values = self.values[block].astype(np.float64)
            if normalize:
                values /= _compute_norms(values).clip(min=np.finfo(np.float64).tiny)[:, None]
            classes, indices = np.unique(self.labels[block], return_inverse=True)
            sums[classes] += sum_by_class(values, indices, len(classes))
        return divide_or_nan(sums, self.count_rows()[:, None])

    def compute_dispersion(self, centroids: np.ndarray, power: int, ddof: int) -> np.ndarray:
        """Average the distance to the centroid, to a `power`; NaN for fewer than two rows."""
        distances = map_blocks(
            lambda block: _compute_norms(self.values[block] - centroids[self.labels[block]]),
            *self.values.shape,
        )
        means = compute_class_means(np.concatenate(distances) ** power, self.labels, self.n_classes)
        row_counts = np.where(self.count_rows() > max(1, ddof), self.count_rows(), np.nan)
        return means * (row_counts / (row_counts - ddof)) ** (power / 2)

    def sample_rows(self, limit: int, generator: np.random.Generator) -> np.ndarray:
        """Select up to `limit` random rows per class, independently of the row order."""
        keys = draw_row_keys(self.values, generator)
        rows = np.flatnonzero(rank_by_key(self.labels, keys) < limit)
        return rows[np.lexsort((keys[rows], self.labels[rows]))]


def check_features(
    features: ArrayLike, y: LabelsLike, *, classes: ClassesLike | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Validate features, and encode their labels as class indices.

    Parameters
    ----------
    features : array-like of shape (n, d)
        The features of each row.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    classes : array-like of shape (K,), optional
        The classes, in result order. By default the label indices, or the sorted names.

    Returns
    -------
    features : ndarray of shape (n, d)
    labels : ndarray of shape (n,)
    """
    (data,) = _read_features([(features, y)], classes)
    return data.values, data.labels


def per_class_feature_variance(
    features: ArrayLike, y: LabelsLike, *, ddof: int = 0, classes: ClassesLike | None = None
) -> np.ndarray:
    """Compute the mean squared distance of each class's features from their centroid.

    Parameters
    ----------
    features : array-like of shape (n, d)
        The features of each row.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    ddof : int, default=0
        As in `numpy.var`. Use 1, the unbiased estimate, to compare classes of different counts.
    classes : array-like of shape (K,), optional
        The classes, in result order. By default the label indices, or the sorted names.

    Returns
    -------
    ndarray of shape (K,)
        NaN for a class with fewer than two rows.

    Examples
    --------
    >>> per_class_feature_variance([[0, 0], [2, 0], [5, 5]], [0, 0, 1])
    array([ 1., nan])
    """
    (data,) = _read_features([(features, y)], classes)
    return data.compute_dispersion(data.compute_centroids(), power=2, ddof=ddof)


def prediction_consistency(
    view_a: ArrayLike, view_b: ArrayLike, y: LabelsLike, *, classes: ClassesLike | None = None
) -> np.ndarray:
    """Compute each class's mean cosine similarity between two augmented views of its rows.

    Parameters
    ----------
    view_a, view_b : array-like of shape (n, d)
        The embeddings or probabilities of the two views.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    classes : array-like of shape (K,), optional
        The classes, in result order. By default the label indices, or the sorted names.

    Returns
    -------
    ndarray of shape (K,)
    """
    first, second = _read_features([(view_a, y), (view_b, y)], classes)
    norms = _compute_norms(first.values), _compute_norms(second.values)
    products = np.einsum("ij,ij->i", first.values, second.values, dtype=np.float64)
    # The similarity of a zero vector is defined as 1 with another zero vector, and 0 otherwise.
    cosines = np.where(
        norms[0] * norms[1] > 0, divide_or_nan(products, norms[0] * norms[1]), np.equal(*norms)
    )
    return compute_class_means(cosines.clip(-1, 1), first.labels, first.n_classes)


def feature_compactness(
    features: ArrayLike, y: LabelsLike, *, ddof: int = 0, classes: ClassesLike | None = None
) -> np.ndarray:
    """Divide each class's mean distance to its centroid by the distance to the nearest centroid.

    Lower is more compact. The ratio is invariant to rotation and scaling. The literature has no
    standard definition of compactness; this one is svckit's.

    Parameters
    ----------
    features : array-like of shape (n, d)
        The features of each row.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    ddof : int, default=0
        As in `per_class_feature_variance`.
    classes : array-like of shape (K,), optional
        The classes, in result order. By default the label indices, or the sorted names.

    Returns
    -------
    ndarray of shape (K,)
        NaN for a class with fewer than two rows.
    """
    (data,) = _read_features([(features, y)], classes)
    present = np.flatnonzero(data.count_rows())
    if len(present) < 2:
        raise ValueError("feature_compactness requires at least two classes in y.")
    centroids = data.compute_centroids()
    points = centroids[present] - centroids[present].mean(axis=0)
    half_squares = _compute_norms(points) ** 2 / 2
    separations = np.full(data.n_classes, np.nan)
    for block in split_row_blocks(len(points), len(points)):
        costs = half_squares - points[block] @ points.T  # ordered as the distances are
        np.fill_diagonal(costs[:, block], np.inf)
        separations[present[block]] = _compute_norms(points[block] - points[costs.argmin(axis=1)])
    with np.errstate(divide="ignore", invalid="ignore"):
        return data.compute_dispersion(centroids, power=1, ddof=ddof) / separations


def balancedness(accuracies: ArrayLike, sigma: float) -> float:
    """Compute the mean of ``exp(-(a_i - a_j)**2 / sigma)`` over all pairs of classes.

    The result is 1 when all accuracies are equal.

    Parameters
    ----------
    accuracies : array-like of shape (K,)
        The accuracy of each class; NaN is omitted. To evaluate features instead of a classifier,
        pass the result of `linear_probe_accuracy`.
    sigma : float
        The kernel width. It has no standard value and depends on the unit of `accuracies`.

    Returns
    -------
    float

    References
    ----------
    Kang, Li, Xie, Yuan and Feng. "Exploring Balanced Feature Spaces for Representation Learning."
    ICLR 2021.

    Examples
    --------
    >>> balancedness([0.8, 0.8, 0.8], sigma=0.1)
    1.0
    """
    array = to_numpy(accuracies).astype(np.float64)
    if array.ndim != 1 or np.isnan(array).all() or np.isinf(array).any():
        raise ValueError("accuracies must have one number per class, as class_accuracy returns.")
    sigma = check_positive("sigma", sigma)
    values, counts = np.unique(array[~np.isnan(array)], return_counts=True)
    total = sum(
        counts[block] @ np.exp(-((values[block, None] - values) ** 2) / sigma) @ counts
        for block in split_row_blocks(len(values), len(values))
    )
    return float(total / counts.sum() ** 2)


def linear_probe_accuracy(
    train_features: ArrayLike,
    train_y: LabelsLike,
    test_features: ArrayLike,
    test_y: LabelsLike,
    *,
    classes: ClassesLike | None = None,
) -> np.ndarray:
    """Compute the per-class test accuracy of a linear classifier on frozen features.

    The classifier is linear discriminant analysis with equal priors, which has a closed form and
    does not favor frequent classes.

    Parameters
    ----------
    train_features, test_features : array-like of shape (n, d) and (m, d)
        Features from the same layer.
    train_y, test_y : array-like of shape (n,) and (m,)
        Their labels.
    classes : array-like of shape (K,), optional
        The classes, in result order. By default the label indices, or the sorted names.

    Returns
    -------
    ndarray of shape (K,)
    """
    train, test = _read_features([(train_features, train_y), (test_features, test_y)], classes)
    row_counts = train.count_rows()
    batches = (
        (train.values[block], train.labels[block])
        for block in split_row_blocks(*train.values.shape)
    )
    moments = compute_class_moments(batches, row_counts)
    weights = moments.solve_discriminant(shrinkage=0.0)
    biases = np.where(row_counts > 0, (weights * moments.means).sum(axis=1) / -2, -np.inf)
    predicted = [
        ((test.values[block] - moments.center) @ weights.T + biases).argmax(axis=1)
        for block in split_row_blocks(len(test.values), max(weights.shape))
    ]
    is_correct = np.concatenate(predicted) == test.labels
    return compute_class_means(is_correct, test.labels, test.n_classes)


def feature_deviation(
    train_features: ArrayLike,
    train_y: LabelsLike,
    test_features: ArrayLike,
    test_y: LabelsLike,
    *,
    subsample: int | None = None,
    n_repeats: int = 20,
    random_state: RandomStateLike = 0,
    classes: ClassesLike | None = None,
) -> np.ndarray:
    """Compute each class's distance between the train and test means of unit-length features.

    The distance includes sampling noise, which is larger for rare classes.
    `chance_feature_deviation` gives its size, and `subsample` equalizes it.

    Parameters
    ----------
    train_features, test_features : array-like of shape (n, d) and (m, d)
        Features from the same layer.
    train_y, test_y : array-like of shape (n,) and (m,)
        Their labels.
    subsample : int, optional
        Compute each training mean from this many random rows. Smaller classes get NaN.
    n_repeats : int, default=20
        The number of subsamples to average over.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the subsamples.
    classes : array-like of shape (K,), optional
        The classes, in result order. By default the label indices, or the sorted names.

    Returns
    -------
    ndarray of shape (K,)

    References
    ----------
    Ye, Chen, Zhan and Chao. "Identifying and Compensating for Feature Deviation in Imbalanced Deep
    Learning." 2020. https://arxiv.org/abs/2001.01385
    """
    train, test = _read_features([(train_features, train_y), (test_features, test_y)], classes)
    test_means = test.compute_centroids(normalize=True)
    if subsample is None:
        return _compute_norms(train.compute_centroids(normalize=True) - test_means)
    subsample, n_repeats = check_count("subsample", subsample), check_count("n_repeats", n_repeats)
    generator, total = np.random.default_rng(resolve_seed(random_state)), np.zeros(train.n_classes)
    canonical = train.sample_rows(len(train.labels), generator)
    for _ in range(n_repeats):
        rows = canonical[rank_in_class(train.labels[canonical], generator) < subsample]
        sample = _LabeledFeatures(train.values[rows], train.labels[rows], train.n_classes)
        total += _compute_norms(sample.compute_centroids(normalize=True) - test_means)
    return np.where(train.count_rows() >= subsample, total / n_repeats, np.nan)


def chance_feature_deviation(
    train_features: ArrayLike,
    train_y: LabelsLike,
    test_features: ArrayLike,
    test_y: LabelsLike,
    *,
    classes: ClassesLike | None = None,
) -> np.ndarray:
    """Compute the root mean square `feature_deviation` over all train-test partitions.

    This is the deviation that sampling noise alone causes.

    Parameters
    ----------
    train_features, test_features : array-like of shape (n, d) and (m, d)
        Features from the same layer.
    train_y, test_y : array-like of shape (n,) and (m,)
        Their labels.
    classes : array-like of shape (K,), optional
        The classes, in result order. By default the label indices, or the sorted names.

    Returns
    -------
    ndarray of shape (K,)
    """
    parts = _read_features([(train_features, train_y), (test_features, test_y)], classes)
    train_rows, test_rows = (part.count_rows() for part in parts)
    total_rows = train_rows + test_rows
    sums = np.add(
        *(part.count_rows()[:, None] * part.compute_centroids(normalize=True) for part in parts)
    )
    nonzero_rows = sum(
        np.bincount(part.labels, part.values.any(axis=1), part.n_classes) for part in parts
    )
    scatter = (nonzero_rows - divide_or_nan(_compute_norms(sums) ** 2, total_rows)).clip(min=0)
    return np.sqrt(divide_or_nan(scatter * total_rows, (total_rows - 1) * train_rows * test_rows))


def classifier_weight_norms(weight: object) -> np.ndarray:
    """Compute the norm of each class's weight vector, which cross-entropy inflates for the head.

    Parameters
    ----------
    weight : array-like of shape (K, d), linear layer or scikit-learn linear model
        The weight of the classifier.

    Returns
    -------
    ndarray of shape (K,)
    """
    matrix = getattr(weight, "weight", getattr(weight, "coef_", weight))
    return _compute_norms(check_matrix(to_numpy(matrix), "weight"))


def head_tail_embedding(
    features: ArrayLike,
    y: LabelsLike,
    train_counts: CountsLike,
    *,
    n_classes_each: int = 4,
    max_rows_per_class: int = 150,
    method: str = "pca",
    random_state: RandomStateLike = 0,
    classes: ClassesLike | None = None,
) -> Embedding:
    """Project the features of the most and the least frequent classes to two dimensions.

    Parameters
    ----------
    features : array-like of shape (n, d)
        The features of each row.
    y : array-like of shape (n,)
        The true labels, as column indices or class names.
    train_counts : array-like of shape (K,) or mapping
        The number of training rows of each class.
    n_classes_each : int, default=4
        The number of head classes, and of tail classes. Classes with at least five rows in `y` are
        preferred.
    max_rows_per_class : int, default=150
        Larger classes are subsampled.
    method : {"pca", "tsne"}, default="pca"
        PCA keeps variances comparable. t-SNE separates classes better, but distorts variances.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the subsample and the projection.
    classes : array-like of shape (K,), optional
        The classes, in result order. By default the label indices, or the sorted names.

    Returns
    -------
    Embedding
    """
    if method not in ("pca", "tsne"):
        raise make_unknown_name_error("method", method, ("pca", "tsne"))
    check_count("n_classes_each", n_classes_each)
    check_count("max_rows_per_class", max_rows_per_class)
    names, seed = infer_classes([y], classes, train_counts), resolve_seed(random_state)
    counts = align_counts(train_counts, len(names), names).astype(np.float64)
    (data,) = _read_features([(features, y)], names)
    eligible = np.flatnonzero(data.count_rows() >= _MIN_EMBEDDED_CLASS_ROWS)
    if len(eligible) < 2 * n_classes_each:
        eligible = np.flatnonzero(data.count_rows())
    if len(eligible) < 2 or data.values.shape[1] < 2:
        raise ValueError("head_tail_embedding requires at least two classes and two features.")
    ranked = eligible[np.argsort(-counts[eligible], kind="stable")]
    group_size = min(n_classes_each, len(ranked) // 2)
    head, tail = ranked[:group_size], ranked[-group_size:]
    rows = data.sample_rows(max_rows_per_class, np.random.default_rng(seed))
    rows = rows[np.isin(data.labels[rows], [head, tail])]
    projection = (
        PCA(2, random_state=seed)
        if method == "pca"
        else TSNE(perplexity=min(30, (len(rows) - 1) / 3), random_state=seed)
    )
    points = projection.fit_transform(data.values[rows].astype(np.float64))
    return Embedding(points, rows, data.labels[rows], np.isin(data.labels[rows], tail))


def _read_features(
    pairs: list[tuple[ArrayLike, LabelsLike]], classes: ClassesLike | None
) -> list[_LabeledFeatures]:
    """Validate pairs of features and labels that share their classes and their width."""
    names = infer_classes([y for _, y in pairs], classes)
    arrays = [check_matrix(features) for features, _ in pairs]
    if len({array.shape[1] for array in arrays}) > 1:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise ValueError(f"Both arrays must come from the same layer; got shapes {shapes}.")
    return [
        _LabeledFeatures(array, encode_labels(y, len(names), names, len(array)), len(names))
        for array, (_, y) in zip(arrays, pairs, strict=True)
    ]


def _compute_norms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", values, values, dtype=np.float64))
