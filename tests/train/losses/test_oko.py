"""The OKO family against reference implementations of its formulas."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from svckit_train.losses import loss_names, make_loss

COUNTS = [40, 7, 0, 300, 1, 12]
K = len(COUNTS)
LABELS = st.lists(st.integers(0, K - 1), min_size=1, max_size=12).map(torch.tensor)
SETS = torch.tensor([[3, 3, 0, 5], [4, 4, 3, 1], [0, 0, 1, 3]])


def make_logits(n, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (3 * torch.randn(n, K, dtype=torch.float64, generator=generator)).requires_grad_()


def compute_ce(z, label):
    return z.logsumexp(0) - z[label]


def assert_same(value, expected, logits):
    assert_close(value, expected, atol=1e-5, rtol=1e-5)
    gradients = [torch.autograd.grad(v, logits) for v in (value, expected)]
    assert_close(*gradients, atol=1e-5, rtol=1e-5)


def select_sets(loss, z, y):
    members, present = loss._select_sets(z.detach(), y, None, slice(0, len(y)))
    return [rows[used].tolist() for rows, used in zip(members, present, strict=True)]


@pytest.mark.parametrize(
    ("name", "k"), [("oko_hard", 1), ("oko_hard", 2), ("oko_flop_corrected", 2), ("oko_pair", 0)]
)
def test_hard_loss_is_cross_entropy_of_the_summed_logits(name, k):
    y = SETS[:, : k + 2].flatten()
    z = make_logits(len(y))
    loss = make_loss(name, COUNTS, k=k)
    expected = sum(compute_ce(sum(z[i : i + k + 2]), y[i]) for i in range(0, len(y), k + 2)) / 3
    assert_same(loss(z, y), expected, z)
    assert loss(torch.zeros_like(z), y).item() == pytest.approx(math.log(K))


def test_soft_target_counts_the_pair_twice():
    z = make_logits(12)
    targets = F.one_hot(SETS, K).double().sum(1) / 4
    expected = F.cross_entropy(z.view(3, 4, K).sum(1), targets)
    assert_same(make_loss("oko_soft", COUNTS, k=2)(z, SETS.flatten()), expected, z)


def test_row_paired_with_itself_is_cross_entropy_on_twice_its_logits():
    z, y = make_logits(3), torch.tensor([0, 4, 3])
    value = make_loss("oko_pair", COUNTS)(z.repeat_interleave(2, 0), y.repeat_interleave(2))
    assert_same(value, F.cross_entropy(2 * z, y), z)


@pytest.mark.parametrize("strength", [0, 1])
def test_auxiliary_head_predicts_the_odd_class(strength):
    y, z = SETS[:, :3].flatten(), make_logits(9)
    loss = make_loss("oko_aux", COUNTS, strength=strength, n_features=K).double()
    odd = F.cross_entropy(loss.head(z.sin().view(3, 3, K).sum(1)), SETS[:, 2])
    expected = make_loss("oko_hard", COUNTS)(z, y) + strength * odd
    assert_same(loss(z, y, features=z.sin()), expected, z)


def test_flop_correction_divides_the_sets_by_their_size():
    assert make_loss("oko_flop_corrected", COUNTS).sampler == ("oko_sets", {"k": 1, "share": 1 / 3})


@pytest.mark.parametrize("labels", [[0, 1, 3], [0, 0, 1, 3]])
def test_ordinary_batches_are_rejected_by_a_sampled_loss(labels):
    with pytest.raises(ValueError, match="oko_sets"):
        make_loss("oko_hard", COUNTS)(make_logits(len(labels)), torch.tensor(labels))


@given(LABELS, LABELS, st.integers(0, 7), st.sampled_from(["ib_oko", "ib_oko_mb"]))
def test_in_batch_sets_are_valid_and_match_the_reference(previous_y, y, k, name):
    loss = make_loss(name, COUNTS, k=k)
    previous_logits, z = make_logits(len(previous_y), seed=1), make_logits(len(y))
    loss(previous_logits, previous_y)
    bank = (
        dict(zip(previous_y.tolist(), previous_logits.detach(), strict=True))
        if "mb" in name
        else {}
    )
    torch.manual_seed(0)
    labels, values = y.tolist(), []
    for anchor, rows in enumerate(select_sets(loss, z, y)):
        label = labels[anchor]
        odd = [labels[row] for row in rows if labels[row] != label]
        assert rows[0] == anchor
        assert len(set(rows)) == len(rows) == len(odd) + min(labels.count(label), 2)
        assert len(set(odd)) == len(odd) == min(k, len(set(labels)) - 1)
        partner = 0 if labels.count(label) > 1 else bank.get(label)
        if partner is not None and (odd or not k):
            values.append(compute_ce(z[rows].sum(0) + partner, label))
    torch.manual_seed(0)
    assert_same(loss(z, y), sum(values) / len(values) if values else 0 * z.sum(), z)


def test_odd_rows_and_partners_are_uniform_over_rows():
    torch.manual_seed(0)
    y = torch.tensor([0] * 300 + [1, 1, 1, 3])
    sets = torch.tensor(select_sets(make_loss("ib_oko", COUNTS), make_logits(304), y)[:300])
    assert sets[:, 2].bincount()[300:].tolist() == pytest.approx([75] * 4, abs=25)
    assert len(sets[:, 1].unique()) > 160


@pytest.mark.parametrize("k", [1, 2])
def test_hardest_odd_rows_have_the_largest_correlation(k):
    y = torch.tensor([0, 0, 1, 1, 3, 3, 5, 5])
    z, values = make_logits(8), []
    for i in range(8):
        pair = z[i] + z[i ^ 1]
        by_correlation = sorted((z.corrcoef()[i, j].item(), j) for j in range(8) if y[j] != y[i])
        hardest_of_class = {y[j].item(): (value, j) for value, j in by_correlation}
        odd = [j for _, j in sorted(hardest_of_class.values())[-k:]]
        values.append(compute_ce(pair + z[odd].sum(0), y[i]))
    assert_same(make_loss("ib_oko", COUNTS, k=k, odd="hardest")(z, y), sum(values) / 8, z)


@pytest.mark.parametrize("name", ["ib_oko", "oko_hard"])
def test_sets_take_margins_offsets_and_weights(name):
    z, y = make_logits(3), torch.tensor([1, 1, 3])
    options = {"tau": 1, "margin": 2, "weights": "inverse_frequency", "reduction": "mean"}
    expected = make_loss("cross_entropy", COUNTS, **options)(z.sum(0, keepdim=True), y[:1])
    assert_same(make_loss(name, COUNTS, **options)(z, y), expected, z)


def test_bank_keeps_the_last_row_of_each_class_in_place():
    loss, z = make_loss("ib_oko_mb", COUNTS), make_logits(5)
    address = loss.bank.data_ptr()
    loss(z, torch.tensor([3, 0, 3, 3, 0])).backward()
    assert_close(loss.bank[[3, 0]], z[[3, 4]].float())
    assert loss.seen.nonzero().flatten().tolist() == [0, 3]
    assert loss.bank.data_ptr() == address
    assert not loss.bank.requires_grad


def test_overflow_does_not_corrupt_the_bank():
    loss, y = make_loss("ib_oko_mb", COUNTS, bank_dtype="float16"), torch.tensor([0, 1, 3])
    loss(torch.tensor([[torch.nan], [torch.inf], [1e6]]).expand(3, K), y)
    assert 0 < loss(make_logits(3), y) < math.inf


def test_large_bank_is_half_precision():
    assert make_loss("ib_oko_mb", [1] * 4097).bank.dtype == torch.float16


@pytest.mark.parametrize("name", [name for name in loss_names() if "oko" in name])
def test_evaluation_mode_is_the_cross_entropy_of_single_rows(name):
    loss, z, y = make_loss(name, COUNTS), make_logits(7), torch.tensor([0, 1, 3, 3, 4, -100, 5])
    assert_same(loss.eval()(z, y, features=z), F.cross_entropy(z, y), z)
