"""The arithmetic of each calibration, and the limits in which two of them coincide."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from svckit import CoverageWarning, SetPredictor
from svckit.calibration import (
    PAC,
    RC3P,
    Fuzzy,
    InterpQ,
    LabelWeighted,
    Macro,
    Mondrian,
    RiskControl,
    conformal_quantile,
    coverage_names,
)
from tests.simulated import draw

K = 6
Z, Y = draw(900, K, signal=1.5)
NEW, _ = draw(400, K, seed=1, signal=1.5)


def fit_lac(coverage, z=Z, y=Y, alpha=0.1, **rows):
    return SetPredictor("lac", coverage=coverage, alpha=alpha).fit(z, y, **rows)


@pytest.mark.parametrize(
    ("n", "alpha", "rank"),
    [
        (149, 0.18, 123),
        (9, 0.7, 3),
        (9, 0.1, 9),
        (9, 1 - 0.9, 9),
        (100, 0.1, 91),
        (8, 0.1, np.inf),
        (5, 1 / 3, 4),
    ],
)
def test_known_ranks(n, alpha, rank):
    assert conformal_quantile(np.arange(n, 0, -1), alpha) == rank


@pytest.mark.filterwarnings("ignore::svckit.CoverageWarning")
@given(n=st.integers(1, 400), percent=st.integers(1, 99))
def test_every_pooled_calibration_has_the_exact_rank(n, percent):
    rank = math.ceil((n + 1) * (1 - Fraction(percent, 100)))
    expected = rank if rank <= n else np.inf
    scores, y = np.column_stack([np.arange(1.0, n + 1), np.zeros(n)]), np.zeros(n, int)
    for coverage in ("marginal", "class_wise", "risk_control", LabelWeighted([0.3, 0.3])):
        predictor = SetPredictor(
            lambda z: z, coverage=coverage, alpha=percent / 100, input_type="logits"
        )
        assert np.ravel(predictor.fit(scores, y).threshold_)[0] == expected


def test_leave_one_out_covers_exactly_the_rank():
    scores = np.random.default_rng(0).random(50)
    hits = [s <= conformal_quantile(np.delete(scores, i), 0.18) for i, s in enumerate(scores)]
    assert sum(hits) == 41


@pytest.mark.parametrize(
    ("coverage", "equivalent"),
    [
        (Mondrian(np.zeros(K)), "marginal"),
        (Mondrian(list("fedcba")), "class_wise"),
        (InterpQ(0), "marginal"),
        (InterpQ(1), "class_wise"),
        (RC3P(1e-6), "class_wise"),
        (LabelWeighted(np.full(K, 0.7)), "marginal"),
        (Fuzzy(1e15, reconformalize=False), "marginal"),
        (Fuzzy(1e-15, reconformalize=False), "class_wise"),
        (RiskControl(), "marginal"),
        (LabelWeighted(target_prior=np.ones(K)), Macro(marginal=False)),
        ("aci", "marginal"),
    ],
)
def test_limiting_cases_coincide(coverage, equivalent):
    assert np.array_equal(fit_lac(coverage).predict(NEW), fit_lac(equivalent).predict(NEW))


def test_interp_q_mixes_on_the_scale_of_one_minus_p():
    y = np.where(Y == 5, 0, Y)  # class 5 has no row, so its own threshold is the bound, 1
    with pytest.warns(CoverageWarning, match="1 of 6 classes are in every set"):
        own = 1 - np.exp(-fit_lac("class_wise", y=y).threshold_)
    pooled = 1 - np.exp(-fit_lac("marginal", y=y).threshold_)
    mixed = 1 - np.exp(-fit_lac(InterpQ(0.9), y=y).threshold_)
    np.testing.assert_allclose(mixed, 0.9 * own + 0.1 * pooled)


def test_macro_on_balanced_classes_is_one_item_above_the_plain_quantile():
    z, y = draw(0, K, labels=np.repeat(np.arange(K), 35))
    scores = fit_lac("marginal", z, y).calibration_.scores_
    assert fit_lac("macro", z, y).threshold_ == scores[math.ceil(210 * 0.9 + 1) - 1]


def test_macro_lists_the_excluded_classes():
    z, y = Z[Y < 4], Y[Y < 4]
    with pytest.warns(CoverageWarning, match="2 of 6 classes have no calibration row") as caught:
        predictor = SetPredictor(coverage="macro", classes=list("abcdef")).fit(z, y)
    assert len(caught) == 1
    assert predictor.guarantee_.excluded_classes == ["e", "f"]
    assert "the 4 classes" in predictor.guarantee_
    extended = fit_lac("macro_all", z, y)
    assert extended.guarantee_.excluded_classes == []
    assert extended.predict(NEW)[:, 4:].all()
    assert not extended.predict(NEW)[:, :4].all()
    with pytest.warns(CoverageWarning, match="Every set holds all classes"):
        assert fit_lac(Macro(unseen="charge"), z, y).predict(NEW).all()
    assert np.isfinite(fit_lac(Macro([9, 9, 9, 9, 1, 1], unseen="charge"), z, y).threshold_)


def test_clustered_is_marginal_when_every_class_is_rare():
    z, y = draw(0, 200, labels=np.repeat(np.arange(200), 5))
    predictor = fit_lac("clustered", z, y)
    marginal = conformal_quantile(predictor.calibration_.table_.scores, 0.1)
    assert (predictor.threshold_ == marginal).all()
    assert predictor.predict(z).mean() < 0.2


def test_pac_rank_is_the_binomial_bound():
    rank = np.searchsorted(fit_lac("marginal").calibration_.scores_, fit_lac("pac").threshold_) + 1
    assert binom.cdf(rank - 2, 900, 0.9) < 0.9 <= binom.cdf(rank - 1, 900, 0.9)
    assert np.isfinite(fit_lac(PAC(0.1), Z[:22], Y[:22]).threshold_)
    with pytest.warns(CoverageWarning, match="at least 22"):
        assert fit_lac(PAC(0.1), Z[:21], Y[:21]).threshold_ == np.inf


def test_risk_control_with_a_loss_function():
    def compute_miss(sets, y):
        return ~sets[np.arange(len(y)), y]

    scores = fit_lac("marginal").calibration_.scores_
    assert scores[810] <= fit_lac(RiskControl(loss=compute_miss)).threshold_ <= scores[820]
    with pytest.raises(ValueError, match="never rises"):
        fit_lac(RiskControl(loss=lambda sets, y: sets.mean(axis=1)))


def test_covariate_weights_stay_with_their_rows():
    weights, order = np.exp(Z[:, 0] / 3), np.random.default_rng(0).permutation(len(Y))
    new = {"weights": np.exp(NEW[:, 0] / 3)}
    sets = fit_lac("covariate_weighted", weights=weights).predict(NEW, **new)
    shuffled = fit_lac("covariate_weighted", Z[order], Y[order], weights=weights[order])
    assert np.array_equal(shuffled.predict(NEW, **new), sets)
    assert shuffled.calibration_.effective_size_ == pytest.approx(
        weights.sum() ** 2 / (weights**2).sum()
    )


def test_mondrian_groups_of_rows():
    groups = np.where(Z[:, 0] > 0, "day", "night")
    predictor = fit_lac("mondrian", groups=groups)
    by_day = fit_lac("marginal", Z[groups == "day"], Y[groups == "day"]).predict(NEW)
    assert np.array_equal(predictor.predict(NEW, groups=["day"] * len(NEW)), by_day)
    assert predictor.predict(NEW[:1], groups=["dusk"]).all()
    crossed = fit_lac(Mondrian(np.arange(K)), alpha=0.3, groups=groups)
    expected = fit_lac("class_wise", Z[groups == "day"], Y[groups == "day"], 0.3).predict(NEW)
    assert np.array_equal(crossed.predict(NEW, groups=["day"] * len(NEW)), expected)
    with pytest.raises(ValueError, match="both to fit and to predict"):
        predictor.predict(NEW)


@pytest.mark.parametrize(
    ("coverage", "rows", "message"),
    [
        ("mondrian", {}, "mondrian needs groups"),
        ("label_weighted", {}, "exactly one of"),
        ("covariate_weighted", {}, "pass weights="),
        ("covariate_weighted", {"weights": -np.ones(900)}, "row 0 is -1"),
        ("marginal", {"groups": Y}, "only with coverage='mondrian'"),
        (Macro(unseen="drop"), {}, "Unknown rule"),
    ],
)
def test_a_missing_argument_is_named(coverage, rows, message):
    with pytest.raises(ValueError, match=message):
        fit_lac(coverage, **rows)


def test_joint_macro_takes_the_larger_threshold():
    counts = [500, 200, 100, 40, 30, 30]
    for prior in (counts, counts[::-1]):
        logits, labels = draw(0, K, 0, 1.5, np.array(prior), np.repeat(np.arange(K), counts))
        joint, *parts = (
            fit_lac(coverage, logits, labels)
            for coverage in ("macro", "marginal", Macro(marginal=False))
        )
        assert joint.threshold_ == max(part.threshold_ for part in parts)
        assert np.array_equal(joint.predict_p(NEW) > 0.1, joint.predict(NEW))
        assert "Marginal coverage" in joint.guarantee_
        assert "Marginal coverage" not in parts[1].guarantee_


@pytest.mark.parametrize("name", coverage_names())
def test_every_name_fits_and_has_a_typed_threshold(name):
    rows = {"mondrian": {"groups": Y % 2}, "covariate_weighted": {"weights": Y + 1}}.get(name, {})
    threshold = fit_lac(name, **rows).threshold_
    if name in ("mondrian", "covariate_weighted", "rc3p"):
        assert threshold is None
    else:
        assert isinstance(threshold, float) or threshold.shape == (K,)


@pytest.mark.filterwarnings("ignore::svckit.CoverageWarning")
def test_the_guarantee_gives_its_caveat_as_fields():
    assert fit_lac("marginal").guarantee_.required_row_count is None
    assert fit_lac("marginal", Z[:8], Y[:8]).guarantee_.required_row_count == 9
    guarantee = fit_lac("class_wise", y=np.where(Y == 5, 0, Y)).guarantee_
    assert (guarantee.required_row_count, guarantee.always_included_classes) == (9, [5])
    masked = np.where((np.arange(K) == 2) & (Z < 3), -np.inf, Z)
    guarantee = fit_lac("class_wise", masked).guarantee_
    assert (guarantee.required_row_count, guarantee.always_included_classes) == (None, [2])


def test_a_size_below_one_needs_empty_sets():
    with pytest.raises(ValueError, match="allow_empty=False"):
        SetPredictor(size=0.5, allow_empty=False).fit(Z, Y)
