import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn import functional as F

from svckit.diagnostics import prediction_consistency
from svckit_train import make_model
from svckit_train.diagnostics import class_hessian_spectrum, model_outputs, plot_hessian_spectrum


def test_extreme_eigenvalues_match_the_dense_hessian(make_blobs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 2), nn.Tanh(), nn.Dropout(), nn.Linear(2, 5))
    x, y = map(torch.as_tensor, make_blobs())
    spectrum = class_hessian_spectrum(model, (x, y), [0], batch_size=7, n_probes=2)[0]
    assert model.training

    def compute_loss(flat):
        a, b, c, d = flat.split([12, 2, 10, 5])
        hidden = F.linear(x[y == 0], a.view(2, 6), b).tanh()
        return F.cross_entropy(F.linear(hidden, c.view(5, 2), d), y[y == 0])

    flat = nn.utils.parameters_to_vector(model.parameters())
    dense = torch.linalg.eigvalsh(torch.autograd.functional.hessian(compute_loss, flat)).numpy()
    assert [spectrum.lambda_min, spectrum.lambda_max] == pytest.approx(dense[[0, -1]], rel=1e-3)
    assert spectrum.ratio == pytest.approx(-dense[0] / dense[-1], rel=1e-3)
    assert spectrum.weights.sum() == pytest.approx(1)
    grid = np.linspace(dense[0] - 1, dense[-1] + 1, 20_000)
    assert spectrum.density(grid).sum() * (grid[1] - grid[0]) == pytest.approx(1, rel=1e-3)


def test_softmax_regression_has_no_negative_eigenvalue(make_blobs):
    torch.manual_seed(0)
    spectra = class_hessian_spectrum(nn.Linear(6, 5), make_blobs())
    assert list(spectra) == [1, 4]
    assert all(s.lambda_min > -1e-5 * s.lambda_max for s in spectra.values())
    plot = plot_hessian_spectrum({"$a": spectra[1], 4: spectra[4]}, ax=Figure().subplots())
    step = np.diff(plot.data["eigenvalues"])[0]
    assert plot.data["density"]["$a"].sum() * step == pytest.approx(1)
    assert plot.ax.get_legend().get_texts()[1].get_text().startswith("class 4: ")


def test_a_bag_of_tokens_has_a_spectrum():
    model = make_model("bag_of_tokens", 2, (3,), n_tokens=9, width=4)
    data = torch.arange(60).view(20, 3) % 9, torch.arange(20) % 2
    assert class_hessian_spectrum(model, data, n_steps=5)[0].lambda_max > 0


def test_class_without_rows_raises(make_blobs):
    with pytest.raises(ValueError, match="classes that have rows; got 2"):
        class_hessian_spectrum(nn.Linear(6, 5), make_blobs(), [2])


def test_model_outputs_give_features_and_repeatable_views(make_blobs, make_net):
    model = make_net()
    plain = model_outputs(model, make_blobs(), batch_size=40)
    rebuilt = plain.features @ plain.weight.T + model[-1].bias.detach().numpy()
    np.testing.assert_allclose(rebuilt, plain.logits, atol=1e-5)
    a, same, b = (model_outputs(model, make_blobs(), augment=F.dropout, seed=s) for s in (0, 0, 1))
    np.testing.assert_array_equal(a.features, same.features)
    assert np.nanmax(prediction_consistency(a.features, b.features, a.labels)) < 0.99


def test_model_outputs_match_classes_by_name():
    data = torch.ones(2, 4), ["cat", "ant"]
    outputs = model_outputs(nn.Linear(4, 3), data, class_names=["ant", "bee", "cat"])
    assert outputs.labels.tolist() == [2, 0]
