import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestCentroid
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from svckit import load_logits
from svckit_train import (
    load_features,
    make_recipe,
    train,
)
from svckit_train.heads import CosineHead
from svckit_train.recipes import decoupling
from svckit_train.stages import Hook

SECOND_STAGES = ["crt", "lws", "ncm", "disalign", "gml", "weight_balancing", "smote"]
OPTIONS = {"epochs": 4, "batch_size": 32}

pytestmark = pytest.mark.filterwarnings("ignore:This recipe corrects")


@pytest.mark.parametrize("name", [*SECOND_STAGES, "gml(ensemble=(1, 2))"])
def test_second_stages_freeze_the_backbone_and_accept_saved_weights_or_features(
    train_tiny, make_blobs, tmp_path, name
):
    first, two_stage = train_tiny("cross_entropy", out=tmp_path), train_tiny(name)
    assert_close(two_stage.model[:4].state_dict(), first.model[:4].state_dict(), rtol=0, atol=0)
    logits = two_stage.predict(make_blobs())[0]
    assert not np.allclose(logits, first.predict(make_blobs())[0], atol=1e-3)
    from_directory = train_tiny(make_recipe("from_run", folder=tmp_path) + name)
    np.testing.assert_array_equal(from_directory.predict(make_blobs())[0], logits)
    head, features = load_features(
        first.export(make_blobs(), tmp_path / "train.npz", features=True)
    )
    saved = train_tiny(f"pretrained + {name}", head, features)
    np.testing.assert_allclose(saved.predict(features)[0], logits, atol=1e-3)


@pytest.mark.parametrize("name", ["crt", "lws", "disalign", "gml", "weight_balancing"])
def test_cached_features_give_the_same_logits(train_tiny, make_blobs, name):
    assert_close(*(train_tiny(r).predict(make_blobs())[0] for r in (name, f"{name}(cache=True)")))


@pytest.mark.parametrize(
    "name", ["lws", "ncm", "a_softmax", "bbn", "sade + crt", "focal + ride + lws"]
)
def test_exported_features_reproduce_the_logits(train_tiny, make_blobs, tmp_path, name):
    saved = load_logits(train_tiny(name).export(make_blobs(), tmp_path / "z.npz", features=True))
    np.testing.assert_allclose(
        saved.features @ saved.weight.T + saved.bias, saved.logits, atol=1e-3
    )


@pytest.mark.parametrize("make", [decoupling.ClassScales, decoupling.GatedAlignment])
def test_adjustments_start_as_the_identity(batch, make):
    linear = nn.Linear(6, 5)
    assert_close(make(linear)(linear(batch[0]), batch[0]), linear(batch[0]))


@pytest.mark.parametrize("name", ["lws", "disalign"])
def test_adjustments_freeze_the_classifier(train_tiny, name):
    assert_close(
        train_tiny(name).model[-1].classifier.state_dict(),
        train_tiny("focal(gamma=0)").model[-1].state_dict(),
    )


def test_disalign_without_rho_is_unweighted(train_tiny):
    assert_close(train_tiny("disalign(rho=0)").logit_prior, train_tiny("cross_entropy").logit_prior)


def test_ncm_is_the_nearest_centroid_of_centered_unit_features(train_tiny, make_blobs):
    (x, y), new = make_blobs(), 2 * np.random.default_rng(1).normal(size=(200, 6)).astype("float32")
    unit, new_unit = (F.normalize(torch.from_numpy(a - x.mean(0))).numpy() for a in (x, new))
    logits = train_tiny("pretrained + ncm", nn.Linear(6, 5)).model(torch.from_numpy(new))
    np.testing.assert_array_equal(
        logits.argmax(1), NearestCentroid().fit(unit, y).predict(new_unit)
    )


def test_max_norm_bounds_the_rows_and_is_idempotent(train_tiny):
    before = train_tiny("cross_entropy").model[-1].weight.norm(dim=1)
    radius = before.min() + 0.1 * (before.max() - before.min())

    class ProjectAgain(Hook):
        def after_step(self, training):
            capped = training.model[-1].weight.clone()
            training.hooks[0].after_step(training)
            assert_close(training.model[-1].weight, capped)

    first, second = make_recipe("weight_balancing").stages()
    run = train_tiny([first, make_recipe(second, hooks=[*second.hooks, ProjectAgain])])
    assert_close(run.model[-1].weight.norm(dim=1).max(), radius)


@pytest.mark.parametrize("name", SECOND_STAGES)
def test_missing_linear_layer_is_reported_before_the_first_stage(train_tiny, name):
    model = nn.Sequential(nn.Unflatten(1, (6, 1)), nn.Conv1d(6, 5, 1), nn.Flatten())
    with pytest.raises(ValueError, match=r"ends in an nn\.Linear"):
        train_tiny(name, model, callback=pytest.fail)


def train_weights(make_net, data, recipe, **options):
    return train(make_net(), data, recipe, **OPTIONS | options).model.state_dict()


def test_second_stage_keeps_a_cosine_head(make_blobs, make_net, tmp_path):
    first = train_weights(make_net, make_blobs(), "ldam", out=tmp_path)
    run = train(make_net(), make_blobs(), "ldam + crt", **OPTIONS)
    two_stage = run.model.state_dict()
    assert [name for name in two_stage if not torch.equal(two_stage[name], first[name])] == [
        "4.weight"
    ]
    assert isinstance(run.model[-1], CosineHead)
    assert all(parameter.requires_grad for parameter in run.model.parameters())
    assert [record["stage"] for record in run.history] == ["train"] * 4 + ["crt"]

    first_stage = "ldam" + make_recipe("from_run", folder=tmp_path)
    assert_close(
        train_weights(make_net, make_blobs(), first_stage + "crt"), two_stage, rtol=0, atol=0
    )
    assert_close(train_weights(make_net, make_blobs(), first_stage + "crt(cache=True)"), two_stage)
    with pytest.raises(ValueError, match="name it first"):
        train(make_net(), make_blobs(), make_recipe("from_run", folder=tmp_path) + "crt")


def test_run_rate_applies_if_only_the_second_stage_trains(make_blobs):
    run = train(nn.Linear(6, 5), make_blobs(), "pretrained + crt(length=1)", epochs=20, lr=0.1)
    logits, labels = run.predict(make_blobs())
    assert (logits.argmax(1) == labels).mean() > 0.9


def test_weights_trained_on_other_rows_need_transfer(train_tiny, make_blobs, tmp_path):
    source = train_tiny("cross_entropy", out=tmp_path)
    with pytest.raises(ValueError, match="trained on other rows"):
        train_tiny(make_recipe("from_run", folder=tmp_path), data=make_blobs(seed=1))
    run = train_tiny(
        make_recipe("from_run", folder=tmp_path, transfer=True), data=make_blobs(seed=1)
    )
    assert_close(run.model.state_dict(), source.model.state_dict())
