"""Properties of all recipes, on data with an empty class and with counts in no order."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from svckit_train import recipe_names, train
from tests.train.recipes import every_recipe
from tests.train.recipes.every_recipe import COUNTS, NAMES, make_data, make_network, train_recipe
from tests.train.recipes.helpers import add_noise

pytestmark = pytest.mark.filterwarnings("error:This recipe corrects")
MULTI_PASS_NAMES = [
    "learning_to_reweight", "meta_weight_net", "har", "sdclr", "prototype_rebalanced_ssl",
    "prototype_noise_detection", "unequal_training", "glmc", "proco",
]  # fmt: skip


def interrupt(record):
    raise KeyboardInterrupt


@pytest.mark.parametrize("name", NAMES)
def test_bfloat16_run_trains_and_has_finite_logits_and_a_prior(name, tmp_path):
    run = train_recipe(name, tmp_path, precision="bfloat16")
    assert torch.equal(run.model[0].weight, make_network()[0].weight) == (name == "pretrained")
    assert np.isfinite(run.predict(make_data())[0]).all()
    assert run.train_counts.tolist() == COUNTS
    assert run.logit_prior.min() > 0
    assert run.logit_prior.sum() == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_resuming_after_every_epoch_gives_the_same_weights(name, tmp_path):
    expected, options = train_recipe(name, tmp_path), {"out": tmp_path / "run", "resume": True}
    for _ in expected.history:
        with pytest.raises(KeyboardInterrupt):
            train_recipe(name, tmp_path, callback=interrupt, **options)
    resumed = train_recipe(name, tmp_path, **options)
    assert_close(resumed.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    np.testing.assert_array_equal(resumed.logit_prior, expected.logit_prior)


@pytest.mark.parametrize(
    "name", [*MULTI_PASS_NAMES, "meta_weight_net + sam", "balanced_contrastive"]
)
def test_mixed_precision_run_resumes_from_other_initial_weights(name, tmp_path):
    def interrupt_before_last_epoch(record):
        if record["epoch"] == len(expected.history) - 1:
            raise KeyboardInterrupt

    expected = train_recipe(name, tmp_path, precision="bfloat16")
    options = {"precision": "bfloat16", "out": tmp_path, "resume": True}
    with pytest.raises(KeyboardInterrupt):
        train_recipe(name, tmp_path, callback=interrupt_before_last_epoch, **options)
    resumed = train_recipe(name, tmp_path, model_seed=1, **options)
    assert_close(resumed.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", MULTI_PASS_NAMES)
def test_linear_model_trains_on_one_row_per_class(make_blobs, name):
    run = train(nn.Linear(6, 5), make_blobs((1, 1, 0, 1, 0)), name, epochs=2, augment=add_noise)
    assert np.isfinite(run.predict(make_blobs())[0]).all()


@pytest.mark.slow
def test_two_ranks_agree_or_reject_the_recipe(run_two_ranks, tmp_path):
    run_two_ranks(every_recipe.__file__, tmp_path)
    by_rank = [torch.load(tmp_path / f"rank{rank}.pt", weights_only=True) for rank in range(2)]
    for name in NAMES:
        first, second = (results[name] for results in by_rank)
        if isinstance(first, str):
            assert first == second
            assert "runs on one process only" in first, name
        else:
            assert_close(first, second, rtol=0, atol=0, msg=name)


def test_manual_lists_every_recipe():
    page = (Path(__file__).parents[3] / "docs" / "recipes.md").read_text(encoding="utf-8")
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)))
    assert set(recipe_names()) <= set(listed)
