"""The conventions of nn.CrossEntropyLoss: ignore_index, soft targets and trailing dimensions."""

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from svckit_train.losses import Loss, loss_names, make_loss

COUNTS = [40, 7, 0, 300, 1, 12]
K = len(COUNTS)
Y = torch.tensor([3, 3, 0, 5, 5, 4, 1, 1, 3, 1, 1, 3])
ORDINARY_BATCH_LOSSES = [name for name in loss_names() if not name.startswith("oko")]
SOFT_TARGET_LOSSES = [
    ("balanced_softmax", {}),
    ("effective_number", {"reduction": "mean"}),
    ("vs", {}),
    ("ldam", {"smoothing": 0.2}),
    ("label_smoothing", {}),
    ("focal", {"margin": 2}),
    ("focal", {"form": "sigmoid", "margin": 1}),
    ("cost_sensitive_hinge", {"margin": 1, "reduction": "mean"}),
]


def make_logits(*shape):
    return 3 * torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def run_two_steps(name, logits, y, **options):
    """Return the second step's loss and gradient, and the final state."""
    torch.manual_seed(0)
    loss, logits = make_loss(name, COUNTS, **options), logits.clone().requires_grad_()
    views, weight = torch.stack([logits, logits / 2]), make_logits(K, K)
    for step in range(2):
        torch.manual_seed(step)
        value = loss(logits, y, features=logits, views=views, classifier_weight=weight)
    return value, torch.autograd.grad(value, logits)[0], loss.state_dict()


@pytest.mark.parametrize("name", ORDINARY_BATCH_LOSSES)
@settings(max_examples=4)
@given(mask=st.lists(st.booleans(), min_size=12, max_size=12).filter(any).map(torch.tensor))
def test_ignored_rows_affect_neither_loss_nor_gradient_nor_state(name, mask):
    options, logits = {"gamma": 1} if "equalization" in name else {}, make_logits(12, K)
    value, gradient, state = run_two_steps(name, logits, Y.where(mask, -100), **options)
    assert_close(
        (value, gradient[mask], state), run_two_steps(name, logits[mask], Y[mask], **options)
    )
    assert not gradient[~mask].any()


def test_set_with_an_ignored_row_is_ignored():
    loss, logits, y = make_loss("oko_hard", COUNTS), make_logits(12, K), Y.clone()
    y[[7, 11]] = -100
    assert_close(loss(logits, y), loss(logits[:6], y[:6]))


@pytest.mark.parametrize("name", loss_names())
def test_batch_of_ignored_rows_gives_a_differentiable_zero(name):
    value, gradient, _ = run_two_steps(name, make_logits(6, K), torch.full((6,), -100))
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize("name", ["cross_entropy", "ghm", "ib_oko_mb", "lade"])
def test_ignored_logits_may_be_nan(name):
    logits, y = make_logits(12, K), Y.where(Y != 5, -100)
    assert make_loss(name, COUNTS)(logits.where(y[:, None] >= 0, torch.nan), y).isfinite()


@pytest.mark.parametrize("ignore_index", [255, 3])
def test_ignore_index_is_configurable(ignore_index):
    logits, y = make_logits(12, K), Y.where(Y != 5, ignore_index)
    loss = make_loss("cross_entropy", COUNTS, ignore_index=ignore_index)
    assert_close(
        loss(logits, y.to(torch.uint8)), F.cross_entropy(logits, y, ignore_index=ignore_index)
    )


@pytest.mark.parametrize(("name", "options"), SOFT_TARGET_LOSSES)
def test_soft_target_gives_the_expected_loss_over_labels(name, options):
    loss, logits = make_loss(name, COUNTS, **options), make_logits(12, K).requires_grad_()
    targets = make_logits(12, K).roll(1, 0).softmax(1)
    by_label = torch.stack([loss.per_row(logits, torch.full((12,), k)) for k in range(K)], 1)
    values = loss(logits, targets), (by_label * targets).sum(1).mean()
    assert_close(*values, atol=1e-5, rtol=1e-5)
    assert_close(*(torch.autograd.grad(value, logits) for value in values), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", loss_names())
def test_one_hot_targets_equal_labels_or_are_rejected_with_a_reason(name):
    logits, options = make_logits(12, K), {"reduction": "mean"}
    try:
        actual = run_two_steps(name, logits, F.one_hot(Y, K).double(), **options)
    except ValueError as error:
        actual = str(error)
    if isinstance(actual, str):
        assert "cannot take soft targets: its formula" in actual
    else:
        assert_close(actual, run_two_steps(name, logits, Y, **options), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(K,), (4, K), (4, K, 5), (2, K, 3, K)])
@pytest.mark.parametrize("is_soft", [False, True])
def test_cross_entropy_matches_pytorch(shape, is_soft):
    logits, weights, class_dim = (
        make_logits(*shape),
        torch.arange(1.0, K + 1),
        min(len(shape) - 1, 1),
    )
    y = logits.flip(-1).softmax(class_dim) if is_soft else logits.argmin(class_dim)
    smoothing = 0.1 * (len(shape) == 4)
    options = {"weight": weights.double()} if not smoothing else {"label_smoothing": smoothing}
    loss = make_loss(
        "cross_entropy", COUNTS, smoothing=smoothing, weights=None if smoothing else weights
    )
    assert_close(loss(logits, y), F.cross_entropy(logits, y, **options))


@pytest.mark.parametrize("name", loss_names())
def test_positions_count_as_rows_or_are_rejected_with_a_reason(name):
    loss, logits = make_loss(name, COUNTS), make_logits(12, K)
    sequences = logits.view(3, 4, K).transpose(1, 2), Y.view(3, 4)
    if loss.sampler or loss.needs - {"cosine_head"}:
        with pytest.raises(ValueError, match="one entry per sample"):
            loss(*sequences, **dict.fromkeys(loss.needs, logits))
        return
    values = []
    for batch in (sequences, (logits, Y)):
        torch.manual_seed(0)
        values.append(make_loss(name, COUNTS)(*batch))
    assert_close(*values)


def test_pairwise_loss_rejects_too_many_positions():
    with pytest.raises(ValueError, match="compares rows with each other"):
        make_loss("ib_oko", COUNTS)(torch.zeros(1, K, 100, 100), torch.zeros(1, 100, 100).long())


def test_custom_loss_never_receives_ignored_rows():
    class RowCount(Loss):
        def compute(self, logits, y):
            return logits.new_tensor(len(y))

    assert RowCount(COUNTS)(make_logits(12, K), Y.where(Y != 3, -100)) == 8


@pytest.mark.parametrize("option", ["weights", "offsets", "margin"])
@pytest.mark.parametrize("container", [dict, pd.Series])
def test_keyed_class_vectors_are_matched_by_index(option, container):
    values, logits = {3: 0.1, 0: 2.0, 5: 1.0, 1: 0.5, 4: 3.0, 2: 0.7}, make_logits(12, K)
    actual = make_loss("focal", COUNTS, **{option: container(values)})(logits, Y)
    expected = make_loss("focal", COUNTS, **{option: [values[k] for k in range(K)]})(logits, Y)
    assert actual == expected


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_reduction_matches_pytorch_or_is_rejected(reduction):
    logits, y = make_logits(3, K, 4), Y.where(Y != 5, -100).view(3, 4)
    weights = torch.arange(1.0, K + 1).double()
    loss = make_loss("cross_entropy", COUNTS, weights=weights, reduction=reduction)
    assert_close(loss(logits, y), F.cross_entropy(logits, y, weights, reduction=reduction))
    with pytest.raises(ValueError, match="no value per row"):
        make_loss("ib_oko", COUNTS, reduction=reduction)
