import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from svckit.label_shift import bbse_prior, em_prior


def compute_total_variation(p, q):
    return np.abs(p - q).sum() / 2


def test_both_recover_a_simulated_shift(mixture, prior):
    (z, y), (new, _) = mixture(10_000), mixture(10_000, prior[::-1], seed=1)
    assert compute_total_variation(em_prior(new, prior), prior[::-1]) < 0.02
    # BBSE sees only the top class, so miscalibration does not matter to it.
    assert compute_total_variation(bbse_prior(5 * z, y, 5 * new), prior[::-1]) < 0.08


def test_bbse_finds_no_shift_where_there_is_none(mixture):
    z, y = mixture(500)
    expected = np.bincount(y) / len(y)
    assert_allclose(bbse_prior(z, y, z), expected, atol=1e-6)
    frame = pd.DataFrame(z, columns=list("edcba"))
    assert_allclose(bbse_prior(frame, frame.columns[y], frame), expected, atol=1e-6)


def test_estimates_improve_on_the_old_prior_with_empty_classes(mixture):
    old = 1 / np.arange(1, 301) ** 1.3
    old /= old.sum()
    new = np.sqrt(old) / np.sqrt(old).sum()
    z, y = mixture(1500, old, prior=old, separation=3)
    shifted, _ = mixture(1500, new, prior=old, separation=3, seed=1)
    assert len(set(y)) < 200
    for estimate in (em_prior(shifted, old), bbse_prior(z, y, shifted)):
        assert estimate.min() > 0
        assert estimate.sum() == pytest.approx(1)
        assert compute_total_variation(estimate, new) < 0.8 * compute_total_variation(old, new)


def test_bbse_rejects_logits_of_another_width(mixture):
    z, y = mixture(20)
    with pytest.raises(ValueError, match="4 features"):
        bbse_prior(z, y, z[:, :4])


def test_both_follow_a_severe_real_shift(data_dir):
    old = np.load(data_dir / "logits" / "labelshift_demo_valid.npz")
    new = np.load(data_dir / "logits" / "labelshift_demo_shifted_test.npz")
    true_values = np.bincount(new["labels"], minlength=10) / len(new["labels"])
    assert (
        compute_total_variation(em_prior(new["probs"], np.bincount(old["labels"])), true_values)
        < 0.1
    )
    assert (
        compute_total_variation(bbse_prior(old["probs"], old["labels"], new["probs"]), true_values)
        < 0.1
    )
