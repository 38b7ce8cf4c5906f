import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from svckit_train import make_model, train
from svckit_train.recipes import (
    mixing,
)
from tests.train.recipes.helpers import build_stage, compute_flat_gradient, make_smooth_net


@pytest.mark.parametrize("shape", [(2, 40), (2, 3, 40), (2, 3, 12, 20), (2, 1, 8, 8, 8)])
def test_pasted_fraction_is_exact_and_at_most_the_requested_one(shape):
    torch.manual_seed(0)
    fractions = []
    for _ in range(30):
        mixed, fraction = mixing.paste_box(torch.zeros(shape), torch.ones(shape), torch.tensor(0.3))
        assert_close(mixed.mean(), fraction)
        fractions.append(fraction)
    assert 0.15 < np.mean(fractions) < 0.3


@pytest.mark.parametrize(("progress", "is_mixed"), [(0.0, False), (0.5, True), (0.99, False)])
def test_cmo_weights_both_labels_by_area(progress, is_mixed):
    x, y = torch.arange(2.0)[:, None].expand(2, 64).clone(), torch.arange(2)
    training, batch = build_stage(nn.Linear(64, 2), (x, y), "cmo(probability=1)")
    training.objective.set_progress(progress)
    inputs = []
    training.model.register_forward_pre_hook(lambda module, args: inputs.append(args[0]))
    torch.manual_seed(0)
    value, fraction = training.objective(batch), inputs[0].mean()
    assert (fraction > 0) == is_mixed
    targets = torch.stack([1 - fraction, fraction])[None]
    assert_close(value, F.cross_entropy(training.model(inputs[0]), targets))


@pytest.mark.parametrize(("recipe", "rare_fraction"), [("cmo", 0.5), ("glmc", 0.1)])
def test_partner_rows_follow_the_published_distribution(make_blobs, recipe, rare_fraction):
    training, _ = build_stage(nn.Linear(6, 2), make_blobs((900, 100)), recipe)
    first, partners = torch.cat([rows.view(2, -1) for rows in training.sampler.batches()], 1)
    assert len(first.unique()) == 1000
    assert training.labels[partners].mean() == pytest.approx(rare_fraction, abs=0.05)


def test_glmc_matches_its_formula(make_blobs):
    training, batch = build_stage(make_smooth_net(), make_blobs((2, 5, 0, 2, 1)), "glmc")
    objective, model = training.objective, training.model
    objective.set_progress(0.5)
    torch.manual_seed(0)
    fraction, (first, second) = torch.rand(()), batch.x.chunk(2)
    views = first.lerp(second, fraction), mixing.paste_box(first, second, fraction)[0]
    targets = torch.lerp(*F.one_hot(batch.y, 5).float().chunk(2), fraction)
    weights = torch.tensor([2, 5, 1, 2, 1.0]) ** -1.2
    weights /= weights[[0, 1, 3, 4]].mean()
    features, expected = [model[:2](view) for view in views], 0
    for own, other in (features, features[::-1]):
        expected += 0.75 * F.cross_entropy(objective.auxiliary_head(own), targets)
        expected += 0.25 * F.cross_entropy(model[2](own), targets, weights)
        predictions = objective.predictor(objective.projection(own))
        expected -= (
            4 * F.cosine_similarity(predictions, objective.projection(other).detach()).mean()
        )
    torch.manual_seed(0)
    actual = objective(batch)
    assert_close(actual, expected)
    assert_close(compute_flat_gradient(actual, model), compute_flat_gradient(expected, model))


def test_token_ids_can_be_pasted_but_not_interpolated():
    data = torch.randint(9, (20, 6)), torch.arange(20) % 2
    train(make_model("bag_of_tokens", 2, (6,), n_tokens=9), data, "cmo", epochs=1)
    with pytest.raises(ValueError, match="floating-point tensor"):
        train(make_model("bag_of_tokens", 2, (6,), n_tokens=9), data, "glmc", epochs=1)
