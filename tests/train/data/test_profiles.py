import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from svckit_train.data import (
    exponential_profile,
    heavy_tailed_profile,
    labels_of,
    make_long_tailed,
    pareto_profile,
    step_profile,
)


@pytest.mark.parametrize(
    ("imbalance", "cifar10", "cifar100"),
    [(10, 20431, 19573), (50, 13996, 12608), (100, 12406, 10847), (200, 11203, 9502)],
)
def test_published_cifar_lt_totals(imbalance, cifar10, cifar100):
    assert exponential_profile(10, 5000, imbalance).sum() == cifar10
    assert exponential_profile(100, 500, imbalance).sum() == cifar100


def test_step_profile():
    assert step_profile(10, 5000, 100).sum() == step_profile(100, 500, 100).sum() == 25250
    assert step_profile(3, 10, 10).tolist() == [10, 10, 1]


@pytest.mark.parametrize("profile", [exponential_profile, step_profile, pareto_profile])
@given(n_classes=st.integers(2, 500), imbalance=st.integers(1, 10**7), smallest=st.integers(1, 3))
def test_profiles_span_the_imbalance(profile, n_classes, imbalance, smallest):
    counts = profile(n_classes, smallest * imbalance, imbalance)
    assert (len(counts), counts[0], counts[-1]) == (n_classes, smallest * imbalance, smallest)
    assert (np.diff(counts) <= 0).all()


@pytest.mark.parametrize(("imbalance", "message"), [(0.01, "pass 100"), (501, "classes empty")])
def test_impossible_profiles(imbalance, message):
    with pytest.raises(ValueError, match=message):
        exponential_profile(100, 500, imbalance)


def test_heavy_tailed_profile():
    assert sorted(heavy_tailed_profile(10, 700)) == [10] * 7 + [210] * 3
    assert sorted(heavy_tailed_profile(10, 100)) == [5] * 7 + [21, 22, 22]


def test_subsampling_keeps_the_requested_counts():
    data = np.arange(30.0)[:, None], np.arange(30) % 3
    subsample = make_long_tailed(data, [10, 0, 4])
    assert np.bincount(labels_of(subsample)).tolist() == [10, 0, 4]
    assert torch.equal(subsample.inputs[:, 0].long() % 3, subsample.labels)
    assert not torch.equal(make_long_tailed(data, [10, 0, 4], seed=1).inputs, subsample.inputs)
    with pytest.raises(ValueError, match="Class 1 has 10 rows"):
        make_long_tailed(data, [1, 11, 1])
