import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from svckit.metrics import balanced_accuracy
from svckit_train import (
    augment,
    make_model,
    make_recipe,
    train,
)
from svckit_train.stages import Hook


def make_clusters(counts, seed):
    centers = torch.randn(len(counts), 24, generator=torch.Generator().manual_seed(0))
    y = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(y), 24, generator=torch.Generator().manual_seed(seed))
    return centers[y] + noise, y


def test_explicit_optimizer_overrides_the_recipe():
    data = make_clusters([9, 9], 1)
    options = {"epochs": 1, "schedule": "constant", "warmup": 0}
    runs = [train(nn.Linear(24, 2), data, optimizer=o, **options) for o in (None, "sgd")]
    assert [run.history[0]["lr"] for run in runs] == [0.02, 0.1]


def test_blend_improves_rare_classes_and_preserves_frequent_ones():
    counts = [2000, 300] + [2] * 20
    data, (x, y) = make_clusters(counts, 1), make_clusters([50] * 22, 2)
    torch.manual_seed(0)
    plain = train(nn.Linear(24, 22), data, "cross_entropy", epochs=10, lr=0.02)
    blended = train(copy.deepcopy(plain.model), data, "pretrained + prototype_blend")
    before, after = (
        balanced_accuracy(run.predict((x, y))[0] - np.log(counts), y) for run in (plain, blended)
    )
    assert after > before + 0.02
    distances = (blended.model.weight - plain.model.weight).norm(dim=1)
    assert distances[0] < 0.5 * distances[2:].mean()


def test_zero_share_keeps_the_weights():
    layer = nn.Linear(24, 3)
    before = copy.deepcopy(layer.state_dict())
    train(layer, make_clusters([30, 3, 0], 1), "pretrained + prototype_blend(share=0)")
    assert_close(layer.state_dict(), before)


@pytest.mark.parametrize("counts", [[1, 1, 1], [5, 0, 1]])
def test_classes_of_one_row_or_none_stay_finite(counts):
    data = make_clusters(counts, 1)
    logits = train(nn.Linear(24, 3, bias=False), data, epochs=2).predict(data)[0]
    assert np.abs(logits).max() < 100


def test_tied_embedding_keeps_its_weights():
    model = nn.Sequential(nn.EmbeddingBag(5, 8), nn.Linear(8, 5))
    model[1].weight = model[0].weight
    before, y = model[0].weight.clone(), torch.arange(30) % 5
    train(model, (y[:, None], y), "pretrained + prototype_blend")
    assert_close(model[0].weight, before)
    assert not torch.allclose(model[1].weight, before)


@pytest.mark.parametrize("last", [nn.LogSoftmax(1), nn.BatchNorm1d(3)])
def test_default_skips_an_unsupported_blend_that_the_name_rejects(last):
    data, model = make_clusters([30, 20, 10], 1), nn.Sequential(nn.Linear(24, 3), last)
    logits, y = train(model, data, epochs=30).predict(data)
    assert balanced_accuracy(logits, y) > 0.9
    with pytest.raises(ValueError, match="straight from"):
        train(model, data, "prototype_blend")


def make_images(channel_count=3):
    torch.manual_seed(0)
    return torch.rand(9, channel_count, 16, 16), torch.tensor([0] * 6 + [1] * 2 + [2])


def describe_default(model, data, recipe="default", **options):
    """Return the first stage's loss class, prior exponent, augmentation and weight decay."""

    class Interrupt(Hook):
        def before_epoch(self, training):
            raise KeyboardInterrupt(training)

    first, *others = make_recipe(recipe).stages()
    with pytest.raises(KeyboardInterrupt) as interrupt:
        train(
            model, data, [make_recipe(first, hooks=[*first.hooks, Interrupt]), *others], **options
        )
    (training,) = interrupt.value.args
    loss, weight_decay = training.loss, training.optimization.weight_decay
    return type(loss).__name__, loss.tau, training.augment, weight_decay


@pytest.mark.parametrize(
    ("recipe", "options", "expected"),
    [
        ("default", {}, ("CrossEntropy", 1, augment.crop_flip, None)),
        ("default", {"epochs": 60}, ("ProbabilisticContrastive", 1, augment.autoaugment, 0.15)),
        ("default", {"epochs": 60, "augment": None}, ("CrossEntropy", 1, None, 0.15)),
        (
            "default + focal",
            {"epochs": 60, "weight_decay": 1},
            ("Focal", 0, augment.autoaugment, 1),
        ),
        ("focal + default", {}, ("Focal", 0, augment.crop_flip, None)),
        ("default + class_balanced", {}, ("CrossEntropy", 0, augment.crop_flip, None)),
        ("default + deferred_reweighting", {}, ("CrossEntropy", 0, augment.crop_flip, None)),
        ("default + crt", {}, ("CrossEntropy", 0, augment.crop_flip, None)),
        ("default + sade", {}, ("CrossEntropy", 0, augment.crop_flip, None)),
        ("default(adaptive=False)", {"epochs": 60}, ("CrossEntropy", 0, None, None)),
    ],
)
def test_default_adapts_to_images_unless_overridden(recipe, options, expected):
    model = make_model("small_cnn", 3, width=2)
    assert describe_default(model, make_images(), recipe, **options) == expected


def test_default_drops_tokens_only_for_a_bag_of_tokens():
    data = torch.randint(1, 9, (20, 400)), torch.arange(20) % 2
    policy = describe_default(make_model("bag_of_tokens", 2, (400,), n_tokens=9), data)[2]
    dropped = policy(data[0])
    assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert torch.equal(dropped[dropped > 0], data[0][dropped > 0])
    unchanged = ("CrossEntropy", 0, None, None)
    assert describe_default(make_model("mlp", 2, (400,)), data, epochs=100) == unchanged


@pytest.mark.slow
@pytest.mark.parametrize("channel_count", [1, 3])
def test_long_image_run_learns_and_resumes_exactly(channel_count, tmp_path):
    def train_images(**options):
        torch.manual_seed(0)
        model = make_model("small_cnn", 3, x.shape[1:], width=4)
        return train(model, (x, y), epochs=60, **options)

    def interrupt(record):
        if record["epoch"] == 3:
            raise KeyboardInterrupt

    x, y = make_images(channel_count)
    x = (
        x * 0.2
        + 0.8
        * torch.stack(
            [
                torch.zeros(16, 16),
                torch.arange(16).expand(16, 16) % 2,
                torch.arange(16).expand(16, 16).T % 2,
            ]
        )[y, None]
    )
    with pytest.raises(KeyboardInterrupt):
        train_images(out=tmp_path, callback=interrupt)
    resumed, expected = train_images(out=tmp_path, resume=True), train_images()
    assert_close(resumed.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    assert resumed.predict((x, y))[0].argmax(1).tolist() == y.tolist()
    np.testing.assert_allclose(resumed.logit_prior, 1 / 3, rtol=1e-5)
