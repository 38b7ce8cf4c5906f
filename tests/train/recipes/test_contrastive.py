import pytest
import torch

from svckit_train import augment, make_model, make_recipe, train
from svckit_train.recipes import (
    geometry,
)


def test_bcl_contrasts_two_views_besides_the_classified_one(make_blobs, make_net):
    views = []
    recipe = "balanced_contrastive(n_features=16)"
    train(make_net(), make_blobs(), recipe, epochs=1, augment=lambda x: views.append(x) or x)
    assert len(views) == 3


@pytest.mark.parametrize("name", ["proco", "balanced_contrastive"])
def test_color_images_get_the_published_views_in_one_pass(name, monkeypatch):
    simclr_sizes, pass_sizes = [], []
    monkeypatch.setattr(augment, "simclr", lambda x: simclr_sizes.append(len(x)) or x)
    model, data = (
        make_model("small_cnn", 3, width=2),
        (torch.rand(6, 3, 16, 16), torch.arange(6) % 3),
    )
    model.register_forward_pre_hook(lambda module, x: pass_sizes.append(len(x[0])))
    train(model, data, f"{name}(n_features=8)", epochs=1)
    assert simclr_sizes == [12]
    assert 18 in pass_sizes


@pytest.mark.parametrize("recipe", ["proco + fcc", "fcc + proco"])
def test_another_objective_takes_precedence(recipe):
    assert make_recipe(recipe).stages()[0].objective.func is geometry.FCCObjective
