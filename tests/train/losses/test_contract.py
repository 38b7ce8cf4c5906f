"""The interface that every loss provides to a training loop."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from svckit_train.losses import PointwiseLoss, loss_names, make_loss
from svckit_train.samplers import make_sampler

COUNTS = torch.tensor([40, 7, 0, 300, 1, 12])
K = len(COUNTS)
Y = torch.tensor([3, 3, 0, 5, 5, 4, 0, 0, 3, 1, 1, 3])
every_loss = pytest.mark.parametrize("name", loss_names())


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def needs_sets(loss):
    return loss.sampler is not None and loss.sampler[0] == "oko_sets"


def get_labels(loss):
    return Y[:6].repeat_interleave(2) if needs_sets(loss) and loss.k == 0 else Y


def call_loss(loss, z, y):
    features = z[:, :4]
    weight = torch.ones(loss.n_classes, 4, device=z.device)
    return loss(
        z,
        y,
        features=features,
        views=torch.stack([features, features / 2]),
        classifier_weight=weight,
    )


@every_loss
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_degenerate_batches_stay_finite(name, dtype):
    loss = make_loss(name, 1000 * COUNTS).to(dtype)
    batches = [get_labels(loss)]
    if not needs_sets(loss):
        batches += [torch.tensor(y) for y in ([4], [3, 3, 3], [0, 2, 4], [4, 2])]
    for y in batches:
        for scale in (0, 100):
            z = (scale * torch.randn(len(y), K)).to(dtype).requires_grad_()
            with torch.autocast("cpu", dtype):
                value = call_loss(loss, z, y)
            value.backward()
            assert (value.dtype, value.shape) == (torch.float32, ())
            assert value.isfinite()
            assert z.grad.isfinite().all()


@every_loss
def test_state_is_frozen_in_eval_mode_and_restored_from_a_checkpoint(name):
    loss, restored = make_loss(name, COUNTS), make_loss(name, COUNTS)
    y = get_labels(loss)
    call_loss(loss, torch.randn(12, K), y)
    state = copy.deepcopy(loss.state_dict())
    call_loss(loss.eval(), torch.randn(12, K), y)
    assert_close(loss.state_dict(), state, atol=0, rtol=0)
    restored.load_state_dict(state)
    results = []
    for each in (loss.train(), restored):
        torch.manual_seed(1)
        results.append((call_loss(each, torch.randn(6, K), y[:6]), each.logit_prior))
    assert_close(*results, atol=0, rtol=0)


class LargestResult(TorchDispatchMode):
    """Record the size of the largest allocated tensor, and reject host reads."""

    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output} & set(operation.tags), operation
        assert operation not in (torch.ops.aten.nonzero.default, torch.ops.aten.bincount.default)
        result = operation(*args, **(kwargs or {}))
        if not operation._schema.is_mutable:
            sizes = [t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
            self.size = max([self.size, *sizes])
        return result


@every_loss
def test_step_has_no_host_read_and_no_square_tensor(name):
    n_classes = 1500
    loss = make_loss(name, torch.arange(n_classes))
    if not (isinstance(loss, PointwiseLoss) or "oko" in name):
        loss.ignore_index = None  # These losses remove ignored rows, which reads the labels.
    z, y = torch.randn(12, n_classes, requires_grad=True), get_labels(loss)
    call_loss(loss, z, y)
    with LargestResult() as largest:
        call_loss(loss, z, y).backward()
    assert 0 < largest.size < n_classes**2 / 2


@every_loss
def test_loss_is_invariant_to_class_order(name):
    options = {"gamma": 1} if "equalization" in name else {}
    options |= {"strength": 0} if name == "oko_aux" else {}
    order, z, values = torch.tensor([4, 2, 5, 0, 1, 3]), torch.randn(12, K), []
    for columns in (torch.arange(K), order):
        torch.manual_seed(0)
        loss = make_loss(name, COUNTS[columns], **options)
        y = columns.argsort()[get_labels(loss)]
        needed = {"features": z, "views": torch.stack([z, -z]), "classifier_weight": z[columns]}
        values.append(loss(z[:, columns], y, **needed))
    assert_close(*values)


@every_loss
def test_defaults_learn_every_class_from_scratch(name):
    counts = torch.tensor([12, 60, 24])
    y = torch.arange(3).repeat_interleave(counts)
    x = 4 * torch.eye(4)[y] + 0.3 * torch.randn(len(y), 4)
    loss = make_loss(name, counts)
    sampler_name, options = loss.sampler or ("instance_balanced", {})
    sampler = make_sampler(sampler_name, y, 32, **options)
    weight = (0.01 * torch.randn(3, 4)).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for epoch in range(24 // len(sampler)):
        sampler.set_epoch(epoch)
        for rows in sampler.batches():
            optimizer.zero_grad()
            features = x[rows]
            needed = {
                "features": features,
                "views": torch.stack([features, features]),
                "classifier_weight": weight,
            }
            loss(features @ weight.T, y[rows], **needed).backward()
            optimizer.step()
    assert ((x @ weight.T).argmax(1) == y).all()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cross_entropy", {}),
        ("inverse_sqrt_frequency", {}),
        ("logit_adjusted", {"tau": 0.7}),
        ("ib_oko_mb", {}),
        ("ib_oko_mb", {"k": 2, "tau": 0.5}),
    ],
)
def test_logit_prior_is_what_a_bias_only_model_learns(name, options):
    counts = torch.tensor([20, 4, 8, 2])
    loss, y = make_loss(name, counts, **options), torch.arange(4).repeat_interleave(counts)
    bias = torch.zeros(4, requires_grad=True)
    for _ in range(100):
        (gradient,) = torch.autograd.grad(loss(bias.expand(len(y), 4), y), bias)
        bias.data -= 4 * gradient / loss.set_size**2
    assert_close(bias.softmax(0), loss.logit_prior.float(), atol=0.005, rtol=0)


@pytest.mark.parametrize("name", ["oko_hard", "balanced_softmax", "inverse_frequency"])
def test_balancing_losses_reflect_a_uniform_prior(name):
    assert make_loss(name, COUNTS).logit_prior.tolist() == pytest.approx([1 / K] * K, abs=1e-6)


def test_unknown_prior_is_none():
    assert all(make_loss(n, COUNTS).logit_prior is None for n in ("ldam", "cdt", "seesaw", "gml"))


@pytest.mark.parametrize(
    "name", [n for n in loss_names() if hasattr(make_loss(n, [1, 1]), "per_row")]
)
def test_per_row_values_have_finite_second_derivatives(name):
    z = (10 * torch.randn(12, K)).requires_grad_()
    scales = torch.ones(12, requires_grad=True)
    rows = make_loss(name, COUNTS).per_row(z, Y)
    (gradient,) = torch.autograd.grad(rows @ scales, z, create_graph=True)
    gradient.square().sum().backward()
    assert scales.grad.isfinite().all()
    assert scales.grad.any()


def test_needs_are_declared():
    assert make_loss("ldam", COUNTS).needs == {"cosine_head"}
    assert isinstance(make_loss("ldam", COUNTS), PointwiseLoss)
    with pytest.raises(TypeError, match="features="):
        make_loss("elm", COUNTS)(torch.zeros(12, K), Y)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ib_oko_bm", {}, "ib_oko_mb"),
        ("focal", {"gama": 1}, "gamma"),
        ("focal", {"form": "tanh"}, "sigmoid"),
        ("focal", {"weights": "inverse_freq"}, "inverse_frequency"),
        ("focal", {"weights": [1, 2]}, "6 finite numbers"),
        ("focal", {"weights": [-1] * K}, "0 or more"),
        ("focal", {"weights": {"cat": 1.0}}, "keys of weights"),
        ("focal", {"offsets": {0: 1.0}}, "6 finite numbers"),
        ("focal", {"margin": "wide"}, "6 finite numbers"),
        ("effective_number", {"beta": 1}, "beta must be"),
        ("ib_oko", {"k": -1}, "k must be"),
        ("ib_oko_mb", {"bank_dtype": "int8"}, "bank_dtype must be"),
        ("oko_hard", {"k": K}, "number of classes"),
        ("oko_soft", {"k": 0}, "oko_pair"),
    ],
)
def test_invalid_options_name_the_fix(name, options, message):
    with pytest.raises(ValueError, match=message):
        make_loss(name, COUNTS, **options)


def test_invalid_batches_name_the_cause():
    loss = make_loss("focal", COUNTS)
    with pytest.raises(ValueError, match="6 class counts"):
        loss(torch.zeros(12, 5), Y)
    with pytest.raises(ValueError, match="integer class indices"):
        loss(torch.zeros(12, K), Y.float())
