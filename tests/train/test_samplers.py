import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from svckit_train.samplers import make_sampler, sampler_names, smote

COUNTS = np.array([300, 1, 0, 2700, 30, 0])
LABELS = np.random.default_rng(0).permutation(np.repeat(np.arange(6), COUNTS))
PRESENT = COUNTS > 0


def get_epoch_rows(sampler):
    return torch.cat(sampler.batches()).numpy()


@pytest.mark.parametrize(
    ("name", "power"),
    [
        ("instance_balanced", 1),
        ("square_root", 0.5),
        ("class_balanced", 0),
        ("reversed", -1),
        ("random_oversample", 0),
        ("random_undersample", 0),
        ("oko_sets", 0),
    ],
)
def test_class_frequencies_match_class_probabilities(name, power):
    sampler = make_sampler(name, LABELS, 64, n_classes=6)
    expected = np.zeros(6)
    expected[PRESENT] = COUNTS[PRESENT] ** float(power) / (COUNTS[PRESENT] ** float(power)).sum()
    drawn = np.bincount(LABELS[get_epoch_rows(sampler)], minlength=6)
    assert sampler.class_probabilities == pytest.approx(expected)
    assert drawn / drawn.sum() == pytest.approx(expected, abs=0.03)


def test_progressive_sampling_moves_from_the_data_to_uniform():
    sampler = make_sampler("progressively_balanced", LABELS, 64, n_classes=6)
    for epoch, fraction in enumerate([0, 0.5, 1]):
        sampler.set_epoch(epoch, 3)
        expected = (1 - fraction) * COUNTS / COUNTS.sum() + fraction * PRESENT / 4
        assert sampler.class_probabilities == pytest.approx(expected)


@pytest.mark.parametrize("name", ["instance_balanced", "random_oversample", "held_out"])
def test_every_row_is_kept(name):
    assert len(set(get_epoch_rows(make_sampler(name, LABELS, 64)))) == len(LABELS)


def test_undersampling_repeats_no_row():
    rows = get_epoch_rows(make_sampler("random_undersample", [0] * 30 + [1] * 10, 8))
    assert len(set(rows)) == len(rows) == 20


@pytest.mark.parametrize("name", sampler_names())
def test_epoch_depends_only_on_seed_and_number(name):
    def load_batches(seed, epoch):
        sampler = make_sampler(name, torch.from_numpy(LABELS), 500, seed=seed)
        sampler.set_epoch(epoch, 5)
        loaded = [batch.tolist() for batch in DataLoader(range(3031), batch_sampler=sampler)]
        assert loaded == [batch.tolist() for batch in sampler.batches()]
        return loaded

    assert load_batches(0, 1) == load_batches(0, 1) != load_batches(0, 2) != load_batches(1, 2)


def test_iteration_advances_the_epoch_until_it_is_set():
    sampler = make_sampler("class_balanced", LABELS, 500)
    first, second = list(sampler), list(sampler)
    sampler.set_epoch(1)
    assert first != second == list(sampler) == list(sampler)


@pytest.mark.parametrize(("n_epochs", "fraction"), [(21, 0.5), (11, 1), (None, 0.5)])
def test_progressive_sampling_follows_the_epoch_that_lightning_sets(n_epochs, fraction):
    sampler = make_sampler("progressively_balanced", LABELS, 500, n_classes=6, n_epochs=n_epochs)
    loader = DataLoader(range(len(LABELS)), batch_sampler=sampler)
    loader.batch_sampler.sampler.set_epoch(10)
    frequencies = np.bincount(LABELS[torch.cat(list(loader))], minlength=6) / len(LABELS)
    expected = (1 - fraction) * COUNTS / COUNTS.sum() + fraction * PRESENT / 4
    assert frequencies == pytest.approx(expected, abs=0.03)


def test_labels_may_be_class_names():
    assert make_sampler("reversed", ["b", "a", "b"], 2).class_counts.tolist() == [1, 2]
    assert smote([[0.0], [1.0], [5.0]], ["b", "b", "a"])[1].tolist() == ["b", "b", "a", "a"]


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_ranks_split_an_epoch_into_equal_batches(n, batch_size, world_size, drop_last):
    options = {"world_size": world_size, "drop_last": drop_last}
    samplers = [
        make_sampler("instance_balanced", [0] * n, batch_size, rank=rank, **options)
        for rank in range(world_size)
    ]
    (sizes,) = {tuple(map(len, sampler)) for sampler in samplers}
    rows = [row for sampler in samplers for batch in sampler for row in batch]
    assert len(sizes) == len(samplers[0])
    if drop_last:
        assert len(set(rows)) == len(rows) > n - batch_size * world_size
    else:
        assert len(set(rows)) == n > len(rows) - world_size
        assert 1 not in sizes or batch_size == 1 or sizes == (1,)


@pytest.mark.parametrize("k", [0, 1, 3])
def test_sets_are_a_pair_then_distinct_odd_classes(k):
    sampler = make_sampler("oko_sets", LABELS, 16, k=k, share=0.5, rank=1, world_size=2)
    assert len(sampler.batches()[0]) == 16 * (k + 2)
    rows = get_epoch_rows(sampler).reshape(-1, k + 2)
    y = LABELS[rows]
    assert len(rows) == 758
    assert (y[:, 0] == y[:, 1]).all()
    assert np.diff(np.sort(y[:, 1:]), axis=1).all()
    assert ((rows[:, 0] == rows[:, 1]) == (COUNTS[y[:, 0]] == 1)).all()
    for column in y.T:
        assert np.bincount(column, minlength=6) / len(y) == pytest.approx(PRESENT / 4, abs=0.06)


def test_held_out_rows_keep_their_positions():
    sampler = make_sampler("held_out", LABELS, 64)
    held_out, fitted = set(), set()
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for batch in sampler:
            for position, row in enumerate(batch, 1):
                (fitted if position % 5 else held_out).add(row)
    assert not held_out & fitted
    assert np.bincount(LABELS[list(held_out)], minlength=6).tolist() == (COUNTS // 5).tolist()


@pytest.mark.parametrize(
    ("name", "labels", "options", "message"),
    [
        ("class_balance", [0, 1], {}, "class_balanced"),
        ("reversed", [0, 1], {"sede": 1}, "Did you mean 'seed'"),
        ("reversed", [0, 5], {"n_classes": 3}, "n_classes=3"),
        ("reversed", [0, 1], {"rank": 1}, "rank must"),
        ("oko_sets", [0, 0, 2], {"k": 2}, "k \\+ 1 classes"),
    ],
)
def test_bad_input_names_its_cause(name, labels, options, message):
    with pytest.raises(ValueError, match=message):
        make_sampler(name, labels, 2, **options)


def test_smote_rows_lie_on_segments_within_their_class():
    y = np.repeat([4, 0, 1, 3], [20, 1, 2, 8])
    X = np.random.default_rng(0).normal(size=(len(y), 3))
    X_out, y_out = smote(torch.from_numpy(X), y)
    assert np.bincount(y_out).tolist() == [20, 20, 0, 20, 20]
    assert np.array_equal(X_out[: len(y)], X)
    assert len(np.unique(X_out[y_out == 1], axis=0)) == 20
    for point, label in zip(X_out, y_out, strict=True):
        class_rows = X[y == label]
        distances = np.linalg.norm(class_rows - point, axis=1)
        path_excess = (
            distances[:, None]
            + distances
            - np.linalg.norm(class_rows[:, None] - class_rows, axis=2)
        )
        assert path_excess.min() < 1e-9
