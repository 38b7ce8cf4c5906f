import pickle
import subprocess
import sys
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import kstest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

from svckit import CoverageWarning, SetPredictor, coverage_names, evaluate, method_names
from svckit._fitting.presets import PRESETS
from svckit.calibration import LabelWeighted, Macro, Mondrian
from svckit.scores import RAPS, ClassSimilarity
from svckit.validation import _logits
from tests.simulated import coverage, draw, long_tail

K = 12
PRIOR = long_tail(K, 4)
Z, Y = draw(1500, K, prior=PRIOR, signal=1.8)
TEST_Z, TEST_Y = draw(300, K, seed=1, prior=PRIOR, signal=1.8)


def fit_predictor(method="raps", **options):
    if method in PRESETS and PRESETS[method].needs_size:
        options["size"] = 2
    if method == "wpas":
        options["coverage"] = Macro(np.arange(1, K + 1))
    return SetPredictor(method, **options).fit(Z, Y)


@pytest.mark.parametrize("method", method_names())
def test_a_set_does_not_depend_on_batch_order_or_serialization(method, tmp_path):
    predictor = fit_predictor(method)
    rows = np.vstack([TEST_Z, Z])  # includes the row that set the threshold
    sets = predictor.predict(rows)
    order = np.random.default_rng(0).permutation(len(rows))
    assert np.array_equal(predictor.predict(rows[order]), sets[order])
    assert np.array_equal(np.vstack([predictor.predict(row) for row in rows[:40]]), sets[:40])
    predictor.save(tmp_path / "p.npz")
    for restored in (SetPredictor.load(tmp_path / "p.npz"), pickle.loads(pickle.dumps(predictor))):
        assert np.array_equal(restored.predict(rows), sets)
        assert restored.guarantee_ == predictor.guarantee_
    assert np.array_equal(clone(predictor).fit(Z, Y).predict(rows), sets)


@pytest.mark.parametrize("method", method_names())
def test_all_outputs_are_consistent(method):
    predictor = fit_predictor(method)
    sets, conformity = predictor.predict(TEST_Z), predictor.conformity(TEST_Z)
    assert np.array_equal(conformity >= -predictor.threshold_, sets)
    assert np.array_equal(predictor.predict_sparse(TEST_Z).toarray(), sets)
    for labels, row, logits in zip(predictor.predict_labels(TEST_Z), sets, TEST_Z, strict=True):
        assert sorted(labels) == np.flatnonzero(row).tolist()
        assert (np.diff(logits[labels]) <= 0).all()
    report, expected = predictor.evaluate(TEST_Z, TEST_Y), evaluate(sets, TEST_Y)
    assert (report.macro_coverage, report.mean_size) == (
        expected.macro_coverage,
        expected.mean_size,
    )


@pytest.mark.parametrize("method", method_names())
def test_tensors_run_the_same_code_on_their_device(method, monkeypatch):
    expected = fit_predictor(method, allow_empty=False)
    monkeypatch.setattr(_logits, "_shares_host_memory", lambda tensor: False)
    predictor = clone(expected).fit(torch.tensor(Z), torch.tensor(Y))
    sets = predictor.predict(torch.tensor(TEST_Z))
    assert sets.dtype == torch.bool
    assert (sets.numpy() != expected.predict(TEST_Z)).sum() <= 2  # torch rounds exp differently
    assert predictor.predict_labels(torch.tensor(TEST_Z))[0] == expected.predict_labels(TEST_Z)[0]
    assert predictor.evaluate(torch.tensor(TEST_Z), TEST_Y).mean_size == sets.sum().item() / len(
        TEST_Z
    )


@pytest.mark.parametrize("name", coverage_names())
@pytest.mark.parametrize("method", ["auto", "aps", "margin", "top_k"])
@pytest.mark.filterwarnings("ignore::svckit.CoverageWarning")
def test_every_score_combines_with_every_calibration(method, name, tmp_path, monkeypatch):
    calibration = LabelWeighted(1 / PRIOR) if name == "label_weighted" else name
    fit_extras, extras = ({"weights": np.exp(z[:, 0] / 9)} for z in (Z, TEST_Z))
    if name != "covariate_weighted":
        fit_extras = extras = {}
    predictor = SetPredictor(method, coverage=calibration, train_counts=PRIOR * 600).fit(
        Z, Y, **fit_extras
    )
    by_alpha = [predictor.predict(TEST_Z, alpha, **extras) for alpha in (0.3, 0.1, 0.03)]
    assert (by_alpha[0] <= by_alpha[1]).all()
    assert (by_alpha[1] <= by_alpha[2]).all()
    assert coverage(by_alpha[1], TEST_Y) > 0.84
    assert by_alpha[0].sum() < by_alpha[2].sum()
    if name in ("rc3p", "interp_q", "fuzzy", "risk_control"):
        with pytest.raises(ValueError, match=f"{name} has no p-values"):
            predictor.predict_p(TEST_Z)
    else:
        assert np.array_equal(predictor.predict_p(TEST_Z, **extras) > 0.1, by_alpha[1])
    assert (predictor.threshold_ is None) == (name in ("rc3p", "covariate_weighted"))
    predictor.save(tmp_path / "p.npz")
    assert np.array_equal(
        SetPredictor.load(tmp_path / "p.npz").predict(TEST_Z, **extras), by_alpha[1]
    )
    monkeypatch.setattr(_logits, "_shares_host_memory", lambda tensor: False)
    assert (predictor.predict(torch.tensor(TEST_Z), **extras).numpy() != by_alpha[1]).sum() <= 2


def test_sets_do_not_depend_on_threads_or_blocks():
    z, y = draw(3000, 300)
    one, many = (SetPredictor("raps", n_jobs=n).fit(z, y).predict(z) for n in (1, 3))
    assert np.array_equal(one, many)
    assert np.array_equal(SetPredictor("raps").fit(z, y).predict_sparse(z).toarray(), one)


@pytest.mark.parametrize("random_state", [0, None, np.random.RandomState(0)])
def test_global_random_state_is_untouched(random_state):
    before = pickle.dumps(np.random.get_state())  # noqa: NPY002
    predictor = fit_predictor(random_state=random_state)
    assert np.array_equal(predictor.predict(TEST_Z), predictor.predict(TEST_Z))
    assert pickle.dumps(np.random.get_state()) == before  # noqa: NPY002


def test_seeds_differ_and_randomization_can_be_disabled():
    def predict_sets(**options):
        return fit_predictor(RAPS(), **options).predict(TEST_Z)

    assert not np.array_equal(predict_sets(random_state=0), predict_sets(random_state=1))
    assert np.array_equal(
        predict_sets(randomized=False), predict_sets(randomized=False, random_state=1)
    )


@pytest.mark.parametrize("method", ["raps", "saps"])
def test_names_tune_on_held_out_rows_unless_rows_are_few(method):
    tuned, plain = fit_predictor(method), SetPredictor(method).fit(Z[:200], Y[:200])
    assert (tuned.n_tuning_rows_, len(tuned.calibration_.scores_)) == (450, 1050)
    assert plain.n_tuning_rows_ == 0
    assert plain.score_.get_params() in ({"penalty": 0.01, "k_reg": 5}, {"weight": 0.2})
    assert fit_predictor(RAPS(0.3, 2)).n_tuning_rows_ == 0


@pytest.mark.parametrize("name", [Macro(marginal=False), "class_wise"])
def test_a_score_that_must_learn_gets_rows_of_every_class(name):
    z, y = draw(0, 10, labels=np.repeat(range(10), [60] + [20] * 9))
    assert SetPredictor("knn", coverage=name).fit(z, y).score_.counts_.min() >= 5


def test_one_dominant_class_does_not_enlarge_the_sets_of_auto():
    sizes = {"auto": 0, "pas": 0}
    for seed in range(5):
        z, y = draw(0, 10, seed, 2, labels=np.repeat(range(10), [420] + [20] * 9))
        for method in sizes:
            sizes[method] += SetPredictor(method, coverage="macro").fit(z, y).predict(z).sum()
    assert sizes["auto"] < 1.05 * sizes["pas"]


@pytest.mark.parametrize("seed", range(5))
def test_a_class_keeps_its_only_row_while_another_has_two(seed):
    z, y = draw(0, 20, labels=np.array([0, *range(20)]))
    predictor = SetPredictor("pas", coverage=Macro(marginal=False), random_state=seed).fit(z, y)
    assert predictor.guarantee_.excluded_classes == []


def test_too_few_rows_give_full_sets_and_one_warning():
    with pytest.warns(CoverageWarning, match="at least 9 calibration rows") as caught:
        sets = SetPredictor("raps").fit(Z[:8], Y[:8]).predict(TEST_Z)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert sets.all()
    enough = SetPredictor("raps").fit(Z[:9], Y[:9])
    assert np.isfinite(enough.threshold_)
    with pytest.warns(CoverageWarning, match="at least 99"):
        assert enough.predict(TEST_Z, alpha=0.01).all()


@pytest.mark.parametrize("method", ["lac", "aps", "pas", "auto"])
def test_empty_sets_get_their_best_label(method):
    unfilled, filled = (
        fit_predictor(method, alpha=0.6, allow_empty=allow) for allow in (True, False)
    )
    sets, conformity = filled.predict(TEST_Z), filled.conformity(TEST_Z)
    expected = conformity >= -filled.threshold_
    expected[np.arange(len(TEST_Z)), conformity.argmax(axis=1)] = True
    assert not unfilled.predict(TEST_Z).any(axis=1).all()
    assert np.array_equal(sets, expected)


@pytest.mark.parametrize(
    "method", ["auto", "avg_k", "aps", "raps", "saps", "top_k", "pas", "margin"]
)
@pytest.mark.parametrize("allow_empty", [True, False])
def test_size_needs_no_labels(method, allow_empty):
    predictor = SetPredictor(method, size=1.5, allow_empty=allow_empty).fit(Z)
    assert predictor.predict(Z).sum() == pytest.approx(1.5 * len(Z), abs=2)
    assert predictor.guarantee_.level is None
    with pytest.raises(ValueError, match="not fitted for an error rate"):
        predictor.predict(Z, alpha=0.1)


def test_macro_size_without_labels_or_counts_uses_the_implied_prior():
    z, _ = draw(2000, K, prior=long_tail(K, 100), signal=1)
    auto, pas, lac = (
        SetPredictor(method, size=2, coverage="macro").fit(z).predict(z)
        for method in ("auto", "pas", "lac")
    )
    assert auto[:, -1].sum() == pytest.approx(pas[:, -1].sum(), rel=0.1)
    assert auto[:, -1].sum() > 5 * lac[:, -1].sum()


def test_aci_warns_of_too_few_rows():
    with pytest.warns(CoverageWarning, match="at least 9 calibration rows"):
        SetPredictor("lac", coverage="aci").fit(Z[:8], Y[:8])


@pytest.mark.parametrize(
    "options",
    [
        lambda groups: {"method": "lac", "coverage": Mondrian(groups)},
        lambda groups: {"method": ClassSimilarity(penalty=0.1, class_groups=groups)},
    ],
)
def test_class_groups_are_matched_by_name(options):
    groups = pd.Series(list("xxxxxyyyyyyy"), index=list("abcdefghijkl"))
    listed, *keyed = (
        fit_predictor(**options(given), classes=groups.index).predict(TEST_Z)
        for given in (groups.tolist(), groups[::-1], groups[::-1].to_dict())
    )
    assert all(np.array_equal(sets, listed) for sets in keyed)
    with pytest.raises(ValueError, match="one group for each of the 12"):
        fit_predictor(**options(groups[1:]), classes=groups.index)


def test_size_across_blocks_and_beyond_the_pool():
    z, _ = draw(6000, 400)
    assert SetPredictor("aps", size=3).fit(z).predict(z).sum() == 18_000
    assert SetPredictor("lac", size=300).fit(z).predict(z).mean() == pytest.approx(0.75, abs=0.005)


@pytest.mark.parametrize("coverage_name", ["marginal", "macro"])
def test_top_k_with_a_size_is_exact_despite_ties(coverage_name):
    rows = np.vstack([Z.round(), np.zeros((1, K)), [[0] + [-np.inf] * (K - 1)]])
    predictor = SetPredictor("top_k", size=5, coverage=coverage_name).fit(rows)
    assert (predictor.predict(rows).sum(axis=1) == 5).all()


@pytest.mark.parametrize("name", ["marginal", "class_wise"])
def test_smoothed_p_values_are_uniform_despite_ties(name):
    p_values = []
    for seed in range(60):
        z, y = draw(100, 3, seed, signal=1)
        predictor = SetPredictor("top_k", coverage=name, randomized=False, alpha=0.5)
        predictor.fit(z[:90], y[:90])
        p_values.extend(predictor.predict_p(z[90:], smoothed=True)[np.arange(10), y[90:]])
    assert kstest(p_values, "uniform").pvalue > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"method": "raps"}, {"coverage": "macro"}, {"size": 5}])
def test_memory_is_bounded(options):
    z, y = draw(20_000, 1000)
    tracemalloc.start()
    sets = SetPredictor(**options, n_jobs=2).fit(z, y).predict(z)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - sets.nbytes < 64 * 2**20


def test_unfitted_predictor_raises_not_fitted_error():
    with pytest.raises(NotFittedError, match="Call fit"):
        SetPredictor().predict(Z)


@pytest.mark.slow
def test_importing_and_predicting_load_neither_torch_nor_matplotlib():
    code = (
        "import sys, svckit; svckit.SetPredictor(size=1).fit([[1, 2]]).predict([[1, 2]]);"
        "assert not {'torch', 'matplotlib'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


_LABELS_OUT_OF_RANGE = "passes labels beyond the column count, but the columns are the classes"
EXPECTED_FAILURES = {
    "check_estimators_overwrite_params": _LABELS_OUT_OF_RANGE,
    "check_estimators_fit_returns_self": _LABELS_OUT_OF_RANGE,
    "check_fit2d_1feature": _LABELS_OUT_OF_RANGE,
    "check_readonly_memmap_input": _LABELS_OUT_OF_RANGE,
    "check_fit2d_predict1d": "expects an error for a 1-D array, which is accepted as a single row",
}


@parametrize_with_checks([SetPredictor()], expected_failed_checks=lambda _: EXPECTED_FAILURES)
def test_scikit_learn_conventions(estimator, check):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CoverageWarning)
        check(estimator)
