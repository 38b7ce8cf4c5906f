"""Screening by unnormalized probabilities gives the sets of the exact scores."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from svckit import SetPredictor
from svckit._blocks.dataset import RowDataset
from svckit._blocks.deferred import DeferredRows
from svckit.scores import LAC, Margin
from svckit.validation import InputError
from svckit.validation._logits import LogitMatrix
from tests.simulated import draw


@st.composite
def draw_datasets(sample, row_count=16):
    """Logits or probabilities with ties, masks, offsets and saturated rows."""
    class_count = sample(st.sampled_from([2, 7, 130, 2000, 5000]))
    logits, labels = draw(row_count, class_count, sample(st.integers(0, 999)), signal=4)
    logits = logits * sample(st.sampled_from([0.0, 0.1, 1.0, 4.0, 100.0]))
    logits = logits.round(sample(st.sampled_from([0, 1, 7]))).astype(np.float64)
    logits[sample(st.integers(0, 1)) :] += sample(st.sampled_from([0, 0, -95, -50, 50, 80]))
    if sample(st.booleans()):
        logits[::2, 1::3] = -np.inf
    are_probabilities = sample(st.booleans())
    values = softmax(logits, axis=1) if are_probabilities else logits
    values = values.astype(sample(st.sampled_from([np.float16, np.float32, np.float64])))
    return RowDataset(LogitMatrix(values, are_probabilities), labels)


@pytest.mark.parametrize("score", [LAC(), Margin(), Margin(max_gap=3)], ids=repr)
@settings(max_examples=60)
@given(dataset=draw_datasets())
def test_screened_sets_equal_the_exact_ones_at_and_below_a_score(score, dataset):
    scores = dataset.collect(score.all_labels)
    boundaries = np.concatenate([scores[1:3].min(axis=1), scores[3:6, 1]])
    for threshold in [*boundaries.tolist(), *np.nextafter(boundaries, -np.inf).tolist()]:
        sets = dataset.collect(lambda rows, threshold=threshold: score.sets(rows, threshold))
        assert np.array_equal(sets, scores <= threshold)


@pytest.mark.parametrize(("score", "threshold"), [(LAC(), 3.0), (Margin(), 0.2), (Margin(), -0.2)])
@pytest.mark.parametrize("are_probabilities", [False, True])
def test_screening_does_not_convert_the_block(score, threshold, are_probabilities):
    logits, _ = draw(200, 100, signal=4)
    values = softmax(logits, axis=1) if are_probabilities else logits
    rows = DeferredRows(LogitMatrix(values, are_probabilities), slice(0, 200), None, None)
    assert score.sets(rows, threshold).any()
    assert "logits" not in vars(rows)


def test_undecided_rows_are_read_from_their_own_block():
    logits, labels = draw(6000, 100, signal=3)
    logits = logits.round()[np.arange(6000) % 7]
    predictor = SetPredictor("lac").fit(logits[:700], labels[:700])
    assert np.array_equal(
        predictor.predict(logits), predictor.conformity(logits) >= -predictor.threshold_
    )


@pytest.mark.parametrize("method", ["lac", "margin"])
@pytest.mark.parametrize(
    ("are_probabilities", "row"),
    [(False, [np.nan, 0, 0]), (False, [np.inf, 0, 0]), (False, [-np.inf] * 3)]
    + [(True, row) for row in ([np.nan, 0, 1], [-0.1, 0.1, 1], [0, 0, 0], [1, 1, 1])],
)
def test_invalid_rows_are_reported(method, are_probabilities, row):
    logits, labels = draw(200, 3, signal=1)
    values = softmax(logits, axis=1) if are_probabilities else logits
    predictor = SetPredictor(method).fit(values, labels)
    values[77] = row
    with pytest.raises(InputError) as raised:
        predictor.predict(values)
    assert raised.value.row_index == 77
