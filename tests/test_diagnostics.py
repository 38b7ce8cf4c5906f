from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from svckit import diagnostics

COUNTS = [200, 60, 20, 8, 1]


def make_clusters(seed, counts=COUNTS, width=5):
    centroids = np.random.default_rng(0).normal(size=(len(counts), width))
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.repeat(range(len(counts)), counts))
    return centroids[y] + rng.normal(size=(len(y), width)), y


@pytest.mark.parametrize(("ddof", "width"), [(0, 5), (1, 2000)])
def test_variance_is_the_trace_of_the_covariance(ddof, width):
    features, y = make_clusters(1, width=width)
    traces = [features[y == k].var(axis=0, ddof=ddof).sum() for k in range(4)]
    actual = diagnostics.per_class_feature_variance(features, y, ddof=ddof, classes=range(6))
    assert actual == pytest.approx([*traces, np.nan, np.nan], nan_ok=True)


def test_consistency():
    features, y = make_clusters(1)
    assert diagnostics.prediction_consistency(features, 3 * features, y) == pytest.approx([1] * 5)
    a, b = [[1, 0], [1, 0], [0, 0], [0, 0]], [[0, 1], [-1, 0], [0, 0], [1, 1]]
    assert diagnostics.prediction_consistency(a, b, list("abcd")).tolist() == [0, -1, 1, 0]


@given(st.integers(0, 10_000))
def test_compactness_ignores_rotation_and_scale(seed):
    features, y = make_clusters(seed)
    centroids = np.array([features[y == k].mean(axis=0) for k in range(5)])
    gaps = np.sort(cdist(centroids, centroids))[:, 1]
    expected = [cdist(features[y == k], centroids[[k]]).mean() / gaps[k] for k in range(4)]
    rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=(5, 5)))[0]
    assert diagnostics.feature_compactness(7 * features @ rotation, y)[:4] == pytest.approx(
        expected
    )


def test_compactness_over_several_blocks_of_classes():
    features = np.repeat(np.arange(700.0) * 4, 2) + np.tile([-1, 1], 700)
    actual = diagnostics.feature_compactness(features[:, None], np.repeat(range(700), 2))
    assert actual == pytest.approx([0.25] * 700)


def test_balancedness():
    assert diagnostics.balancedness([0.4, np.nan, 0.4], 0.1) == 1
    assert diagnostics.balancedness([0, 1, 1], 0.5) == pytest.approx((5 + 4 * np.exp(-2)) / 9)


def test_linear_probe_is_discriminant_analysis_with_equal_priors():
    train, test = make_clusters(1, [80] * 4), make_clusters(2, [200] * 4)
    is_correct = LinearDiscriminantAnalysis().fit(*train).predict(test[0]) == test[1]
    expected = [is_correct[test[1] == k].mean() for k in range(4)]
    assert diagnostics.linear_probe_accuracy(*train, *test) == pytest.approx(expected, abs=0.006)


def test_deviation():
    features, y = make_clusters(1)
    same = diagnostics.feature_deviation(features, y, 5 * features, y)
    assert same == pytest.approx([0] * 5, abs=1e-12)
    assert diagnostics.feature_deviation([[2, 0]], [0], [[0, 3]], [0]) == pytest.approx([2**0.5])


def test_subsampling_removes_the_advantage_of_large_classes():
    train, test = make_clusters(1, width=200), make_clusters(2, [300] * 5, width=200)
    plain = diagnostics.feature_deviation(*train, *test)
    equal = diagnostics.feature_deviation(*train, *test, subsample=8)
    assert plain[3] > 3 * plain[0]
    assert equal[3] == pytest.approx(equal[0], rel=0.2)
    assert np.isnan(equal[4])


def test_chance_deviation_is_the_mean_over_all_partitions():
    features = np.random.default_rng(0).normal(size=(6, 3)) + 1
    features[0] = 0
    partitions = [
        (features[list(rows)], [0] * 2, np.delete(features, rows, axis=0), [0] * 4)
        for rows in combinations(range(6), 2)
    ]
    mean_square = np.mean(
        [diagnostics.feature_deviation(*partition) ** 2 for partition in partitions]
    )
    assert diagnostics.chance_feature_deviation(*partitions[0]) == pytest.approx([mean_square**0.5])


def test_weight_norms_of_arrays_layers_and_estimators():
    weight = np.array([[3, 4], [0, 2]], dtype=np.float16)
    for model in (weight, SimpleNamespace(weight=weight), SimpleNamespace(coef_=weight)):
        assert diagnostics.classifier_weight_norms(model).tolist() == [5, 2]


@pytest.mark.parametrize("method", ["pca", "tsne"])
def test_embedding_selects_head_and_tail_by_count(method):
    counts = [8, 200, 1, 20, 60]
    features, y = make_clusters(1, counts)
    embedding = diagnostics.head_tail_embedding(
        features, y, counts, n_classes_each=1, max_rows_per_class=12, method=method
    )
    assert embedding.points.shape == (20, 2)
    np.testing.assert_array_equal(y[embedding.rows], np.where(embedding.is_tail, 0, 1))


def test_invalid_input_raises():
    features, y = make_clusters(1)
    with pytest.raises(ValueError, match="same layer"):
        diagnostics.feature_deviation(features, y, features[:, :3], y)
    with pytest.raises(ValueError, match="Did you mean 'tsne'"):
        diagnostics.head_tail_embedding(features, y, COUNTS, method="t-sne")
    features[7, 1] = np.nan
    with pytest.raises(ValueError, match="row 7"):
        diagnostics.per_class_feature_variance(features, y)


def test_subsamples_do_not_depend_on_row_order():
    (features, y), test = make_clusters(1), make_clusters(2)
    deviations, points = [], []
    for rows in (slice(None), np.argsort(y)):
        deviations.append(
            diagnostics.feature_deviation(features[rows], y[rows], *test, subsample=5)
        )
        points.append(diagnostics.head_tail_embedding(features[rows], y[rows], COUNTS).points)
    np.testing.assert_array_equal(*deviations)
    np.testing.assert_array_equal(*points)
