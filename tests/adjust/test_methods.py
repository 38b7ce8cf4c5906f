"""Each method's defining identities."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import check_grad, minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from svckit.adjust import (
    LWS,
    ConfTS,
    EMPrior,
    Ensemble,
    GeneralizedLogitAdjustment,
    LearnedCostSinkhorn,
    LogitAdjustment,
    MatrixScaling,
    RescaleWeights,
    SADEAggregate,
    SinkhornAdjustment,
    TauNormalize,
    TemperatureScaling,
    VectorScaling,
)
from svckit.adjust._ensemble import _compute_consistency_loss

UNIFORM = np.full(5, 0.2)
seeds = st.integers(0, 10_000)


def compute_nll(z, y, weights=None):
    return -np.average(log_softmax(z, axis=1)[np.arange(len(y)), y], weights=weights)


def compute_balanced_nll(z, y):
    return compute_nll(z, y, 1 / np.bincount(y)[y])


def compute_distance(z, other):
    """The mean total variation between two sets of predictions."""
    return np.abs(softmax(z, axis=1) - softmax(other, axis=1)).sum(axis=1).mean() / 2


@given(seed=seeds, factor=st.floats(0.01, 100))
def test_temperature_is_the_optimum_and_scales_with_the_logits(mixture, seed, factor):
    z, y = mixture(200, seed=seed)
    optimum = minimize_scalar(lambda t: compute_nll(z / t, y), bounds=(0.1, 10)).x
    scaling = TemperatureScaling().fit((factor * z).astype(np.float32), y)
    assert scaling.temperature_ == pytest.approx(factor * optimum, rel=1e-3)
    assert_array_equal(scaling.transform(z).argmax(axis=1), z.argmax(axis=1))


@pytest.mark.parametrize("scaling", [TemperatureScaling, VectorScaling, MatrixScaling])
@pytest.mark.parametrize("n_rows", [3, 20, 200])
def test_fitting_never_decreases_the_likelihood(mixture, scaling, n_rows):
    z, y = mixture(n_rows)
    assert compute_nll(scaling().fit_transform(z, y), y) <= compute_nll(z, y) + 1e-9


def test_temperature_of_many_rows_starts_from_a_sample_and_reaches_the_optimum(mixture):
    z, y = mixture(25_000)
    optimum = minimize_scalar(lambda t: compute_nll(3 * z / t, y), bounds=(2, 4)).x
    assert TemperatureScaling().fit(3 * z, y).temperature_ == pytest.approx(optimum, rel=1e-4)


@pytest.mark.parametrize("factor", [0.03, 0.1, 0.25, 0.4, 1, 30])
def test_temperature_converges_where_the_curvature_changes_quickly(mixture, factor):
    distribution = np.full(3000, 1 / 3000)
    z, y = mixture(60, distribution, prior=distribution, separation=4)
    optimum = minimize_scalar(lambda t: compute_nll(z / t, y), bounds=(0.1, 10)).x
    actual = TemperatureScaling().fit(factor * z, y).temperature_
    assert actual == pytest.approx(factor * optimum, rel=1e-3)


def test_temperature_is_bounded_without_misclassified_rows(mixture):
    z, _ = mixture(20)
    assert 0.1 < TemperatureScaling().fit(z, z.argmax(axis=1)).temperature_ < 1


def test_temperature_estimates_its_output_prior(mixture, prior):
    z, y = mixture(3000)
    assert_allclose(TemperatureScaling().fit(3 * z, y).output_prior(prior), prior, atol=0.04)
    # Only the evidence is over-confident here, so calibrating flattens the prior.
    z, y = mixture(3000, UNIFORM, prior=UNIFORM)
    output_prior = TemperatureScaling().fit(3 * z + np.log(prior), y).output_prior(prior)
    assert_allclose(output_prior, softmax(np.log(prior) / 3), atol=0.02)
    assert_allclose(TemperatureScaling(3).fit(z).output_prior(prior), output_prior, atol=0.02)


def test_confts_keeps_ranks_and_shrinks_aps_sets(mixture):
    distribution = np.full(50, 0.02)
    z, y = mixture(2000, distribution, prior=distribution, separation=3)

    def compute_aps_size(logits):
        p = softmax(logits, axis=1)
        scores = np.sum(p[:, None, :] * (p[:, None, :] >= p[:, :, None]), axis=2)
        return np.mean(scores <= np.quantile(scores[np.arange(len(p)), y[1000:]], 0.9))

    adjusted = ConfTS().fit(z[:1000], y[:1000]).transform(z[1000:])
    assert_array_equal(adjusted.argsort(axis=1), z[1000:].argsort(axis=1))
    assert compute_aps_size(adjusted) < compute_aps_size(z[1000:])


def test_confts_keeps_logits_whose_sets_it_would_enlarge(mixture):
    distribution = np.full(50, 0.02)
    z, y = mixture(2000, distribution, prior=distribution, separation=3)
    assert ConfTS().fit(z, y).temperature_ < 1
    assert ConfTS().fit(8 * z, y).temperature_ == 1


def test_vector_scaling_undoes_a_distortion_of_each_class(mixture):
    z, y = mixture(5000)
    distorted = z * [2, 1, 0.5, 3, 1.5] + [1, -2, 0, 3, 0.5]
    assert compute_distance(VectorScaling().fit_transform(distorted, y), z) < 0.03


def test_balanced_scaling_reflects_a_uniform_prior(mixture, prior):
    z, y = mixture(5000)
    scaling = VectorScaling(class_weight="balanced").fit(z, y)
    assert compute_distance(scaling.transform(z), z - np.log(prior)) < 0.04
    assert_allclose(scaling.output_prior(prior), UNIFORM)


def test_unpenalized_matrix_scaling_is_logistic_regression(mixture):
    z, y = mixture(1500)
    mixed = z @ (np.eye(5) + 0.4 * np.roll(np.eye(5), 1, axis=0))
    scaling = MatrixScaling(penalty=0).fit(mixed, y)
    adjusted = scaling.transform(mixed)
    assert_allclose(adjusted, mixed @ scaling.matrix_.T + scaling.offset_)
    reference = LogisticRegression(alpha=1e-6, tol=1e-8, max_iter=1000).fit(mixed, y)
    assert compute_distance(adjusted, reference.decision_function(mixed)) < 0.005
    assert compute_distance(MatrixScaling().fit_transform(mixed, y), z) < 0.05


def test_lws_only_scales_and_restores_shrunken_tail_weights(mixture, prior):
    z, y = mixture(4000, prior=UNIFORM)
    raw = z - z.mean(axis=1, keepdims=True) + 2
    lws = LWS().fit(raw * prior**0.3, y)
    assert_allclose(lws.transform(raw), raw * lws.scale_)
    assert compute_distance(lws.transform(raw * prior**0.3), raw) < 0.04


def test_logit_adjustment_gives_the_exact_target_posterior(mixture, prior):
    z, _ = mixture(50)
    target = prior[::-1]
    assert_allclose(LogitAdjustment(prior, target_prior=prior).fit_transform(z), z)
    adjustment = LogitAdjustment(prior * 300, target_prior=target).fit(z)
    assert compute_distance(adjustment.transform(z), mixture(50, prior=target)[0]) < 1e-12
    assert_allclose(adjustment.output_prior(prior), target)
    half = LogitAdjustment(prior, tau=0.5).fit(z).output_prior(prior)
    assert_allclose(half, np.sqrt(prior) / np.sqrt(prior).sum())


def test_tau_search_recovers_the_prior_exponent(mixture, prior):
    z, y = mixture(20_000, prior=softmax(np.log(prior) / 2))
    assert LogitAdjustment(prior, tau="auto").fit(z, y).tau_ == pytest.approx(0.5, abs=0.21)


def test_class_without_training_rows_gets_a_bounded_offset():
    z = np.array([[5.0, 2.0, -5.0]])
    assert LogitAdjustment([100, 20, 0]).fit_transform(z).argmax() == 0


def test_tau_normalization_equals_normalizing_the_weights():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(8, 5, dtype=torch.float64)
    weight, bias = layer.weight.detach().numpy(), layer.bias.detach().numpy()
    features = np.random.default_rng(0).normal(size=(20, 8))
    z = features @ weight.T + bias
    assert_allclose(TauNormalize(weight, bias, tau=0).fit_transform(z), z - bias)
    unit = weight / np.linalg.norm(weight, axis=1, keepdims=True)
    adjusted = TauNormalize(layer.weight, layer.bias, tau=1).fit_transform(z)
    assert_allclose(adjusted, features @ unit.T)


def test_weight_searches_undo_norms_that_track_the_counts(mixture, prior):
    z, y = mixture(5000, prior=UNIFORM)
    norms = prior**0.3
    raw = (z - z.mean(axis=1, keepdims=True) + 8) * norms
    assert TauNormalize(norms).fit(raw, y).tau_ == pytest.approx(1, abs=0.11)
    assert RescaleWeights(prior * 1000).fit(raw, y).gamma_ == pytest.approx(0.3, abs=0.03)
    assert_allclose(RescaleWeights(prior * 1000, gamma=0).fit_transform(raw), raw)


@given(seed=seeds, epsilon=st.floats(0.2, 3), spread=st.floats(0, 200))
def test_sinkhorn_meets_its_target_for_any_offsets(mixture, prior, seed, epsilon, spread):
    z, _ = mixture(100, seed=seed)
    sinkhorn = SinkhornAdjustment(prior[::-1], epsilon=epsilon)
    plan = sinkhorn.fit_transform(z)
    assert_allclose(softmax(plan, axis=1).mean(axis=0), prior[::-1], atol=1e-6)
    offsets = spread * np.random.default_rng(seed).normal(size=5)
    assert compute_distance(sinkhorn.fit_transform(z + offsets), plan) < 1e-4


def test_sinkhorn_without_labels_requires_the_target_prior(mixture):
    with pytest.raises(ValueError, match="target_prior="):
        SinkhornAdjustment().fit(mixture(100)[0])


def test_sinkhorn_follows_the_labels_only_where_they_contradict_the_model(mixture, prior):
    long_tail = softmax(-np.log(np.arange(1, 301)))
    z, y = mixture(400, long_tail, prior=long_tail, separation=3)
    assert compute_distance(SinkhornAdjustment().fit_transform(z, y), z) < 0.02
    z, y = mixture(2000, prior[::-1])
    assert_allclose(SinkhornAdjustment().fit(z, y).target_prior_, prior[::-1], atol=0.03)


def test_sinkhorn_leaves_predictions_that_already_meet_the_target(mixture):
    z, _ = mixture(100)
    assert_allclose(SinkhornAdjustment(np.exp(z).mean(axis=0)).fit_transform(z), z, atol=1e-6)


def test_sinkhorn_warns_and_bounds_the_offsets_if_the_target_is_unreachable():
    probabilities = [[1.0, 0.0]] * 18 + [[0.5, 0.5]] * 2
    with pytest.warns(ConvergenceWarning, match="out of reach"):
        sinkhorn = SinkhornAdjustment([1, 1]).fit(probabilities)
    assert 0 < np.diff(sinkhorn.offset_) < 20


@pytest.mark.parametrize("adjust", [SinkhornAdjustment, EMPrior])
def test_unlabeled_rows_replace_those_of_fit(mixture, prior, adjust):
    (z, _), (batch, _) = mixture(3), mixture(200, UNIFORM)
    frozen = adjust(prior, unlabeled=batch)
    assert frozen.learns_from == "nothing"
    assert_array_equal(frozen.fit_transform(z), adjust(prior).fit(batch).transform(z))


@pytest.mark.parametrize("diagonal", [True, False])
def test_learned_cost_has_a_lower_loss_on_distorted_logits(mixture, diagonal):
    (z, y), (test, y_test) = mixture(2000), mixture(2000, UNIFORM, seed=1)
    scales = np.array([4, 1, 0.5, 3, 2])
    learned = LearnedCostSinkhorn(UNIFORM, diagonal=diagonal, unlabeled=test * scales).fit(
        z * scales, y
    )
    plan = learned.transform(test * scales)
    assert_allclose(softmax(plan, axis=1).mean(axis=0), UNIFORM, atol=1e-6)
    assert (
        compute_nll(plan, y_test)
        < compute_nll(SinkhornAdjustment(UNIFORM).fit_transform(test * scales), y_test) - 0.1
    )
    # With A undoing the distortion, it is the fixed cost on the original logits.
    assert compute_distance(plan, SinkhornAdjustment(UNIFORM).fit_transform(test)) < 0.06


def test_em_moves_the_logits_to_the_new_prior(mixture, prior):
    z, _ = mixture(5000, prior[::-1])
    em = EMPrior(prior).fit(z)
    assert compute_distance(em.transform(z), z + np.log(prior[::-1] / prior)) < 0.03
    assert_allclose(em.output_prior(prior), prior[::-1], atol=0.03)


def test_em_likelihood_never_decreases(mixture, prior):
    z, _ = mixture(300, UNIFORM)
    fits = [EMPrior(prior, smoothing=0, max_iter=steps).fit(z) for steps in [*range(10), 1000]]
    likelihoods = [np.log(np.exp(z) @ (fit.estimated_prior_ / prior)).mean() for fit in fits]
    assert np.diff(likelihoods).min() > -1e-9
    fixed_point = softmax(fits[-1].transform(z), axis=1).mean(axis=0)
    assert_allclose(fixed_point, fits[-1].estimated_prior_, atol=1e-4)


def test_ensembles_average_logits_and_log_probabilities(mixture):
    (first, _), (second, _) = mixture(20), mixture(20, seed=1)
    both = np.hstack([first, second])
    assert_allclose(Ensemble().fit_transform(both), (first + second) / 2)
    assert_allclose(Ensemble((3, 1)).fit_transform(np.exp(both)), 0.75 * first + 0.25 * second)
    plain = GeneralizedLogitAdjustment(UNIFORM, pretraining_prior=UNIFORM)
    assert_allclose(plain.fit_transform(both), first + second)


def test_ensemble_infers_each_input_type_once(mixture):
    z, _ = mixture(50)
    ensemble = Ensemble().fit(np.hstack([z, np.exp(z)]))
    logits = np.array([[0.5, 0.5, 0, 0, 0]])  # they also sum to 1
    assert_allclose(ensemble.transform(np.hstack([logits, np.exp(z[:1])])), (logits + z[:1]) / 2)


def test_disjoint_masks_keep_the_labels_of_both_models():
    votes = [[1.0, 0, 0, 0, 1, 0]]
    assert_array_equal(Ensemble().fit_transform(votes), [[0, 0, -np.inf]])
    assert_array_equal(Ensemble((1, 0)).fit_transform(votes), [[0, -np.inf, -np.inf]])


def test_gla_recovers_the_hidden_prior_from_long_tailed_rows(mixture, prior):
    hidden = np.array([0.05, 0.1, 0.5, 0.05, 0.3])
    (fine_tuned, y), (zero_shot, _) = mixture(6000), mixture(6000, prior=hidden)
    both = np.hstack([fine_tuned, 3 * zero_shot])
    gla = GeneralizedLogitAdjustment(prior).fit(both, y)
    assert_allclose(gla.pretraining_prior_, hidden, atol=0.03)
    assert compute_distance(gla.transform(both), 2 * mixture(6000, prior=UNIFORM)[0]) < 0.04


def test_sade_keeps_identical_experts_equal_and_prefers_a_stable_one(mixture):
    z, _ = mixture(300)
    noise = np.random.default_rng(1).normal(size=(2, 300, 15))
    identical = [np.tile(z + view[:, :5], 3) for view in noise]
    assert_allclose(SADEAggregate(*identical).fit(identical[0]).weights_, 1 / 3)
    views = np.tile(z, 3) + noise * np.repeat([3, 0.1, 3], 5)
    assert_allclose(SADEAggregate(*views).fit(views[0]).weights_, [0.05, 0.9, 0.05], atol=1e-3)
    loss = partial(_compute_consistency_loss, views=views, split_members=lambda z: np.hsplit(z, 3))
    assert check_grad(lambda w: loss(w)[0], lambda w: loss(w)[1], np.array([0.2, 0.3, 0.5])) < 1e-5


@pytest.mark.parametrize("n_rows", [100, 1000])
def test_scaling_on_few_real_rows_improves_the_classes_without_rows(data_dir, n_rows):
    data = np.load(data_dir / "long_tail" / "job_titles.npz")
    rows = np.random.default_rng(0).permutation(np.flatnonzero(data["split"] > 0))[: n_rows + 2000]
    z = data["features"][rows].astype(np.float32) @ data["weight"].T + data["bias"]
    (z, test), (y, y_test) = np.split(z, [n_rows]), np.split(data["labels"][rows], [n_rows])
    unseen = ~np.isin(y_test, y)
    for adjuster in (VectorScaling(), VectorScaling(class_weight="balanced"), LWS()):
        adjusted = adjuster.fit(z, y).transform(test)
        assert compute_balanced_nll(adjusted, y_test) < compute_balanced_nll(test, y_test)
        assert compute_nll(adjusted[unseen], y_test[unseen]) < compute_nll(
            test[unseen], y_test[unseen]
        )
    with pytest.raises(ValueError, match="843 classes"):
        MatrixScaling().fit(z, y)
