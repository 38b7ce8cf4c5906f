"""Splits keep duplicates together, and no result depends on the order of the rows."""

import dask.array
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.special import softmax

from svckit import SetPredictor
from svckit._blocks.identity import identify_hashes
from svckit._fitting.splitting import identify_logits, split_rows
from svckit.calibration import Macro, RiskControl
from tests.simulated import draw, long_tail

pytestmark = pytest.mark.filterwarnings("ignore::svckit.CoverageWarning")

LOGITS, LABELS = draw(300, 7)


def split_logits(logits, labels, seed=0, stratify=None):
    return split_rows(identify_logits(logits, labels), [1, 2, 2], seed, stratify)


@given(seed=st.integers(0, 2**32), max_copies=st.integers(1, 6), is_stratified=st.booleans())
@settings(max_examples=30)
def test_copies_stay_together_in_any_row_order(seed, max_copies, is_stratified):
    rng = np.random.default_rng(seed)
    sources = np.repeat(np.arange(300), rng.integers(1, max_copies + 1, 300))
    results = []
    for rows in (sources, rng.permutation(sources)):
        parts = split_logits(
            LOGITS[rows], LABELS[rows], seed, LABELS[rows] if is_stratified else None
        )
        results.append(np.unique(np.column_stack([rows, parts]), axis=0))
    assert len(results[0]) == 300
    assert_array_equal(*results)


def test_parts_have_the_requested_proportions():
    assert np.bincount(split_logits(LOGITS, LABELS)).tolist() == [60, 120, 120]
    parts = split_logits(LOGITS, LABELS, stratify=LABELS)
    assert np.abs(np.bincount(LABELS[parts == 0]) - np.bincount(LABELS) / 5).max() < 1
    assert (split_logits(LOGITS, LABELS, seed=1) != split_logits(LOGITS, LABELS)).mean() > 0.5


def test_the_split_is_the_same_for_every_form_of_the_logits(tmp_path):
    np.save(tmp_path / "logits.npy", LOGITS)
    expected = split_logits(LOGITS, LABELS)
    for logits in (
        LOGITS.astype(np.float64),
        softmax(LOGITS.astype(np.float64), axis=1),
        np.load(tmp_path / "logits.npy", mmap_mode="r"),
        dask.array.from_array(LOGITS, (70, 3)),
        np.pad(LOGITS, [(0, 0), (0, 1)], constant_values=-np.inf),
    ):
        assert_array_equal(split_logits(logits, LABELS), expected)
    assert_array_equal(split_logits(LOGITS[:, ::-1], 6 - LABELS), expected)


def test_hashes_with_several_labels_are_independent_rows():
    hashes, labels = np.array([5, 5, 5, 7, 7, 9], dtype=np.uint64), np.array([0, 0, 1, 1, 1, 0])
    assert identify_hashes(hashes, labels).ids.tolist() == [0, 1, 2, 3, 3, 4]
    assert identify_hashes(hashes).observation_count == 3


def test_a_fixed_seed_holds_out_other_ranks_of_other_data():
    def get_parts_by_rank(seed):
        identity = identify_logits(*draw(200, 2, seed))
        return split_rows(identity, [3, 7], 0)[identity.order]

    frequencies = np.mean([get_parts_by_rank(seed) for seed in range(100)], axis=0)
    assert np.abs(frequencies - 0.7).max() < 0.2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"coverage": "macro"},
        {"coverage": "class_wise", "alpha": 0.4},
        {"coverage": Macro(marginal=False), "adjust": "vector_scaling"},
        {"method": "raps", "coverage": "clustered"},
        {"method": "knn", "coverage": "fuzzy"},
        {"method": "lac", "coverage": RiskControl(loss=lambda sets, y: ~sets[range(len(y)), y])},
        {"size": 3},
    ],
    ids=lambda options: "-".join(str(value)[:12] for value in options.values()) or "default",
)
@pytest.mark.parametrize("decimals", [None, 1])
def test_sets_do_not_depend_on_the_row_order(options, decimals):
    logits, labels = draw(1900, 20, signal=1.5, prior=long_tail(20, 30))
    if decimals:
        logits = softmax(logits, axis=1).clip(1e-3).round(decimals) + 1e-4
        logits = np.log(logits / logits.sum(axis=1, keepdims=True))
    rows = np.r_[:1700, :100]
    sets = [
        SetPredictor(**options).fit(logits[order], labels[order]).predict(logits[1700:])
        for order in (rows, rows[np.argsort(labels[rows])])
    ]
    assert_array_equal(*sets)


@pytest.mark.parametrize("coverage", ["macro", Macro(marginal=False), "class_wise"])
def test_tuning_leaves_rare_classes_their_rows(coverage):
    counts = np.r_[np.full(10, 300), np.full(60, 1), np.full(30, 9)]
    logits, labels = draw(0, 100, labels=np.repeat(np.arange(100), counts))
    predictor = SetPredictor(coverage=coverage).fit(logits, labels)
    assert predictor.n_tuning_rows_ > 500
    if coverage == "class_wise":
        assert_array_equal(predictor.calibration_.table_.counts[10:], counts[10:])
    else:
        assert not predictor.calibration_.unseen_.any()
