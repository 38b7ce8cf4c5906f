from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from svckit import HierarchicalPredictor
from svckit.hierarchy._cover import select_best_cover
from svckit.hierarchy._tree import make_tree
from svckit.validation import ColumnMismatchError, InputError
from tests.simulated import class_coverage, coverage, draw, long_tail, reaches

CLASS_COUNT = 24
NAMES = np.array([f"leaf {index}" for index in range(CLASS_COUNT)])
TABLE = pd.DataFrame(
    {
        "label": NAMES,
        "genus": [f"genus {index % 8}" for index in range(CLASS_COUNT)],
        "family": [f"family {index % 2}" for index in range(CLASS_COUNT)],
    }
)
PARENTS = dict(TABLE[["label", "genus"]].to_numpy()) | dict(TABLE[["genus", "family"]].to_numpy())
PRIOR = long_tail(CLASS_COUNT, 20)
LOGITS, LABELS = draw(1500, CLASS_COUNT, signal=2, prior=PRIOR)
TEST_LOGITS, TEST_LABELS = draw(3000, CLASS_COUNT, seed=1, signal=2, prior=PRIOR)


def fit_predictor(hierarchy=TABLE, rows=(LOGITS, LABELS), **options):
    return HierarchicalPredictor(hierarchy, **{"max_nodes": 3, "classes": NAMES, **options}).fit(
        *rows
    )


@given(st.integers(0, 10_000), st.integers(1, 3))
def test_the_cover_is_optimal(seed, max_nodes):
    generator = np.random.default_rng(seed)
    parents = {node: int(generator.integers(max(node + 1, 8), 13)) for node in range(12)}
    tree = make_tree(parents, np.arange(8))
    gains = generator.normal(size=(8, 1))
    intervals = list(zip(tree.starts, tree.stops, strict=True))
    best = max(
        gains[sorted({leaf for start, stop in nodes for leaf in range(start, stop)})].sum()
        for count in range(max_nodes + 1)
        for nodes in combinations(intervals, count)
    )
    assert gains[select_best_cover(tree, gains, max_nodes)].sum() == pytest.approx(best)


@pytest.mark.parametrize("max_nodes", [1, 3, 10**9])
def test_answers_are_nested_and_name_their_leaves(max_nodes):
    predictor, previous = fit_predictor(max_nodes=max_nodes), False
    for alpha in (0.6, 0.2, 0.1, 0.01):
        sets = predictor.predict(TEST_LOGITS[:200], alpha)
        for names, row in zip(
            predictor.predict_labels(TEST_LOGITS[:200], alpha), sets, strict=True
        ):
            assert len(names) <= max_nodes
            assert_array_equal(TABLE.isin(names).any(axis=1) | ("any class" in names), row)
        assert (sets >= previous).all()
        previous = sets


def test_the_views_of_the_score_agree():
    predictor = fit_predictor().predictor_
    rows, score = (
        predictor.selector_.read(TEST_LOGITS[:300], TEST_LABELS[:300]).read(),
        predictor.score_,
    )
    scores = score.all_labels(rows)
    assert_array_equal(score.true_label(rows)[:, 0], scores[np.arange(300), TEST_LABELS[:300]])
    for threshold in (-20, -8.5, -2.3, -1, -0.5, 0, 0.4, 3, 8.5, np.inf):
        assert_array_equal(score.sets(rows, threshold), scores <= threshold)


@pytest.mark.parametrize("target", ["marginal", "macro"])
@pytest.mark.slow
def test_coverage_is_reached_and_not_exceeded(target):
    marginal, macro = [], []
    for seed in range(20):
        rows = draw(1200, CLASS_COUNT, seed + 10, signal=2, prior=PRIOR)
        logits, labels = draw(1200, CLASS_COUNT, seed + 100, signal=2, prior=PRIOR)
        sets = fit_predictor(rows=rows, coverage=target, alpha=0.2).predict(logits)
        marginal.append(coverage(sets, labels))
        macro.append(np.nanmean(class_coverage(sets, labels)))
    assert reaches(marginal, 0.8)
    assert reaches(macro, 0.8) == (target == "macro")
    assert min(np.mean(marginal), np.mean(macro) if target == "macro" else 1) < 0.83


def test_every_form_of_a_tree_and_a_saved_file_give_the_same_answers(tmp_path):
    expected = fit_predictor().predict_labels(TEST_LOGITS[:300])
    pairs = pd.DataFrame(PARENTS.items(), columns=["child", "parent"])
    for hierarchy in (PARENTS, pd.Series(PARENTS), pairs, TABLE[::-1]):
        assert fit_predictor(hierarchy).predict_labels(TEST_LOGITS[:300]) == expected
    fit_predictor().save(tmp_path / "tree.npz")
    loaded = HierarchicalPredictor.load(tmp_path / "tree.npz")
    assert loaded.predict_labels(TEST_LOGITS[:300]) == expected
    assert loaded.evaluate(TEST_LOGITS, TEST_LABELS).coverage > 0.87


def test_ragged_levels_and_a_group_named_like_a_class():
    table = pd.DataFrame(
        {"label": list("abcd"), "group": ["a", "a", None, ""], "top": ["t", "t", "t", None]}
    )
    assert make_tree(table, np.array(list("abcd"))).names == [
        "a",
        "b",
        "a (group)",
        "c",
        "t",
        "d",
        "any class",
    ]


@pytest.mark.parametrize(
    ("hierarchy", "message"),
    [
        (PARENTS | {"family 0": "genus 0"}, "cycle: 'genus 0' -> 'family 0' -> 'genus 0'"),
        (PARENTS | {"leaf 3": "leaf 3"}, "cycle"),
        (PARENTS | {"x": "y", "y": "x"}, "cycle"),
        (PARENTS | {"leaf 3": ["genus 1", "genus 2"]}, "'leaf 3' the parents"),
        (TABLE.drop(index=5), "lacks 1 of the 24 classes, such as 'leaf 5'"),
        (TABLE.assign(family=["x", *TABLE.family[1:]]), "'genus 0' two parents"),
        (pd.concat([TABLE, TABLE[:1].assign(genus="genus 2")]), "'leaf 0' two parents"),
        ("tree.csv", "must be a DataFrame"),
    ],
)
def test_an_invalid_tree_is_an_error(hierarchy, message):
    with pytest.raises(InputError, match=message):
        fit_predictor(hierarchy)


def test_the_column_check_can_be_disabled():
    rows = np.roll(LOGITS, 1, axis=1), LABELS
    with pytest.raises(ColumnMismatchError):
        fit_predictor(rows=rows)
    assert fit_predictor(rows=rows, check_columns=False).guarantee_.level == 0.9


def test_invalid_options_are_errors():
    with pytest.raises(InputError, match="exceed max_nodes"):
        fit_predictor(coverage="class_wise")
    with pytest.raises(InputError, match="max_nodes must be"):
        fit_predictor(max_nodes=0)
    with pytest.raises(InputError, match="classes="):
        fit_predictor(classes=None)
