import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import binom, kstest

from svckit import SetPredictor
from svckit.calibration import Macro
from svckit.monitoring import DriftMonitor
from svckit.monitoring._martingale import BIN_COUNT, ExchangeabilityTest, MissRateTest
from svckit.validation import InputError
from tests.simulated import draw, long_tail

PRIOR = long_tail(10, 20)


def draw_rows(row_count, seed, **options):
    return draw(row_count, 10, seed, **{"signal": 2, "prior": PRIOR, **options})


LOGITS, LABELS = draw_rows(1000, 0)


@pytest.mark.parametrize("decimals", [0, 6], ids=["tied", "continuous"])
@pytest.mark.slow
def test_false_alarms_are_rare_on_a_stream_far_longer_than_the_reference(decimals):
    alarm_count, trial_count = 0, 40
    for seed in range(trial_count):
        logits, labels = draw_rows(5100, seed)
        logits = (logits / 3).round(decimals)
        order = np.argsort(labels[:100])
        monitor = DriftMonitor(0.2).fit(logits[order], labels[order])
        alarm_count += monitor.update(logits[100:], labels[100:]).alarm_
    assert binom.sf(alarm_count - 1, trial_count, 0.2) > 0.05


def test_each_test_is_a_supermartingale():
    generator, maxima = np.random.default_rng(0), []
    for seed in range(150):
        bins = generator.integers(5, size=1520)
        test = ExchangeabilityTest(np.bincount(bins[:20], minlength=BIN_COUNT), [seed])
        misses = generator.random(1500) < 0.1
        maxima.append([test.update(bins[20:]).max(), MissRateTest(0.1).update(misses).max()])
    assert (np.mean(np.exp(maxima) >= 3, axis=0) <= 1 / 3).all()


def test_p_values_rank_each_row_among_all_earlier_rows():
    bins = np.random.default_rng(0).integers(7, size=3000)
    test = ExchangeabilityTest(np.bincount(bins[:5], minlength=BIN_COUNT), [0])
    p_values = test.compute_p_values(bins[5:])
    for index in range(5, 300):
        lower, upper = (bins[:index] < bins[index]).sum(), (bins[: index + 1] <= bins[index]).sum()
        assert lower <= p_values[index - 5] * (index + 1) <= upper
    assert kstest(p_values, "uniform").pvalue > 0.01


def test_a_surge_of_one_class_is_detected_and_named():
    monitor = DriftMonitor(classes=list("abcdefghij")).fit(LOGITS).update(draw_rows(3000, 1)[0])
    assert not monitor.alarm_
    labels = draw_rows(400, 2)[1]
    labels[::3] = 6
    monitor.update(draw_rows(400, 3, labels=labels)[0])
    assert 3000 <= monitor.alarm_row_ < 3300
    assert monitor.alarm_reason_ == "predicted_class"
    assert monitor.get_class_changes().label[0] == "g"
    assert monitor.update(draw_rows(20_000, 4)[0]).alarm_
    assert len(monitor.history_) <= 2048
    assert monitor.history_[:, 1].max() > 0


def test_lost_coverage_is_detected_from_late_labels():
    predictor = SetPredictor(coverage="macro").fit(LOGITS, LABELS)
    monitor = DriftMonitor(predictor=predictor).fit(LOGITS, LABELS)
    logits, labels = draw_rows(1500, 5)
    labels[::4] = np.roll(labels, 1)[::4]
    assert not monitor.update(logits).alarm_
    assert monitor.update_labels(logits, labels).alarm_
    assert monitor.evidence_["coverage"] > 1
    assert monitor.coverage_ == predictor.evaluate(logits, labels).coverage
    assert monitor.n_rows_ == monitor.n_labels_ == 1500


@settings(max_examples=8)
@given(st.lists(st.integers(0, 1400), max_size=5))
def test_batch_sizes_and_saving_do_not_matter(tmp_path_factory, cuts):
    logits, labels = draw_rows(1400, 6)
    logits[1100:] /= 2
    expected = DriftMonitor().fit(LOGITS, LABELS).update(logits, labels)
    monitor, path = DriftMonitor().fit(LOGITS, LABELS), tmp_path_factory.mktemp("state") / "m.npz"
    for rows in np.split(np.arange(1400), sorted(cuts)):
        monitor.update(logits[rows], labels[rows]).save(path)
        monitor = DriftMonitor.load(path)
    assert expected.alarm_
    assert (monitor.alarm_row_, monitor.alarm_reason_) == (
        expected.alarm_row_,
        expected.alarm_reason_,
    )
    assert_allclose(monitor.history_, expected.history_, atol=1e-8)
    assert monitor.get_class_changes().equals(expected.get_class_changes())


def test_bad_input_leaves_the_monitor_unchanged():
    monitor, invalid = DriftMonitor().fit(LOGITS), LOGITS.copy()
    invalid[900, 2] = np.nan
    with pytest.raises(InputError, match="Row 900"):
        monitor.update(invalid)
    with pytest.raises(InputError, match="Pass y to fit too"):
        monitor.update(LOGITS, LABELS)
    assert monitor.n_rows_ == 0
    assert monitor.update(LOGITS[0]).n_rows_ == 1
    with pytest.raises(InputError, match="at least 20 distinct rows"):
        DriftMonitor().fit(LOGITS[:5])
    with pytest.raises(InputError, match="fitted SetPredictor"):
        DriftMonitor(predictor=SetPredictor()).fit(LOGITS)


def test_a_surge_of_unknown_classes_is_detected():
    predictor = SetPredictor("lac", unknown_label=9).fit(LOGITS[:, :9], LABELS)
    monitor = DriftMonitor(predictor=predictor).fit(LOGITS[:, :9], LABELS)
    logits, labels = draw_rows(600, 7, labels=np.tile([0, 0, 1, 9], 150))
    assert monitor.update(logits[:, :9], labels).alarm_
    assert monitor.get_class_changes(use_labels=True).nlargest(1, "z_score").label.item() == 9


def test_an_input_that_recurs_in_reference_and_stream_is_no_drift():
    alarm_count = 0
    for seed in range(40):
        logits = draw_rows(800, seed)[0]
        logits[np.random.default_rng(seed).random(800) < 0.2] = LOGITS[0]
        alarm_count += DriftMonitor(0.01).fit(logits[:400]).update(logits[400:]).alarm_
    assert alarm_count <= 1


def test_a_marginal_miss_rate_that_the_guarantee_permits_is_no_drift():
    logits, labels = draw_rows(4000, 8)
    logits -= 4 * np.log(PRIOR, dtype=np.float32)  # the common classes get the largest scores
    predictor = SetPredictor("lac", coverage=Macro(marginal=False)).fit(
        logits[:2000], labels[:2000]
    )
    monitor = DriftMonitor(predictor=predictor).fit(logits[:2000], labels[:2000])
    predictor.fit(-logits, labels[::-1])  # a refit does not reach the monitor
    assert not monitor.update(logits[2000:], labels[2000:]).alarm_
    assert monitor.coverage_ < 0.82
