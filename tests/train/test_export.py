import numpy as np
import pytest
import torch
from torch import nn

from svckit import SetPredictor, load_logits
from svckit_train import ArrayDataset, export, train


@pytest.mark.parametrize("recipe", ["balanced_softmax", "am_softmax"])
def test_a_run_exports_every_field(make_blobs, make_net, tmp_path, recipe):
    run = train(make_net(), ArrayDataset(*make_blobs(), list("abcde")), recipe, epochs=1)
    x, y = make_blobs((5, 5, 5, 5, 5), seed=1)
    data = load_logits(run.export((x, y), tmp_path / "cal.npz", features=True, batch_size=8))
    with torch.no_grad():
        np.testing.assert_allclose(data.logits, run.model.cpu()(torch.as_tensor(x)), atol=1e-4)
    np.testing.assert_allclose(data.features @ data.weight.T + data.bias, data.logits, atol=1e-4)
    np.testing.assert_array_equal(data.labels, y)
    np.testing.assert_allclose(data.logit_prior, run.logit_prior)
    assert data.class_names.tolist() == list("abcde")
    assert data.train_counts.tolist() == [12, 60, 0, 23, 1]


def test_export_does_not_modify_the_model(make_blobs, make_net, tmp_path):
    model = make_net()
    model[3].eval()
    data = load_logits(export(model, make_blobs(), tmp_path / "z.npz", weights=True))
    assert (model.training, model[3].training, int(model[1].num_batches_tracked)) == (
        True,
        False,
        0,
    )
    assert (data.features, data.train_counts, data.weight.shape) == (None, None, (5, 16))


def test_held_out_classes_are_matched_by_name(tmp_path):
    x = np.eye(3, dtype="float32")
    run = train(nn.Linear(3, 3), (x, ["ant", "bee", "cat"]), epochs=1)
    assert load_logits(run.export((x[:2], ["cat", "ant"]), tmp_path / "z.npz")).labels.tolist() == [
        2,
        0,
    ]
    with pytest.raises(ValueError, match="row 0 is 'dog'"):
        run.export((x[:1], ["dog"]), tmp_path / "z.npz")


def test_classes_named_by_digits_stay_unambiguous(tmp_path):
    model, names = nn.Identity(), ["1", "2", "0"]
    data = ArrayDataset(np.eye(3)[np.arange(60) % 3], np.arange(60) % 3, names)
    saved = load_logits(export(model, data, tmp_path / "z.npz"))
    predictor = SetPredictor("top_k", size=1, classes=saved.class_names)
    sets = predictor.fit(saved.logits, saved.labels).predict_labels(saved.logits)
    assert sets == [[label] for label in saved.labels.tolist()]


def test_a_failed_export_leaves_the_old_file(make_blobs, make_net, tmp_path):
    path = export(make_net(), make_blobs(), tmp_path / "z.npz")
    before, invalid = path.read_bytes(), make_net()
    invalid[-1].bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        export(invalid, make_blobs(), path)
    with pytest.raises(ValueError, match="do not give the logits"):
        export(nn.Sequential(make_net(), nn.LogSoftmax(1)), make_blobs(), path, weights=True)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("classes", [np.unique, len, lambda y: [("a", "b"), ("c",), ("d",)]])
def test_classes_attribute_without_names_is_ignored(classes):
    class Rows(list):
        def __init__(self, y):
            super().__init__((torch.ones(2), label) for label in y)
            self.classes = classes(y)

    run = train(nn.Linear(2, 3), Rows([0, 1, 2]), epochs=1)
    assert run.predict(Rows([0, 2]))[1].tolist() == [0, 2]
