"""The fast paths of a score give the bits of `all_labels`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from svckit._blocks.rows import RandomKey, Rows
from svckit.rules import FixedTopK, PointwiseError
from svckit.scores import APS, LAC, RAPS, SAPS, Margin, Rank, RankedScore, TopK
from svckit.scores._ranked_base import count_set_sizes, score_true_labels
from tests.simulated import draw

KEY = RandomKey(50, 0.3)
SCORES = [LAC(), APS(), RAPS(), RAPS(0.3, 0), SAPS(), SAPS(0.01), TopK(), Rank(), Margin()]
SCORES += [PointwiseError(), FixedTopK()]


@st.composite
def draw_blocks(sample, row_count=12):
    """Logits with ties, masks and saturated rows in either memory order, and their labels."""
    class_count = sample(st.sampled_from([2, 7, 49, 130, 700]))
    logits, labels = draw(row_count, class_count, sample(st.integers(0, 999)), signal=4)
    logits = logits * sample(st.sampled_from([0.0, 0.1, 1.0, 100.0]))
    logits = logits.round(sample(st.sampled_from([0, 1, 7])))
    if sample(st.booleans()):
        logits[::2, 1::3] = -np.inf
    dtype = sample(st.sampled_from([np.float32, np.float64]))
    return np.asarray(logits, dtype, order=sample(st.sampled_from("CF"))), labels


@pytest.mark.parametrize("score", SCORES, ids=repr)
@settings(max_examples=20)
@given(block=draw_blocks(), key=st.sampled_from([None, KEY]))
def test_every_view_agrees_bit_for_bit(score, block, key):
    logits, labels = block

    def make_rows(where=slice(None)):
        return Rows(logits[where], None, labels[where], key)

    scores, true_scores = score.all_labels(make_rows()), score.true_label(make_rows())
    assert np.array_equal(true_scores[:, 0], scores[np.arange(12), labels])
    assert np.array_equal(score.all_labels(make_rows(slice(3, 4))), scores[3:4])
    scalars = [*true_scores[:3, 0].tolist(), np.inf, -np.inf]
    by_class = np.random.default_rng(0).choice([*true_scores[:, 0], np.inf], logits.shape[1])
    for threshold in (*scalars, true_scores, by_class):
        assert np.array_equal(score.sets(make_rows(), threshold), scores <= threshold)
    sizes = score.sizes(make_rows(), true_scores[:3, 0])
    assert np.array_equal(sizes, (scores[..., None] <= true_scores[:3, 0]).sum(axis=1))
    for index, threshold in zip([0, 1, 2, 3, 4], scalars, strict=True):
        single = score.select_single_row(logits[[index]], threshold, key)
        assert single is None or np.array_equal(single, scores[[index]] <= threshold)


@pytest.mark.parametrize("score", [APS(), RAPS(1e-4, 2), TopK()], ids=repr)
def test_large_blocks_are_ranked_as_deep_as_their_sets_reach(score):
    logits, labels = draw(100, 2000, signal=1.5)
    logits[::3] = logits[::3].round(1)
    scores = score.all_labels(Rows(logits, dither=KEY))
    true_scores = scores[np.arange(100), labels][:, None]
    by_class = [np.resize(np.sort(true_scores[:, 0])[:count], 2000) for count in (3, 20, 100)]
    scalars = float(np.median(true_scores)), float(true_scores.max())
    for threshold in (*by_class, *scalars, true_scores):
        sets = score.sets(Rows(logits, dither=KEY), threshold)
        assert np.array_equal(sets, scores <= threshold)
    assert sets.sum(axis=1).min() < 31 < 500 < sets.sum(axis=1).max()


@pytest.mark.parametrize("score", [LAC(), APS(), SAPS()], ids=repr)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_single_row_path_takes_only_finite_rows(score, value):
    logits = draw(1, 20)[0]
    assert score.select_single_row(logits, 0.5, KEY).shape == (1, 20)
    logits[0, 3] = value
    assert score.select_single_row(logits, 0.5, KEY) is None


def test_subclasses_keep_their_own_formula_and_array_shapes():
    class Doubled(LAC):
        def all_labels(self, rows):
            return 2 * super().all_labels(rows)

    class MassAbove(RankedScore):
        def at(self, place):
            assert place.p.ndim == 2
            return 1 - place.p_after - place.p

    logits = draw(1, 20)[0]
    for score, threshold in ((Doubled(), 6.0), (MassAbove(), 0.9)):
        expected = score.all_labels(Rows(logits)) <= threshold
        assert np.array_equal(score.sets(Rows(logits), threshold), expected)
        assert score.select_single_row(logits, threshold, None) is None


@settings(max_examples=20)
@given(block=draw_blocks())
def test_candidates_that_share_a_ranking_keep_their_own_results(block):
    scores = [APS(), RAPS(0.001, 2), RAPS(0.5, 1), SAPS(), TopK()]
    rows = Rows(block[0], None, block[1], KEY)
    true_scores = np.hstack([score.true_label(rows) for score in scores])
    assert np.array_equal(np.hstack(score_true_labels(scores, rows)), true_scores)
    thresholds = true_scores[:3].T
    expected = [score.sizes(rows, limits) for score, limits in zip(scores, thresholds, strict=True)]
    assert np.array_equal(count_set_sizes(scores, rows, thresholds), expected)
