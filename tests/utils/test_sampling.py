"""Random ranks within classes."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from svckit._utils.sampling import rank_in_class


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 5)), st.integers(0, 99))
def test_ranks_of_a_class_are_a_permutation(labels, seed):
    labels = np.array(labels, dtype=int)
    ranks = rank_in_class(labels, seed)
    for label in range(6):
        assert sorted(ranks[labels == label]) == list(range((labels == label).sum()))


def test_ranks_follow_the_seed():
    labels = np.zeros(50, dtype=int)
    assert np.array_equal(rank_in_class(labels, 1), rank_in_class(labels, np.random.default_rng(1)))
    assert not np.array_equal(rank_in_class(labels, 1), rank_in_class(labels, 2))
