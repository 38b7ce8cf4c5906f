import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from svckit.files import LogitsData
from svckit.report import split_rows
from tests.report.helpers import NAMES, simulate_logits


@given(st.integers(2, 3000), st.integers(1, 900), st.booleans())
def test_every_row_is_in_exactly_one_part(row_count, n_classes, by_class):
    y = np.random.default_rng(0).zipf(1.5, row_count) % n_classes
    rows = split_rows(y, by_class=by_class)
    assert sorted(np.concatenate(rows)) == list(range(row_count))
    assert sorted([*rows.choose, *rows.deploy]) == list(range(row_count))
    if by_class:
        selection, calibration, test = (np.bincount(y[r], minlength=n_classes) for r in rows)
        totals = selection + calibration + test
        assert np.abs(calibration - test).max() <= 1
        assert calibration[totals > 1].all()
        assert not selection[totals < 3].any()


def test_split_does_not_depend_on_the_label_format():
    y = simulate_logits(1500)[1]
    expected = split_rows(y, by_class=True).test
    for labels in (np.array(NAMES)[y], np.eye(6)[y], y[:, None], pd.Series(y)):
        assert np.array_equal(split_rows(labels, by_class=True).test, expected)
    assert np.array_equal(split_rows(y).test, split_rows(y * 0).test)


@pytest.mark.parametrize("by_class", [False, True])
def test_duplicates_stay_together_in_any_row_order(by_class):
    data, repeated = LogitsData(*simulate_logits(1200)), np.repeat(range(1200), 3)
    shuffled = np.random.default_rng(0).permutation(repeated)
    first, second = (
        [set(rows[part]) for part in split_rows(data.take(rows), by_class=by_class)]
        for rows in (repeated, shuffled)
    )
    assert first == second
    assert sum(map(len, first)) == 1200
