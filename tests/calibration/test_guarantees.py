"""Seeded simulations of every guarantee, on long tails with 0 to 5 calibration rows per class."""

import numpy as np
import pytest

from svckit import SetPredictor, load_logits, method_names
from svckit._fitting.plan import FitPlan
from svckit._fitting.presets import PRESETS
from svckit.calibration import ACI, PAC, LabelWeighted, Macro, RiskControl
from tests.simulated import class_coverage, coverage, draw, long_tail, reaches

pytestmark = pytest.mark.filterwarnings("ignore::svckit.CoverageWarning")

RULES = ("pointwise_error", "average_error", "penalized", "f_beta", "utility")
CALIBRATED_METHODS = [
    name
    for name in method_names()
    if not PRESETS[name].needs_size and name not in (*RULES, "wpas", "thr")
]


class Simulation:
    """A population, with balanced test rows from which any coverage follows."""

    def __init__(self, counts, n_rows, n_trials, per_class, signal):
        self.counts, self.prior = counts, counts / counts.sum()
        n_classes = len(counts)
        self.test = draw(
            0, n_classes, 999, signal, self.prior, np.tile(range(n_classes), per_class)
        )
        self.draws = [draw(n_rows, n_classes, seed, signal, self.prior) for seed in range(n_trials)]

    def run_trials(self, method="lac", **options):
        """Return each trial's predictor, and its coverage of each class."""
        predictors = [
            SetPredictor(method, train_counts=self.counts, random_state=seed, **options).fit(*rows)
            for seed, rows in enumerate(self.draws)
        ]
        sets = (predictor.predict(self.test[0]) for predictor in predictors)
        return predictors, np.array(
            [class_coverage(trial_sets, self.test[1]) for trial_sets in sets]
        )


@pytest.fixture(scope="module")
def small_simulation():
    return Simulation((long_tail(40, 300) * 8000).round(), 500, 40, 150, 2.2)


@pytest.fixture(scope="module")
def plantnet_simulation(data_dir):
    return Simulation(
        np.load(data_dir / "counts/plantnet300k.npz")["train_counts"], 4000, 5, 4, 3.0
    )


@pytest.fixture(
    params=["small_simulation", pytest.param("plantnet_simulation", marks=pytest.mark.slow)]
)
def simulation(request):
    return request.getfixturevalue(request.param)


def reaches_weighted(coverages, weights, simulation, level):
    """Allow for the trials' spread, and for the test rows, which all trials share."""
    weights = np.broadcast_to(weights / np.sum(weights, axis=-1, keepdims=True), coverages.shape)
    per_class = len(simulation.test[1]) / len(simulation.prior)
    test_noise = np.sqrt(
        (weights**2 * coverages * (1 - coverages)).sum(axis=1).mean() / (per_class - 1)
    )
    return reaches((coverages * weights).sum(axis=1) + 2 * test_noise, level)


@pytest.mark.parametrize("method", CALIBRATED_METHODS)
def test_marginal_coverage_is_reached_and_not_exceeded(method):
    hits = []
    for seed in range(20):
        z, y = draw(1000, 12, seed, 1.5, long_tail(12, 100))
        predictor = SetPredictor(method, random_state=seed).fit(z[:400], y[:400])
        hits.append(coverage(predictor.predict(z[400:]), y[400:]))
    assert np.mean(hits) == pytest.approx(0.902, abs=0.013)


def test_the_finite_sample_correction():
    z, y = draw(20_000, 4, signal=1)
    hits = [
        coverage(
            SetPredictor("aps").fit(z[i : i + 14], y[i : i + 14]).predict(z[-2000:]), y[-2000:]
        )
        for i in range(0, 14 * 300, 14)
    ]
    assert np.mean(hits) == pytest.approx(14 / 15, abs=0.015)


def test_a_leak_of_tuning_rows_would_be_caught(monkeypatch):
    def simulate_coverages():
        z, y = draw(1200, 5, signal=1)
        fits = (SetPredictor("knn").fit(z[i : i + 100], y[i : i + 100]) for i in range(0, 900, 100))
        return [coverage(fit.predict(z[900:]), y[900:]) for fit in fits]

    assert reaches(simulate_coverages(), 0.9)
    fit_score = FitPlan._fit_score
    monkeypatch.setattr(FitPlan, "_fit_score", lambda plan, _, rows: fit_score(plan, rows, rows))
    assert not reaches(simulate_coverages(), 0.9)


@pytest.mark.parametrize("name", ["marginal", "mondrian", "clustered", "fuzzy", "interp_q"])
def test_marginal_guarantees(simulation, name):
    predictors, coverages = simulation.run_trials(coverage=name)
    assert reaches_weighted(coverages, simulation.prior, simulation, predictors[0].guarantee_.level)
    assert predictors[0].predict(simulation.test[0]).mean() < 0.5


@pytest.mark.parametrize("method", ["auto", "pas", "lac", "raps"])
def test_macro_guarantee(simulation, method):
    predictors, coverages = simulation.run_trials(method, coverage="macro")
    seen = np.array([~predictor.calibration_.unseen_ for predictor in predictors])
    assert not seen.all()
    assert reaches_weighted(coverages, seen, simulation, 0.9)
    assert reaches_weighted(coverages, simulation.prior, simulation, 0.9)
    assert coverages[seen].mean() < 0.96


def test_marginal_sets_would_fail_the_macro_test(simulation):
    assert not reaches_weighted(
        simulation.run_trials()[1], np.ones(len(simulation.prior)), simulation, 0.9
    )


@pytest.mark.slow
def test_joint_coverage_holds_after_the_split_by_class(monkeypatch):
    """The frequent classes are the hard ones, and the tuning split removes mostly their rows."""
    prior = np.r_[np.full(2, 0.25), np.full(150, 0.5 / 150)]

    def draw_rows(row_count, seed):
        logits, labels = draw(row_count, len(prior), seed, 1.0, prior)
        logits[np.arange(row_count), labels] += 6 * (labels >= 2)
        return logits - np.log(prior), labels

    def simulate_coverages(calibration):
        predictor = SetPredictor("pas", coverage=calibration, alpha=0.25, adjust="temperature")
        predictor.set_params(train_counts=np.ones(len(prior)))
        fits = (predictor.fit(*draw_rows(300, seed)) for seed in range(60))
        return [coverage(fit.predict(test_logits), test_labels) for fit in fits]

    test_logits, test_labels = draw_rows(3000, 999)
    assert reaches(simulate_coverages("macro"), 0.74)
    assert not reaches(simulate_coverages(Macro(marginal=False)), 0.74)
    monkeypatch.setattr(Macro, "needs_exchangeable_rows", False)
    assert not reaches(simulate_coverages("macro"), 0.74)


def test_macro_needs_its_reserve_for_one_row_classes():
    hits = []
    for seed in range(400):
        z, y = draw(0, 14, seed, 1.0, labels=np.tile(range(14), 6))
        predictor = SetPredictor("lac", coverage=Macro(marginal=False), alpha=0.15).fit(
            z[:14], y[:14]
        )
        hits.append(coverage(predictor.predict(z[14:]), y[14:]))
    assert reaches(hits, 0.85)  # 13/15 in theory, and 12/15 without the reserve


@pytest.mark.parametrize("unseen", ["include", "charge"])
def test_macro_over_all_classes_with_importances(simulation, unseen):
    importances = np.where(simulation.counts < np.median(simulation.counts), 3.0, 1.0)
    _, coverages = simulation.run_trials("auto", coverage=Macro(importances, unseen), alpha=0.3)
    assert reaches_weighted(coverages, importances, simulation, 0.7)


@pytest.mark.parametrize("name", ["class_wise", "rc3p"])
@pytest.mark.parametrize("alpha", [0.1, 0.4])
def test_class_wise_guarantees_at_every_count(simulation, name, alpha):
    predictors, coverages = simulation.run_trials("aps", coverage=name, alpha=alpha)
    counts = np.array([predictor.calibration_.table_.counts for predictor in predictors])
    for low, high in [(0, 0), (1, 2), (3, 5), (6, 20), (21, 10**6)]:
        assert reaches_weighted(
            coverages, (counts >= low) & (counts <= high), simulation, 1 - alpha
        )
    assert coverages[counts > 20].mean() < 1 - alpha / 2


@pytest.mark.parametrize("name", ["mondrian", "clustered"])
def test_group_guarantees(simulation, name):
    predictors, coverages = simulation.run_trials(coverage=name)
    groups = np.array([predictor.calibration_.class_groups_ for predictor in predictors])
    for member in (simulation.counts.argmin(), simulation.counts.argmax()):
        same_group = groups == groups[:, [member]]
        assert reaches_weighted(coverages, same_group * simulation.prior, simulation, 0.9)


def test_label_shift(simulation):
    target = np.sqrt(simulation.prior)
    _, coverages = simulation.run_trials(coverage=LabelWeighted(target / simulation.prior))
    assert reaches_weighted(coverages, target, simulation, 0.9)
    assert not reaches_weighted(simulation.run_trials()[1], target, simulation, 0.9)
    _, coverages = simulation.run_trials(
        coverage=LabelWeighted(target_prior=target, unseen="include")
    )
    assert reaches_weighted(coverages, target, simulation, 0.9)


@pytest.mark.parametrize("estimator", ["em", "bbse"])
def test_estimated_label_shift_comes_close_and_has_no_guarantee(estimator):
    prior = long_tail(8, 20)
    z, y = draw(6000, 8, 0, 2, prior)
    new, new_y = draw(0, 8, 1, 2, prior, np.random.default_rng(2).choice(8, 4000, p=prior[::-1]))
    calibration = LabelWeighted(unlabeled=new, estimator=estimator)
    predictor = SetPredictor("lac", coverage=calibration, train_counts=prior).fit(z, y)
    assert coverage(SetPredictor("lac").fit(z, y).predict(new), new_y) < 0.8
    assert coverage(predictor.predict(new), new_y) == pytest.approx(0.9, abs=0.04)
    assert predictor.guarantee_.level is None


def test_covariate_shift(simulation):
    def compute_ratio(z):
        return np.exp(-0.5 * np.clip(z.max(axis=1), -4, 6))  # the new rows have low confidence

    z, y = draw(3000, len(simulation.prior), 999, 2.2, simulation.prior)
    weighted, plain = [], []
    for seed in range(len(simulation.draws)):
        rows = draw(1000, len(simulation.prior), seed, 2.2, simulation.prior)
        predictor = SetPredictor("top_k", coverage="covariate_weighted")
        sets = predictor.fit(*rows, weights=compute_ratio(rows[0])).predict(
            z, weights=compute_ratio(z)
        )
        for hits, trial_sets in (
            (weighted, sets),
            (plain, SetPredictor("top_k").fit(*rows).predict(z)),
        ):
            hits.append(np.average(trial_sets[np.arange(len(y)), y], weights=compute_ratio(z)))
    assert reaches(np.add(weighted, 0.015), 0.9)
    assert np.mean(plain) < 0.87


def test_pac_holds_for_most_calibration_sets():
    z, y = draw(60_000, 3, signal=1)
    population_scores = np.sort(SetPredictor("lac").fit(z, y).calibration_.scores_)

    def compute_failure_rate(calibration):
        fits = (
            SetPredictor("lac", coverage=calibration).fit(z[i::300], y[i::300]) for i in range(300)
        )
        return np.mean([fit.threshold_ < population_scores[54_000] for fit in fits])

    assert compute_failure_rate(PAC(0.1)) < 0.14
    assert compute_failure_rate("marginal") > 0.35


def test_pac_on_a_long_tail(simulation):
    _, coverages = simulation.run_trials(coverage="pac")
    assert reaches_weighted(coverages, simulation.prior, simulation, 0.905)
    _, coverages = simulation.run_trials(coverage=PAC(0.1, class_wise=True), alpha=0.3)
    assert (coverages < 0.5).mean() < 0.002


def test_risk_control(simulation):
    costs = np.where(simulation.counts < np.quantile(simulation.counts, 0.9), 1.0, 0.2)
    _, coverages = simulation.run_trials(coverage=RiskControl(costs), alpha=0.05)
    mean_cost = costs @ simulation.prior
    assert reaches_weighted(coverages, costs * simulation.prior, simulation, 1 - 0.05 / mean_cost)
    assert ((1 - coverages) @ (costs * simulation.prior)).mean() > 0.03


@pytest.mark.parametrize("stream", ["drifting", "always wrong", "always right"])
def test_aci_bound_holds_for_any_stream(simulation, stream):
    z, y = draw(2000, len(simulation.prior), 5, 0.8, simulation.prior)
    y = {"drifting": y, "always wrong": z.argmin(axis=1), "always right": z.argmax(axis=1)}[stream]
    z = z * (50 if stream == "always right" else 1)
    predictor = SetPredictor("aps", coverage=ACI(0.05)).fit(*simulation.draws[0])
    sets = np.vstack([predictor.update(z[:1], y[:1]), predictor.update(z[1:], y[1:])])
    assert abs(coverage(sets, y) - 0.9) <= 0.95 / (0.05 * 2000)


@pytest.mark.parametrize(
    "name",
    [
        "marginal",
        "macro",
        "class_wise",
        "rc3p",
        "clustered",
        "fuzzy",
        "mondrian",
        "interp_q",
        "pac",
        "risk_control",
    ],
)
@pytest.mark.slow
def test_guarantees_on_repeated_splits_of_real_logits(data_dir, name):
    data = load_logits(data_dir / "long_tail/job_titles.npz", split=[1, 2])
    values = []
    for seed in range(4):
        cal, test = np.array_split(np.random.default_rng(seed).permutation(len(data.labels)), 2)
        predictor = SetPredictor(
            "auto" if seed % 2 else "lac", coverage=name, train_counts=data.train_counts
        )
        report = predictor.fit(data.logits[cal], data.labels[cal]).evaluate(
            data.logits[test], data.labels[test]
        )
        by_class = np.delete(report.class_coverage, predictor.guarantee_.excluded_classes)
        values.append(
            np.nanmean(by_class)
            if predictor.guarantee_.kind in ("macro", "class_wise")
            else report.coverage
        )
    assert np.mean(values) > 0.89
    if name not in ("class_wise", "rc3p", "interp_q"):
        assert report.mean_size < 250
