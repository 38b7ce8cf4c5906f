import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from svckit.validation import ParameterError
from svckit_train import Stage, make_loss, make_recipe, train
from svckit_train.heads import find_classifier
from svckit_train.stages import Hook, Objective
from tests.train.recipes.helpers import add_noise

OPTIONS = {"epochs": 4, "batch_size": 32}

pytestmark = pytest.mark.filterwarnings("ignore:This recipe corrects")


def train_weights(make_net, data, recipe, **options):
    return train(make_net(), data, recipe, **OPTIONS | options).model.state_dict()


def test_strings_objects_and_lists_are_equivalent():
    text = make_recipe("ib_oko_mb(k=2, odd='hardest')+sam")
    assert text == make_recipe("ib_oko_mb", odd="hardest", k=2) + "sam"
    assert text == make_recipe(["ib_oko_mb(k=2, odd='hardest')", "sam"]) == make_recipe(repr(text))


def test_choices_fill_separate_fields_in_any_order():
    first, second = make_recipe("deferred_reweighting + square_root + ldam + crt + focal").stages()
    assert (first.loss, first.sampler, first.loss_options["weights_from"]) == (
        "ldam",
        "square_root",
        0.8,
    )
    assert (second.loss, second.sampler, second.loss_options) == ("focal", "class_balanced", {})


@pytest.mark.parametrize(
    ("recipe", "equivalent"),
    [
        ("ib_oko_mb + sam(rho=0)", "ib_oko_mb"),
        ("seesaw + sam(rho=0)", "seesaw"),
        ("deferred_reweighting(start=1)", "cross_entropy"),
        ("deferred_reweighting(start=0)", "effective_number"),
        ("batch_balancing", "class_balanced"),
        (nn.CrossEntropyLoss(), "cross_entropy"),
        (make_loss("focal", [12, 60, 0, 23, 1]), "focal"),
    ],
)
def test_equivalent_recipes_give_the_same_weights(make_blobs, make_net, recipe, equivalent):
    first, second = (
        train_weights(make_net, make_blobs(), r, optimizer="sgd") for r in (recipe, equivalent)
    )
    assert_close(first, second)


@pytest.mark.parametrize(
    ("recipe", "power"),
    [
        ("cross_entropy", 1),
        ("balanced_softmax", 0),
        ("class_balanced", 0),
        ("square_root", 0.5),
        ("progressively_balanced", 0),
        ("oko_hard", 0),
        ("ib_oko + class_balanced", 0),
        ("balanced_softmax + class_balanced", -1),
        ("ldam + crt", 0),
        ([nn.CrossEntropyLoss(), "class_balanced"], 0),
    ],
)
def test_logit_prior_follows_loss_and_sampler(make_blobs, make_net, recipe, power):
    counts = np.array([4, 40, 9, 20, 2.0])
    run = train(make_net(), make_blobs(counts.astype(int)), recipe, epochs=2)
    np.testing.assert_allclose(run.logit_prior, counts**power / (counts**power).sum(), rtol=1e-4)


def test_logit_prior_is_what_a_bias_only_model_learns():
    labels = np.repeat([0, 1, 2], [800, 160, 40])
    data = np.zeros((1000, 1), "float32"), labels
    recipe = "logit_adjusted(tau=0.25) + square_root"
    run = train(nn.Linear(1, 3), data, recipe, epochs=20, batch_size=250, lr=0.1)
    np.testing.assert_allclose(run.model.bias.detach().softmax(0), run.logit_prior, atol=0.03)


def test_custom_objective_and_hook_compose_with_recipes(make_blobs, make_net):
    class TwoViews(Objective):
        def __init__(self, training):
            super().__init__(training)
            self.gain = nn.Parameter(torch.ones(()))

        def forward(self, batch):
            logits = self.network(self.view(batch.x)) + self.network(self.view(batch.x))
            return self.loss(self.gain * logits, batch.y)

    class MaxNorm(Hook):
        def after_step(self, training):
            training.model[-1].weight.data.renorm_(2, 0, 0.1)

        def after_epoch(self, training):
            return {"gain": training.objective.gain.item()}

    stage = Stage(objective=TwoViews, hooks=[MaxNorm], optimization={"lr": 0.1})
    run = train(make_net(), make_blobs(), [stage, "focal", "sam"], augment=torch.neg, **OPTIONS)
    assert run.model[-1].weight.norm(dim=1).max() <= 0.1 + 1e-6
    assert run.history[-1]["gain"] > 1


def test_unsupported_need_is_rejected(make_blobs, make_net):
    loss = nn.CrossEntropyLoss()
    loss.needs = frozenset({"depth_maps"})
    with pytest.raises(ValueError, match="needs depth_maps"):
        train(make_net(), make_blobs(), loss)


def test_classifier_is_the_last_layer_to_run():
    class ReversedDeclaration(nn.Module):
        def __init__(self):
            super().__init__()
            self.out, self.first, self.unused = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)

        def forward(self, x):
            return self.out(self.first(x))

    model = ReversedDeclaration()
    assert find_classifier(model, torch.ones(2, 3)) is model.out
    assert model.training
    with pytest.raises(ValueError, match=r"ends in an nn\.Linear"):
        find_classifier(nn.Flatten(), torch.ones(2, 3))


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("focal + ldam", "one loss"),
        ("a_softmax + focal", "'a_softmax' and 'focal' each"),
        (
            "ride + sam + har",
            "one objective, but 'ride' and 'har' each give it one. Remove one of them.$",
        ),
        ("sam(radius=1)", "options are: rho"),
        ("square_root(powr=1)", "Did you mean 'power'"),
        ("ib_oko(odd=hardest)", "text in quotes"),
        ("focal(gamma=len('a'))", "Cannot read"),
        ("ib-oko", "Cannot read"),
        ("sdclr(prune=1)", "prune must be"),
        ("gml(ensemble=True)", "two positive temperatures"),
        ("supcon", "needs `augment`"),
        ("sdclr", "needs `augment`"),
        ("crt + supcon", "needs `augment`"),
        ("oko_hard + class_balanced", "cannot take 'class_balanced'"),
        ("oko_hard + bbn", "batches of its own"),
        ("oko_hard + cmo", "batches of its own"),
        ("bbn + deferred_resampling", "batches of its own"),
        ("har + ib_oko_mb", "har needs the second derivative.*'ib_oko_mb'"),
        ("ib_oko + meta_weight_net", "meta_weight_net needs one loss value per row.*'ib_oko'"),
        ("lade + prototype_noise_detection", "one loss value per row"),
        ("ldam + fcc", "cancels"),
        ("ldam + bbn", "cancels"),
        ("wcdas + ldam", "head of its own"),
        ("lws + am_softmax", "head of its own"),
        ("wcdas + sade", "heads of their own"),
        ("ride(routing=1) + crt", "Routing must be the last"),
        ("sade(branch='layer9')", "Unknown branch"),
        ("elm + sade", "needs features"),
    ],
)
def test_invalid_recipes_are_rejected_before_training(train_tiny, recipe, message):
    with pytest.raises(ValueError, match=message):
        train_tiny(recipe, callback=pytest.fail)


@pytest.mark.parametrize("stage", ["crt(cache=True)", "smote"])
def test_views_of_cached_features_are_rejected_before_training(train_tiny, stage):
    with pytest.raises(ValueError, match="cached features"):
        train_tiny(f"{stage} + supcon", augment=add_noise, callback=pytest.fail)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sam", {"rho": "0.1"}),
        ("crt", {"length": None}),
        ("crt", {"cache": "no"}),
        ("ride", {"n_experts": 2.5}),
        ("focal", {"gamma": "2"}),
        ("focal", {"tau": math.nan}),
        ("cdt", {"tau": [1]}),
        ("ib_oko_mb", {"k": 1.5}),
        ("a_softmax", {"tau": "1"}),
        ("proco", {"strength": None}),
        ("square_root", {"drop_last": 3}),
        ("deferred_resampling", {"sampler": 1}),
    ],
)
def test_option_of_the_wrong_type_is_named(train_tiny, name, options):
    with pytest.raises(ParameterError) as error:
        train_tiny(make_recipe(name, **options), augment=add_noise, callback=pytest.fail)
    assert error.value.parameter in options


def test_numpy_scalars_are_valid_options(train_tiny):
    train_tiny(make_recipe("ib_oko", k=np.int64(2), tau=np.float32(1), across_ranks=np.True_))
