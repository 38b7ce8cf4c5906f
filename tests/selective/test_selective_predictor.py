import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.special import softmax
from scipy.stats import binom

from svckit import CoverageWarning, SelectivePredictor, SetPredictor
from svckit.selective._testing import certify_threshold
from svckit.validation import InputError
from tests.simulated import draw

LOGITS, LABELS = draw(2000, 8, signal=2)
TEST_LOGITS, TEST_LABELS = draw(20_000, 8, seed=1, signal=2)


def draw_confidently_wrong(row_count, seed):
    """Precision is not monotone in the model's confidence: its most confident rows are noise."""
    logits, labels = draw(row_count, 8, seed, signal=2)
    is_noise = np.random.default_rng([seed, 1]).random(row_count) < 0.04
    logits[is_noise] = 10 * draw(row_count, 8, seed + 10_000, signal=2)[0][is_noise]
    return logits, labels


@pytest.mark.filterwarnings("ignore::svckit.CoverageWarning")
@pytest.mark.parametrize("copy_count", [1, 4])
@pytest.mark.parametrize("is_monotone", [True, False])
@pytest.mark.slow
def test_precision_holds_with_the_stated_confidence(is_monotone, copy_count):
    def draw_rows(row_count, seed):
        return (
            draw(row_count, 8, seed, 2) if is_monotone else draw_confidently_wrong(row_count, seed)
        )

    test_rows, trial_count = draw_rows(15_000, 999), 60
    reports = []
    for seed in range(trial_count):
        rows = (np.repeat(values, copy_count, axis=0) for values in draw_rows(600, seed))
        reports.append(SelectivePredictor(0.85, 0.9).fit(*rows).evaluate(*test_rows))
    failure_count = sum(report.precision < 0.85 for report in reports)
    assert binom.sf(failure_count - 1, trial_count, 0.1) > 0.02
    assert np.median([report.answer_rate for report in reports]) > 0.3


def test_the_error_budget_bounds_false_certificates():
    generator, thresholds = np.random.default_rng(0), np.linspace(0.95, 0, 20)
    budgets = np.bincount([2, 6, 12], [0.05, 0.1, 0.05], 20)
    passed = [
        certify_threshold(
            generator.random(500), generator.random(500) < 0.8, thresholds, budgets, 0.8
        ).threshold
        < np.inf
        for _ in range(2000)
    ]
    assert 0.05 < np.mean(passed) <= 0.2


def test_the_learned_score_finds_an_unreliable_class():
    def corrupt(labels, logits):
        return np.where((logits.argmax(axis=1) == 0) & (logits[:, 1] > 0), 1, labels)

    selective = SelectivePredictor(0.9).fit(LOGITS, corrupt(LABELS, LOGITS))
    answer_counts = np.bincount(selective.predict(TEST_LOGITS) + 1, minlength=9)[1:]
    assert answer_counts[0] < answer_counts[1:].mean() / 2


def test_a_target_out_of_reach_names_the_best_one():
    with pytest.warns(CoverageWarning, match="out of reach") as caught:
        selective = SelectivePredictor(0.999).fit(LOGITS, LABELS)
    assert (selective.predict(TEST_LOGITS) == -1).all()
    assert 0.9 < selective.best_precision_ < 0.999
    assert str(selective.best_precision_)[:4] in str(caught[0].message)
    reachable = SelectivePredictor(selective.best_precision_ - 0.001).fit(LOGITS, LABELS)
    assert reachable.threshold_ < np.inf


def test_labels_probabilities_and_storage(tmp_path):
    names = np.array(list("abcdefgh"))
    selective = SelectivePredictor(0.9, classes=names).fit(softmax(LOGITS, axis=1), names[LABELS])
    selective.save(tmp_path / "selective.npz")
    loaded, rows = (
        SelectivePredictor.load(tmp_path / "selective.npz"),
        softmax(TEST_LOGITS[:200], axis=1),
    )
    indices = selective.predict(rows)
    assert set(indices[indices != rows.argmax(axis=1)]) == {-1}
    assert loaded.predict_labels(rows) == [names[i] if i >= 0 else None for i in indices]
    assert loaded.predict(rows[7]) == indices[7]
    assert loaded.guarantee_ == selective.guarantee_
    with pytest.raises(ValueError, match="contains a SelectivePredictor"):
        SetPredictor.load(tmp_path / "selective.npz")


@given(st.integers(0, 1000))
def test_row_order_does_not_matter(seed):
    order = np.random.default_rng(seed).permutation(500)
    first, second = (SelectivePredictor(0.8).fit(LOGITS[i], LABELS[i]) for i in (order, range(500)))
    assert_array_equal(first.predict(TEST_LOGITS[:500]), second.predict(TEST_LOGITS[:500]))


def test_errors_name_the_cause():
    with pytest.raises(InputError, match="precision must be"):
        SelectivePredictor(95).fit(LOGITS, LABELS)
    with pytest.raises(InputError, match="requires y"):
        SelectivePredictor().fit(LOGITS)


@pytest.mark.filterwarnings("ignore::svckit.CoverageWarning")
def test_precision_holds_when_one_misclassified_input_recurs():
    def draw_rows(row_count, seed):
        logits, labels = draw(row_count, 8, seed, signal=3)
        is_repeat = np.random.default_rng(seed).random(row_count) < 0.1
        logits[is_repeat], labels[is_repeat] = LOGITS[0] / 3 + 2 * np.eye(8)[0], 1
        return logits, labels

    test_rows = draw_rows(5000, 999)
    reports = [
        SelectivePredictor(0.9).fit(*draw_rows(1000, s)).evaluate(*test_rows) for s in range(20)
    ]
    assert sum(report.precision < 0.9 for report in reports) <= 4


def test_the_guarantee_describes_the_fit_and_not_later_parameters():
    guarantee = (
        SelectivePredictor(0.8, 0.7).fit(LOGITS, LABELS).set_params(precision=0.99).guarantee_
    )
    assert (guarantee.level, guarantee.confidence) == (0.8, 0.7)
