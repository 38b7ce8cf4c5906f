"""Coverage holds for copied rows and for outputs that repeat naturally."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from svckit import SetPredictor, load_logits
from svckit._fitting import plan
from svckit.calibration import conformal_quantile
from tests.simulated import coverage, draw, reaches

pytestmark = pytest.mark.filterwarnings("ignore::svckit.CoverageWarning")

TEST_LOGITS, TEST_LABELS = draw(4000, 5, 999, 1.2)


def draw_tree_outputs(row_count, seed):
    """Return the probabilities and labels of a tree with six leaves."""
    leaves = np.random.default_rng(0).dirichlet(np.full(4, 0.6), 6)
    rng = np.random.default_rng(seed)
    probabilities = leaves[rng.choice(6, row_count, p=[0.4, 0.3, 0.1, 0.1, 0.05, 0.05])]
    return probabilities, (probabilities.cumsum(axis=1) < rng.random((row_count, 1))).sum(axis=1)


@pytest.mark.parametrize(
    ("method", "name"),
    [("auto", "marginal"), ("auto", "macro"), ("aps", "class_wise"), ("lac", "pac")],
)
@pytest.mark.parametrize("is_discrete", [False, True])
def test_uniform_copies_give_the_sets_of_the_original_rows(method, name, is_discrete):
    logits, labels = draw_tree_outputs(500, 1) if is_discrete else draw(500, 5, 1, 1.2)
    rows = np.random.default_rng(0).permutation(np.repeat(np.arange(500), 4))
    original = SetPredictor(method, coverage=name).fit(logits, labels)
    copied = SetPredictor(method, coverage=name).fit(logits[rows], labels[rows])
    assert_array_equal(copied.predict(logits), original.predict(logits))
    assert (original.n_duplicate_rows_, copied.n_duplicate_rows_) == (0, 1500)


def simulate_join(method, trial_count):
    coverages = []
    for seed in range(trial_count):
        logits, labels = draw(100, 5, seed, 1.2)
        rows = np.repeat(np.arange(100), np.random.default_rng(seed).integers(1, 20, 100))
        predictor = SetPredictor(method).fit(logits[rows], labels[rows])
        coverages.append(coverage(predictor.predict(TEST_LOGITS[:500]), TEST_LABELS[:500]))
    return coverages


def test_a_join_does_not_leak_tuning_rows(monkeypatch):
    assert reaches(simulate_join("knn", 20), 0.89)
    identify = plan.identify_rows

    def identify_as_distinct(dataset):
        noise = np.random.default_rng(0).random((len(dataset), 2))
        return identify(plan.RowDataset(plan.LogitMatrix(noise, False)))

    monkeypatch.setattr(plan, "identify_rows", identify_as_distinct)
    assert not reaches(simulate_join("knn", 20), 0.89)


def test_oversampled_rows_do_not_count_as_independent():
    logits, labels = draw(0, 5, 0, 1.2, labels=np.repeat(np.arange(5), [50, 50, 50, 50, 3]))
    rows = np.r_[:203, np.random.default_rng(0).integers(200, 203, 47)]
    predictor = SetPredictor("lac", coverage="class_wise").fit(logits[rows], labels[rows])
    assert predictor.guarantee_.always_included_classes == [4]
    assert predictor.n_calibration_rows_ == 203


@pytest.mark.parametrize("method", ["lac", "raps"])
def test_a_frequent_hard_input_keeps_its_weight(method):
    """A fifth of all rows are one misclassified input, so removing its repeats would fail."""
    hard_row = np.array([3, 2, 1, 0, -4], dtype=np.float32)
    for seed in range(8):
        logits, labels = draw(1000, 5, seed, 1.2)
        logits[:200], labels[:200] = hard_row, 4
        assert SetPredictor(method).fit(logits, labels).predict(hard_row[None])[0, 4]


@pytest.mark.parametrize("method", ["auto", "lac"])
def test_outputs_of_a_tree_are_independent_rows(method):
    test_logits, test_labels = draw_tree_outputs(5000, 999)
    predictors = [SetPredictor(method).fit(*draw_tree_outputs(400, seed)) for seed in range(30)]
    coverages = [coverage(predictor.predict(test_logits), test_labels) for predictor in predictors]
    assert not any(predictor.n_duplicate_rows_ for predictor in predictors)
    assert reaches(coverages, 0.9)
    assert np.mean(coverages) < 0.95


def test_outputs_of_a_forest_are_independent_rows(data_dir):
    data = load_logits(data_dir / "logits/mnist_random_forest.npz")
    logits, labels = data.logits[:3000], data.labels[:3000]
    assert len(np.unique(logits, axis=0)) < 2000
    predictor = SetPredictor("lac").fit(logits, labels)
    scores = -predictor.conformity(logits)[np.arange(3000), labels]
    assert predictor.threshold_ == pytest.approx(conformal_quantile(scores, 0.1))


@pytest.mark.parametrize("name", ["macro", "class_wise", "rc3p", "mondrian", "covariate_weighted"])
def test_a_predictor_with_ambiguous_repeats_can_be_saved(name, tmp_path):
    rows = np.r_[:600, :50, :20]
    logits, labels = TEST_LOGITS[rows], TEST_LABELS[rows]
    metadata = {
        "mondrian": {"groups": np.arange(len(rows)) % 2},
        "covariate_weighted": {"weights": 1.0 + rows % 3},
    }.get(name, {})
    predictor = SetPredictor(coverage=name).fit(logits, labels, **metadata)
    predictor.save(tmp_path / "predictor.npz")
    loaded = SetPredictor.load(tmp_path / "predictor.npz")
    sets = predictor.predict(logits, **metadata)
    assert_array_equal(loaded.predict(logits, **metadata), sets)
    assert loaded.guarantee_ == predictor.guarantee_
    assert predictor.n_duplicate_rows_ > 0
    if name != "rc3p":
        assert_array_equal(loaded.predict_p(logits, **metadata) > 0.1, sets)


def test_a_few_outputs_without_errors_are_independent_rows():
    labels = np.arange(300) % 4
    logits = (np.eye(4) * [3, 4, 5, 6])[labels]
    assert_array_equal(SetPredictor().fit(logits, labels).predict(logits), logits > 0)


@pytest.mark.parametrize("row_count", [300, 30_000])
def test_continuous_binary_rows_are_distinct(row_count):
    logits = np.random.default_rng(0).standard_normal((row_count, 2))
    assert SetPredictor().fit(logits, logits.argmax(axis=1)).n_duplicate_rows_ == 0


@pytest.mark.parametrize("method", ["auto", "lac", "aps"])
@pytest.mark.parametrize("class_count", [2, 100])
@pytest.mark.parametrize(
    ("dtype", "noise"), [("float32", 2e-7), ("float32", 1e-6), ("float64", 2e-16)]
)
def test_copies_that_differ_by_rounding_noise_count_once(method, class_count, dtype, noise):
    logits, labels = (np.repeat(part, 8, axis=0) for part in draw(400, class_count))
    logits = logits * (1 + noise * np.random.default_rng(0).standard_normal(logits.shape))
    predictor = SetPredictor(method).fit(logits.astype(dtype), labels)
    assert predictor.n_duplicate_rows_ == pytest.approx(2800, abs=40)


@pytest.mark.parametrize("method", ["auto", "lac"])
def test_row_keys_override_the_logits(method):
    rows = np.arange(600) % 300
    logits, labels = TEST_LOGITS[rows], TEST_LABELS[rows]
    for keys, expected in ((np.arange(600), 0), (rows, 300)):
        outputs = plan.LogitMatrix(logits, False, row_keys=keys.astype(np.uint64))
        assert SetPredictor(method).fit(outputs, labels).n_duplicate_rows_ == expected
