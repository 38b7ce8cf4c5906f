import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from svckit import metrics


def make_tied_conformity(seed, n_rows=60, n_classes=7):
    rng = np.random.default_rng(seed)
    conformity = rng.normal(size=(n_rows, n_classes)).round(1).astype(np.float32)
    conformity[conformity < -1.3] = -np.inf
    return conformity, rng.geometric(0.4, n_rows) % n_classes


def evaluate_all_thresholds(conformity, y, macro):
    measures = {True: [metrics.macro_coverage], False: [metrics.coverage]}
    measures["joint"] = measures[True] + measures[False]
    swept = [conformity >= threshold for threshold in np.unique(conformity)[::-1]]
    return np.transpose(
        [(metrics.mean_size(sets), min(f(sets, y) for f in measures[macro])) for sets in swept]
    )


@given(st.integers(0, 10_000), st.sampled_from([True, False, "joint"]), st.floats(0.5, 9))
def test_sizes_and_area_match_exhaustive_search(seed, macro, max_size):
    conformity, y = make_tied_conformity(seed)
    sizes, coverages = evaluate_all_thresholds(conformity, y, macro)
    levels = [0.9, 0.25, 1, 0.5]
    expected = [sizes[coverages >= level - 1e-12].min() for level in levels]
    assert metrics.size_at_coverage(conformity, y, levels, macro) == pytest.approx(expected)
    area = coverages @ np.diff(sizes.clip(max=max_size), append=max_size) / max_size
    assert metrics.coverage_size_area(conformity, y, max_size, macro) == pytest.approx(area)


def test_curve_is_monotone_and_matches_its_thresholds():
    conformity, y = make_tied_conformity(0)
    curve = metrics.coverage_size_curve(conformity, y)
    assert (np.diff([curve.sizes, curve.coverages]) >= 0).all()
    assert (curve.sizes[-1], curve.coverages[-1]) == (7, 1)
    sets = conformity >= curve.thresholds[70]
    assert metrics.macro_coverage(sets, y) == pytest.approx(curve.coverages[70])


def test_exactly_reached_level_adds_no_row():
    thresholds = metrics.coverage_thresholds(np.arange(10.0), [0] * 10, np.arange(1, 11) / 10)
    assert thresholds.tolist() == list(range(9, -1, -1))


@pytest.mark.parametrize("n_thresholds", [3, 100, 400])
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_counts_over_several_blocks(n_thresholds, dtype):
    rng = np.random.default_rng(0)
    conformity = rng.normal(size=(600, 500)).astype(dtype)
    thresholds = np.append(rng.choice(conformity.ravel(), n_thresholds), [-np.inf, 3, np.inf])
    expected = conformity.size - np.sort(conformity.astype(float), None).searchsorted(thresholds)
    np.testing.assert_array_equal(metrics.count_conforming(conformity, thresholds), expected)


def test_streaming_in_two_steps_gives_the_same_size():
    conformity, y = make_tied_conformity(1)
    threshold = metrics.coverage_thresholds(conformity[np.arange(60), y], y, [0.8])
    total = sum(metrics.count_conforming(part, threshold) for part in np.split(conformity, 3))
    assert total[0] / 60 == metrics.size_at_coverage(conformity, y, 0.8)


def test_invalid_input_raises():
    conformity, y = make_tied_conformity(0)
    with pytest.raises(ValueError, match="at most 1"):
        metrics.size_at_coverage(conformity, y, 90)
    with pytest.raises(ValueError, match="macro must be"):
        metrics.size_at_coverage(conformity, y, 0.9, "marginal")
    conformity[5, y[5] - 1] = np.nan
    with pytest.raises(ValueError, match="NaN in row 5"):
        metrics.size_at_coverage(conformity, y, 0.9)


@pytest.mark.parametrize(
    ("name", "sizes"), [("packages", [44.3, 121.8, 246.7]), ("job_titles", [23.0, 59.6, 165.1])]
)
def test_known_sizes_of_prior_adjusted_softmax(data_dir, name, sizes):
    data = np.load(data_dir / "long_tail" / f"{name}.npz")
    test = data["split"] == 2
    logits = data["features"][test].astype("float32") @ data["weight"].T + data["bias"]
    conformity = log_softmax(logits, axis=1) - np.log(data["train_counts"] + 0.5)
    actual = metrics.size_at_coverage(conformity, data["labels"][test], [0.7, 0.8, 0.9])
    assert actual == pytest.approx(sizes, abs=0.06)
