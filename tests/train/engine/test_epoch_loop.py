import json

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset, TensorDataset

from svckit_train import ArrayDataset, Stage, make_sampler, train
from svckit_train.augment import autoaugment, crop


def make_linear():
    torch.manual_seed(0)
    return nn.Linear(6, 5)


def test_weights_equal_those_of_a_plain_loop(make_blobs):
    x, y = map(torch.as_tensor, make_blobs())
    options = {"optimizer": "sgd", "weight_decay": 0, "schedule": "constant", "warmup": 0}
    run = train(
        make_linear(),
        (x, y),
        "cross_entropy",
        epochs=2,
        batch_size=20,
        seed=3,
        clip=0.5,
        device="cpu",
        **options,
    )

    model, sampler = make_linear(), make_sampler("instance_balanced", y, 20, seed=3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for inputs, labels in DataLoader(TensorDataset(x, y), batch_sampler=sampler):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    assert_close(run.model.state_dict(), model.state_dict())


def test_accumulation_equals_larger_batches(make_blobs):
    small = train(
        make_linear(), make_blobs(), epochs=2, batch_size=14, accumulate=4, optimizer="sgd"
    )
    large = train(make_linear(), make_blobs(), epochs=2, batch_size=56, optimizer="sgd")
    assert_close(small.model.state_dict(), large.model.state_dict())
    assert small.history[-1]["loss"] == pytest.approx(large.history[-1]["loss"], rel=1e-4)


def test_dataset_types_give_equal_weights(make_blobs, make_net):
    x, y = make_blobs()
    tensors = TensorDataset(torch.as_tensor(x), torch.as_tensor(y))
    reversed_twice = Subset(ArrayDataset(x[::-1], y[::-1]), range(len(y))[::-1])
    datasets = [
        (x.astype(float), y.astype("uint8")),
        tensors,
        reversed_twice,
        list(zip(x, y, strict=True)),
    ]
    first, *others = (train(make_net(), data, epochs=2).model.state_dict() for data in datasets)
    for weights in others:
        assert_close(weights, first, rtol=0, atol=0)


def test_inputs_may_be_dicts(make_blobs):
    class ByKey(nn.Linear):
        def forward(self, x):
            return super().forward(x["values"])

    data = [({"values": row}, label) for row, label in zip(*make_blobs(), strict=True)]
    assert train(ByKey(6, 5), data, epochs=1).predict(data)[0].shape == (96, 5)


def test_seed_determines_the_weights_and_global_generators_are_restored(make_blobs, make_net):
    def train_weight(seed, draw_count):
        model = make_net()
        torch.rand(draw_count)
        before = torch.get_rng_state()
        train(model, make_blobs(), "ib_oko", epochs=1, batch_size=32, seed=seed)
        assert torch.equal(torch.get_rng_state(), before)
        return model[0].weight

    assert torch.equal(train_weight(0, 1), train_weight(0, 9))
    assert not torch.equal(train_weight(0, 1), train_weight(1, 1))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("recipe", ["ib_oko_mb", "oko_aux", "am_softmax + sam + crt(length=1)"])
def test_mixed_precision_learns(make_blobs, make_net, precision, recipe):
    model, dtypes = make_net(), set()
    model[0].register_forward_hook(lambda layer, inputs, output: dtypes.add(output.dtype))
    options = {"epochs": 8, "batch_size": 16, "lr": 0.03, "clip": 5, "device": "cpu"}
    logits, labels = train(model, make_blobs(), recipe, precision=precision, **options).predict(
        make_blobs()
    )
    assert getattr(torch, precision) in dtypes
    assert logits.dtype == np.float32
    assert (logits.argmax(1) == labels).mean() > 0.6


def test_validation_metrics_are_logged_and_passed_to_the_callback(
    make_blobs, make_net, tmp_path, capsys
):
    records, held_out = [], make_blobs((50, 90, 10, 40, 10), seed=1)
    options = {"callback": records.append, "progress": True, "out": tmp_path}
    run = train(
        make_net(), make_blobs(), "cross_entropy", epochs=3, lr=0.05, validation=held_out, **options
    )
    logged = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert records == logged == run.history
    assert [record["epoch"] for record in records] == [1, 2, 3]
    logits, labels = run.predict(held_out)
    last = records[-1]
    assert last["balanced_accuracy"] == pytest.approx(
        balanced_accuracy_score(labels, logits.argmax(1))
    )
    assert 0.75 < last["coverage"] <= 1
    assert {"macro_coverage", "mean_size", "macro_size"} <= set(last)
    assert "3/3" in capsys.readouterr().err


def test_validation_accepts_a_model_that_confuses_every_class(make_blobs):
    model = nn.Linear(6, 5)
    model.load_state_dict({"weight": torch.eye(5, 6).roll(1, 0), "bias": torch.zeros(5)})
    run = train(model, make_blobs(), Stage(), epochs=1, lr=1e-6, validation=make_blobs((60,) * 5))
    assert run.history[0]["accuracy"] < 0.05
    assert run.history[0]["mean_size"] > 3


def test_validation_does_not_change_training(make_blobs, make_net):
    plain = train(make_net(), make_blobs(), epochs=2)
    validated = train(make_net(), make_blobs(), epochs=2, validation=make_blobs((2, 2)))
    assert_close(validated.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("model_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("recipe", ["default", "focal + crt(cache=True, length=1)"])
def test_float64_datasets_train(make_blobs, make_net, model_dtype, recipe):
    x, y = map(torch.as_tensor, make_blobs())
    for data in (TensorDataset(x.double(), y), list(zip(x.double().numpy(), y, strict=True))):
        run = train(make_net().to(model_dtype), data, recipe, epochs=8, batch_size=16, lr=0.03)
        assert (run.predict(data)[0].argmax(1) == y.numpy()).mean() > 0.6


def test_compiled_model_trains_as_the_uncompiled_one(make_blobs, make_net):
    options = {"epochs": 2, "device": "cpu"}
    expected = train(make_net(), make_blobs(), **options).predict(make_blobs())[0]
    run = train(torch.compile(make_net(), backend="eager"), make_blobs(), **options)
    np.testing.assert_allclose(run.predict(make_blobs())[0], expected, atol=1e-5)


def test_collate_fn_applies_to_training_validation_and_prediction(make_blobs):
    def collate(rows):
        return torch.tensor([json.loads(text) for text, _ in rows]), torch.tensor(
            [y for _, y in rows]
        )

    x, y = make_blobs()
    rows = [(json.dumps(row), label) for row, label in zip(x.tolist(), y.tolist(), strict=True)]
    run = train(make_linear(), rows, epochs=2, validation=rows, collate_fn=collate)
    expected = train(make_linear(), (x, y), epochs=2)
    np.testing.assert_allclose(run.predict(rows)[0], expected.predict((x, y))[0], atol=1e-6)


def test_first_stage_sets_the_default_epochs(make_blobs):
    assert len(train(make_linear(), make_blobs(), Stage(epochs=2)).history) == 2
    assert len(train(make_linear(), make_blobs(), Stage(epochs=2), epochs=1).history) == 1


class NoisyImages(TensorDataset):
    def __getitem__(self, row):
        return torch.rand_like(self.tensors[0][row]), self.tensors[1][row]


@pytest.mark.parametrize(
    ("dataset_type", "options", "expected"),
    [
        (TensorDataset, {}, autoaugment),
        (TensorDataset, {"augment": None}, None),
        (TensorDataset, {"augment": "crop"}, crop),
        (NoisyImages, {}, None),
    ],
)
def test_recipe_augments_images_unless_the_user_does(dataset_type, options, expected):
    policies = []
    stage = Stage(augment="autoaugment", finish=[lambda t: policies.append(t.augment)])
    data = dataset_type(torch.rand(4, 3, 16, 16), torch.arange(4) % 2)
    train(nn.Sequential(nn.Flatten(), nn.Linear(768, 2)), data, stage, epochs=1, **options)
    assert policies == [expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "ib_okko"}, "Did you mean 'ib_oko'"),
        ({"recipe": "ib_oko(kk=1)"}, "Unknown loss option"),
        ({"epochs": 0}, "epochs must be"),
        ({"batch_size": 1.5}, "batch_size must be"),
        ({"warmup": 5}, "warmup must be"),
        ({"lr": -1}, "lr must be"),
        ({"optimizer": "sdg"}, "sgd"),
        ({"precision": "bf16"}, "bfloat16"),
        ({"device": "gpu"}, "Unknown device"),
        ({"augment": "crop"}, "needs float images"),
        ({"resume": True}, "needs the run directory"),
        ({"model": nn.Linear(6, 3)}, "label 4, but the model has 3 outputs"),
        ({"model": nn.Linear(6, 1)}, "two columns"),
        ({"model": nn.Linear(6, 5).requires_grad_(False)}, "no parameter"),
        ({"data": DataLoader([1])}, "pass its `.dataset`"),
        ({"data": []}, "no rows"),
        ({"data": [1, 2, 3]}, "pair"),
    ],
)
def test_invalid_input_raises(make_blobs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(**{"model": make_linear(), "data": make_blobs(), "epochs": 1} | options)


def test_validation_labels_are_checked_before_training(make_blobs):
    model = make_linear()
    with pytest.raises(ValueError, match="label 5"):
        train(model, make_blobs(), validation=make_blobs((2,) * 6))
    assert torch.equal(model.weight.cpu(), make_linear().weight)
