import copy
import json

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GridSearchCV
from torch import nn

from svckit.heads import EmbeddingClassifier
from svckit_train import Stage, loss_names, make_model, make_recipe, recipe_names, train
from svckit_train._inference import compute_features
from svckit_train.adapters import find_adapters
from svckit_train.data import TextDataset, prepare_dataset
from svckit_train.heads import CosineHead, EmbeddingHead
from svckit_train.recipes.pretrained import resolve_recipe
from tests.train.tiny_models import UserModel, make_texts, save_text_encoder


def compute_balanced_accuracy(run, data):
    logits, labels = run.predict(data)
    return balanced_accuracy_score(labels, (logits - np.log(run.logit_prior)).argmax(1))


def compute_probe_accuracy(model, train_data, test_data):
    train_data, test_data = (prepare_dataset(data, model) for data in (train_data, test_data))
    train_x, test_x = (compute_features(model, data).numpy() for data in (train_data, test_data))
    probe = GridSearchCV(
        LogisticRegression(max_iter=1000), {"alpha": [1e-4, 1e-3, 1e-2, 0.1]}, cv=2
    )
    probe.fit(train_x, train_data.labels)
    logits = probe.predict_log_proba(test_x) - np.log(np.bincount(train_data.labels))
    return balanced_accuracy_score(test_data.labels, logits.argmax(1))


def make_xor_rows(row_count, seed):
    x = np.random.default_rng(seed).normal(size=(row_count, 24)).astype(np.float32)
    return x, (x[:, 0] * x[:, 1] > 0).astype(int)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("default", "lora"),
        ("default + sam", "lora + sam"),
        ("focal + crt", "fine_tune + focal + crt"),
        ("lift + ib_oko_mb", "lift + ib_oko_mb"),
        ("pretrained + crt", "pretrained + crt"),
        ("from_scratch + default", "from_scratch + default"),
        (Stage(), "Stage() + fine_tune"),
    ],
)
def test_recipe_is_resolved_only_for_a_pretrained_model(recipe, expected):
    recipe = make_recipe(recipe)
    assert str(resolve_recipe(recipe, UserModel())) == expected
    assert resolve_recipe(recipe, make_model("mlp", 5, (6,))) == recipe


def test_default_keeps_a_backbone_that_the_user_froze(make_blobs):
    model = UserModel()
    before = copy.deepcopy(model.backbone.requires_grad_(False).state_dict())
    assert train(model, make_blobs()).history == []
    torch.testing.assert_close(model.backbone.state_dict(), before)


def test_frozen_layers_of_a_partly_frozen_backbone_get_no_adapter(make_blobs):
    model = UserModel()
    first, second = model.backbone[0].requires_grad_(False), model.backbone[3]
    before = first.weight.clone(), second.weight.clone()
    train(model, make_blobs(), "lift", device="cpu")
    assert torch.equal(first.weight, before[0])
    assert not torch.equal(second.weight, before[1])


def test_frozen_equals_the_embedding_classifier(make_blobs):
    model, (x, y) = UserModel().eval(), make_blobs()
    with torch.no_grad():
        features = model.backbone(torch.from_numpy(x))
    head = EmbeddingClassifier(range(5)).fit(features, y)
    run = train(model, (x, y), "frozen", device="cpu")
    np.testing.assert_allclose(run.predict((x, y))[0], head.predict_log_proba(features), atol=1e-3)
    np.testing.assert_allclose(run.logit_prior, head.logit_prior_, rtol=1e-5)


def test_default_learns_features_that_the_backbone_lacks():
    model, train_data, test_data = UserModel(2, 24), make_xor_rows(2000, 0), make_xor_rows(1000, 1)
    probe_accuracy = compute_probe_accuracy(model, train_data, test_data)
    run = train(model, train_data)
    assert compute_balanced_accuracy(run, test_data) > probe_accuracy + 0.1
    assert run.model is model
    assert isinstance(model.output, EmbeddingHead)
    assert not find_adapters(model)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert int(model.backbone[1].num_batches_tracked) == 0


def test_adapters_that_increase_the_held_out_loss_are_discarded(make_blobs, caplog):
    caplog.set_level("INFO", "svckit_train")
    model, data = UserModel(), make_blobs((100,) * 5)
    before = copy.deepcopy(model.backbone.state_dict())
    train(model, data, lr=100.0, epochs=2, device="cpu")
    assert "50 held-out rows selected the adapter strength 0" in caplog.messages
    torch.testing.assert_close(model.backbone.state_dict(), before)


def test_fine_tuning_lowers_only_the_default_learning_rate(make_blobs):
    options = {"epochs": 1, "schedule": "constant"}
    default, explicit = (
        train(UserModel(), make_blobs(), "focal", lr=lr, **options) for lr in (None, 0.01)
    )
    assert (default.history[0]["lr"], explicit.history[0]["lr"]) == pytest.approx((1e-4, 0.01))
    assert compute_balanced_accuracy(default, make_blobs()) > 0.7


def test_fine_tuning_keeps_the_batch_statistics(make_blobs):
    model = train(UserModel(), make_blobs(), "fine_tune", epochs=1).model
    assert int(model.backbone[1].num_batches_tracked) == 0


def test_lift_has_the_published_settings(make_blobs):
    run = train(UserModel(), make_blobs(), "lift", schedule="constant")
    assert (len(run.history), run.history[-1]["lr"]) == (10, pytest.approx(0.01))
    assert isinstance(run.model.output, CosineHead)
    assert run.model.output.scale == 25
    assert np.ptp(run.logit_prior) < 1e-6


@pytest.mark.parametrize("recipe", ["frozen", "lift", "lora"])
@pytest.mark.parametrize(
    "other", ["ib_oko_mb", "oko_hard", "ldam", "class_balanced", "crt(length=10)", "sam"]
)
def test_recipes_compose(make_blobs, recipe, other):
    run = train(UserModel(), make_blobs((30, 60, 9, 23, 8)), f"{recipe} + {other}", epochs=2)
    assert compute_balanced_accuracy(run, make_blobs((20,) * 5, seed=1)) > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["frozen", "lift", "lora"])
def test_every_loss_composes(make_blobs, recipe):
    for loss in set(loss_names()) & set(recipe_names()) - {"gml"}:  # gml adds a second stage
        options = {"epochs": 1, "augment": lambda x: x + 0.1 * torch.randn_like(x)}
        run = train(UserModel(), make_blobs((30, 60, 9, 23, 8)), f"{recipe} + {loss}", **options)
        assert compute_balanced_accuracy(run, make_blobs((20,) * 5, seed=1)) > 0.6, loss


@pytest.mark.parametrize("recipe", ["default", "focal", "pretrained + crt(length=60)"])
def test_model_with_an_embedding_head_can_be_trained_again(make_blobs, recipe):
    data = make_blobs((20,) * 5)
    model = train(UserModel(), data, "frozen").model
    assert compute_balanced_accuracy(train(model, data, recipe, epochs=1), data) > 0.7


def test_model_without_a_linear_output_is_fine_tuned(make_blobs):
    model = nn.Sequential(UserModel(), nn.Tanh())
    run = train(model, make_blobs(), epochs=1, schedule="constant")
    assert run.history[0]["lr"] == pytest.approx(1e-4)


def test_interrupted_run_resumes_to_the_same_logits(make_blobs, tmp_path):
    def interrupt(record):
        raise KeyboardInterrupt

    data, options = make_xor_rows(400, 0), {"epochs": 3, "device": "cpu"}
    expected = train(UserModel(2, 24), data, **options).predict(data)[0]
    with pytest.raises(KeyboardInterrupt):
        train(UserModel(2, 24), data, out=tmp_path, callback=interrupt, **options)
    run = train(UserModel(2, 24), data, out=tmp_path, resume=True, **options)
    np.testing.assert_array_equal(run.predict(data)[0], expected)
    assert json.loads((tmp_path / "svckit-run.json").read_text())["settings"]["recipe"] == "lora"


def test_class_names_are_encoded_for_a_class_without_rows(tmp_path):
    names = ["owl", "cod", "ant", "bee", "hen", "koi"]
    texts = [f"{filler} {name} {name}" for name in names for filler in ("a", "the", "wild")]
    labels = np.repeat(names, 3)
    model = make_model(save_text_encoder(tmp_path), len(names))
    run = train(model, TextDataset(texts[:-3], labels[:-3], names), "frozen")
    assert run.train_counts[-1] == 0
    logits = run.predict((texts[-3:], labels[-3:]))[0] - np.log(run.logit_prior)
    assert logits.argmax(1).tolist() == [5, 5, 5]


def test_peft_model_trains_its_own_adapters(tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        save_text_encoder(tmp_path), num_labels=3
    )
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS"))
    query = base.bert.encoder.layer[0].attention.self.query
    before = query.base_layer.weight.clone()
    run = train(model, make_texts(), epochs=2, device="cpu")
    assert torch.equal(query.base_layer.weight, before)
    assert query.lora_B["default"].weight.any()
    assert compute_balanced_accuracy(run, make_texts(seed=1)) > 0.6


@pytest.mark.slow
def test_default_is_at_least_as_accurate_as_a_probe_on_a_real_model(data_dir):
    pytest.importorskip("timm")
    model = make_model("resnet18.a1_in1k", 8, pretrained=True)
    with np.load(data_dir / "long_tail/cifar100_test.npz") as arrays:
        images, labels = arrays["images"], arrays["labels"]
    rows = [np.flatnonzero(labels == label) for label in range(8)]
    counts = [50, 50, 40, 30, 20, 10, 6, 4]
    train_rows = np.concatenate([r[:count] for r, count in zip(rows, counts, strict=True)])
    test_rows = np.concatenate([r[50:] for r in rows])
    train_data, test_data = ((images[r], labels[r]) for r in (train_rows, test_rows))
    probe_accuracy = compute_probe_accuracy(model, train_data, test_data)
    assert compute_balanced_accuracy(train(model, train_data), test_data) >= probe_accuracy
