import warnings

import numpy as np
import pytest
import torch
from torch import nn

from svckit import load_logits
from svckit_train import train
from svckit_train.priors import PriorCorrectionWarning


@pytest.mark.parametrize("power", [1, 0.4, 0, -0.5])
def test_measured_prior_matches_the_prior_in_bayes_logits(power):
    counts = np.array([600, 12_000, 2400, 300])
    y, means = np.repeat(np.arange(4), counts), 1.5 * np.eye(4)
    x = means[y] + np.random.default_rng(0).normal(size=(len(y), 4))
    model = nn.Linear(4, 4)
    model.load_state_dict(
        {"weight": torch.tensor(means), "bias": torch.tensor(power * np.log(counts))}
    )
    run = train(model, (x, y), "pretrained", batch_size=4096)
    np.testing.assert_allclose(run.logit_prior, counts**power / (counts**power).sum(), rtol=0.15)


def test_prior_of_an_undeclared_correction_is_exported(tmp_path):
    counts = torch.tensor([40, 800, 160])
    data = torch.zeros(1000, 1), torch.arange(3).repeat_interleave(counts)
    loss = nn.CrossEntropyLoss(weight=1 / counts)
    run = train(nn.Linear(1, 3), data, loss, epochs=60, batch_size=1000, lr=0.1)
    saved = load_logits(run.export(data, tmp_path / "z.npz"))
    np.testing.assert_allclose(saved.logit_prior, 1 / 3, atol=0.03)


def get_warnings(make_blobs, make_net, recipe):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(make_net(), make_blobs(), recipe, epochs=1)
    return [
        str(warning.message) for warning in caught if warning.category is PriorCorrectionWarning
    ]


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        ("class_balanced + inverse_frequency", "sampling and class weights"),
        ("deferred_resampling + deferred_reweighting", "sampling and class weights"),
        ("batch_balancing + balanced_softmax", "sampling and logit adjustment"),
        ("oko_hard(tau=1)", "sampling and logit adjustment"),
        ("a_softmax(tau=1) + random_oversample", "sampling and logit adjustment"),
        ("cdt + weight_balancing", "equal norm"),
        ("ldam + crt + lade", "followed by crt; balanced sampling"),
    ],
)
def test_double_correction_warns_once(make_blobs, make_net, recipe, reason):
    (message,) = get_warnings(make_blobs, make_net, recipe)
    assert reason in message


@pytest.mark.parametrize(
    "recipe",
    [
        "ldam + deferred_reweighting + sam",
        "logit_adjusted + deferred_reweighting",
        "square_root + logit_adjusted(tau=0.4)",
        "balanced_softmax + crt",
        "am_softmax + crt",
        "reversed",
    ],
)
def test_complementary_corrections_do_not_warn(make_blobs, make_net, recipe):
    assert not get_warnings(make_blobs, make_net, recipe)
