"""Each score against its formula, and the identities between scores."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from scipy.stats import kstest

from svckit import SetPredictor
from svckit.scores import (
    APS,
    KNN,
    LAC,
    PAS,
    RAPS,
    SAPS,
    SOCOP,
    TACP,
    ClassSimilarity,
    Energy,
    Entmax,
    Margin,
    Rank,
    RankedScore,
    Score,
    TopK,
)
from tests.simulated import draw, long_tail

K = 9
PRIOR = long_tail(K, 20)
Z, Y = draw(400, K, signal=1.5, prior=PRIOR)
P = softmax(Z.astype(np.float64), axis=1)
RANK = (-Z).argsort(axis=1).argsort(axis=1) + 1
MASS = np.take_along_axis(np.sort(P, axis=1)[:, ::-1].cumsum(axis=1), RANK - 1, axis=1)
TOP = P.max(axis=1, keepdims=True)


def compute_scores(score, z=Z, y=Y, **options):
    return -SetPredictor(score, randomized=False, **options).fit(z, y).conformity(z)


def predict_sets(score, **options):
    return SetPredictor(score, **options).fit(Z[:200], Y[:200]).predict(Z[200:])


def compute_entmax(power):
    return (np.maximum(Z[:, None, :] - Z[:, :, None], 0) ** power).sum(axis=2) ** (1 / power)


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        (LAC(), -np.log(P)),
        (PAS(PRIOR), -np.log(P / PRIOR * PRIOR.min())),
        (APS(), MASS - 1),
        (RAPS(0.1, 3), MASS - 1 + 0.1 * np.maximum(RANK - 3, 0)),
        (SAPS(0.3), TOP + 0.3 * (RANK - 1)),
        (TopK(), RANK),
        (Rank(), RANK - P),
        (Margin(), np.where(RANK == 1, np.sort(P, axis=1)[:, -2:-1], TOP) - P),
        (Entmax(), compute_entmax(1)),
        (Entmax(1.5), compute_entmax(2)),
        (Entmax(1), Z.max(axis=1, keepdims=True) - Z),
        (TACP(None, 0.1, 2, prior=PRIOR), 0.1 * (np.arange(K) < 2) * np.maximum(RANK - 2, 0) - P),
        (TACP(None, 0.1, 2, soft=True, prior=PRIOR), 0.1 * PRIOR * np.maximum(RANK - 2, 0) - P),
        (Energy(), MASS * np.logaddexp(0, logsumexp(Z, axis=1, keepdims=True))),
        (Energy(LAC(), 2), -np.log(P / np.logaddexp(0, logsumexp(Z / 2, axis=1, keepdims=True)))),
    ],
    ids=lambda value: repr(value)[:20] if isinstance(value, Score) else "",
)
def test_score_matches_its_formula(score, expected):
    np.testing.assert_allclose(compute_scores(score), expected, atol=2e-5)


def test_randomized_aps_scores_are_uniform():
    z, y = draw(5000, 30, signal=2)
    assert kstest(SetPredictor("aps").fit(z, y).calibration_.scores_ + 1, "uniform").pvalue > 0.01


def test_lac_sets_are_those_of_one_minus_p():
    assert np.array_equal(predict_sets("thr"), predict_sets(lambda z: 1 - softmax(z, axis=1)))


def test_raps_penalty_caps_the_size():
    predictor = SetPredictor(RAPS(0.5, 2)).fit(Z, Y)
    cap = int(2 + (predictor.threshold_ + 1) / 0.5)
    assert predictor.predict(Z).sum(axis=1).max() <= cap < K


def test_randomized_top_k_sizes_average_to_the_threshold():
    z, y = draw(5000, 30, signal=1.5)
    predictor = SetPredictor("top_k").fit(z, y)
    sizes = predictor.predict(z).sum(axis=1)
    assert set(sizes) == {np.floor(predictor.threshold_), np.ceil(predictor.threshold_)}
    assert sizes.mean() == pytest.approx(predictor.threshold_, abs=0.03)


def test_rank_sizes_differ_by_at_most_one():
    assert np.ptp(predict_sets("rank").sum(axis=1)) <= 1


def test_entmax_set_is_the_support_of_sparsemax():
    predictor = SetPredictor("entmax").fit(Z[:200], Y[:200])
    z = Z[200:] / predictor.threshold_
    ordered = -np.sort(-z, axis=1)
    tau = ((ordered.cumsum(axis=1) - 1) / np.arange(1, K + 1)).max(axis=1, keepdims=True)
    assert np.array_equal(predictor.predict(Z[200:]), z > tau)


@pytest.mark.parametrize("penalty", [0.05, 1.0])
def test_socop_is_the_slope_of_the_lower_hull(penalty):
    mass = np.hstack([np.zeros((len(P), 1)), np.sort(MASS, axis=1)])
    cost = (np.arange(K + 1) > 1) + penalty * np.arange(K + 1)

    def compute_slope(i, j):
        return (cost[j] - cost[i]) / (mass[:, j] - mass[:, i])

    hull = [
        np.max(
            [np.min([compute_slope(i, j) for j in range(r, K + 1)], axis=0) for i in range(r)],
            axis=0,
        )
        for r in range(1, K + 1)
    ]
    expected = np.take_along_axis(np.array(hull).T, RANK - 1, axis=1)
    np.testing.assert_allclose(
        penalty * np.exp(compute_scores(SOCOP(penalty))), expected, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("score", "equivalent"),
    [
        (RAPS(0, 3), APS()),
        (PAS(np.ones(K)), LAC()),
        (PAS(PRIOR, importances=PRIOR), LAC()),
        (SOCOP(1e9), LAC()),
        (TACP(APS(), 0, prior=PRIOR), APS()),
        (TACP(APS(), 0.05, 3, head_mass=1.1, prior=PRIOR), RAPS(0.05, 3)),
        (ClassSimilarity(APS(), 0.4, class_groups=np.zeros(K)), APS()),
    ],
)
def test_limiting_parameters_give_other_scores(score, equivalent):
    assert np.array_equal(predict_sets(score), predict_sets(equivalent))


def test_pas_and_lac_agree_class_wise():
    options = {"coverage": "class_wise", "alpha": 0.5}
    assert np.array_equal(predict_sets(PAS(PRIOR), **options), predict_sets(LAC(), **options))


def test_pas_divides_by_the_prior_that_the_logits_reflect():
    balanced = predict_sets("pas", train_counts=PRIOR * 1000, logit_prior=np.ones(K))
    assert np.array_equal(balanced, predict_sets("lac"))


def test_class_similarity_penalizes_all_but_the_top_label():
    means = np.random.default_rng(0).standard_normal((K, 4))
    distance = cdist(means - means.mean(axis=0), means - means.mean(axis=0), "cosine")
    expected = 0.2 * distance[Z.argmax(axis=1)] - P
    np.testing.assert_allclose(
        compute_scores(ClassSimilarity(None, 0.2, means)), expected, atol=1e-6
    )


def test_energy_needs_raw_logits_and_has_no_effect_when_constant():
    predictor = SetPredictor(Energy(LAC())).fit(np.log(P[:200]), Y[:200])
    assert np.array_equal(predictor.predict(np.log(P[200:])), predict_sets(LAC()))
    with pytest.raises(ValueError, match="logits"):
        predictor.predict(P)
    with pytest.raises(ValueError, match="raw logits"):
        SetPredictor("energy").fit(P, Y)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("m", [1, 3])
def test_knn_matches_its_formula_at_any_scale(m, metric):
    rng = np.random.default_rng(0)
    reference, features = rng.standard_normal((60, 5)), rng.standard_normal((len(Y), 5))
    labels = np.r_[rng.integers(K - 2, size=59), K - 2]
    distances = cdist(features, reference, metric)

    def sum_nearest(members):
        return np.sort(distances[:, members])[:, :m].sum(axis=1) if members.sum() >= m else np.inf

    expected = np.column_stack(
        [sum_nearest(labels == c) / sum_nearest(labels != c) for c in range(K)]
    )
    for scale in (1, 50):
        score = KNN(scale * reference, labels, m, metric, n_classes=K)
        np.testing.assert_allclose(compute_scores(score, scale * features), expected, rtol=1e-5)


class GapToTop(Score):
    def all_labels(self, rows):
        return rows.gaps


def test_user_score_predicts_and_round_trips(tmp_path):
    assert np.array_equal(predict_sets(GapToTop()), predict_sets(Entmax(1)))
    SetPredictor(GapToTop()).fit(Z[:200], Y[:200]).save(tmp_path / "p.npz")
    assert np.array_equal(
        SetPredictor.load(tmp_path / "p.npz").predict(Z[200:]), predict_sets(Entmax(1))
    )
    with pytest.raises(ValueError, match="one number, never NaN, per row and class"):
        predict_sets(lambda z: z[:, 0])


@pytest.mark.parametrize("base", [Score, RankedScore])
def test_incomplete_subclass_cannot_be_instantiated(base):
    with pytest.raises(TypeError, match="abstract"):
        type("Incomplete", (base,), {})()


@pytest.mark.parametrize("factor", [100, 10_000])
@pytest.mark.parametrize(
    "score", [LAC(), APS(), Margin(), Entmax(), TACP(penalty=0), ClassSimilarity(penalty=0)]
)
def test_sharp_logits_give_small_sets(score, factor):
    z, y = draw(3000, 40)
    sets = SetPredictor(score).fit(factor * z[:2000], y[:2000]).predict(factor * z[2000:])
    reference = SetPredictor(LAC()).fit(z[:2000], y[:2000]).predict(z[2000:])
    assert sets.sum() < 1.5 * reference.sum()
    assert sets[np.arange(1000), y[2000:]].mean() > 0.86


def test_knn_on_outputs_does_not_depend_on_their_scale():
    z, y = draw(2000, 10)
    sizes = [
        SetPredictor("knn").fit(factor * z, y).predict(factor * z).sum() for factor in (1, 300)
    ]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.25)


@pytest.mark.parametrize(
    "method",
    ["lac", "aps", "raps", "saps", "top_k", "margin", "rank", "entmax", "knn", "socop", "pas",
     "tacp", "stacp", "class_similarity", "energy", "hybrid_error", "utility", "pointwise_error"],
)  # fmt: skip
def test_masked_classes_are_never_in_a_set(method):
    masked = Z.copy()
    masked[::2, 0] = masked[::3, 2] = -np.inf
    sets = SetPredictor(method, alpha=0.05).fit(Z, Y).predict(masked)
    assert not sets[np.isneginf(masked)].any()


@pytest.mark.parametrize(
    ("score", "parameter"),
    [
        (RAPS(-1), "penalty"),
        (SAPS(0), "weight"),
        (Margin(0), "max_gap"),
        (Entmax(3), "gamma"),
        (KNN(n_neighbors=1.5), "n_neighbors"),
        (PAS(PRIOR, exponent=np.nan), "exponent"),
        (TACP("aps"), "base"),
        (ClassSimilarity(class_means=np.ones((2, 3))), "class_means"),
    ],
)
def test_invalid_parameter_is_named(score, parameter):
    with pytest.raises(ValueError, match=parameter):
        SetPredictor(score).fit(Z, Y)
