import pytest
import torch
from torch import nn
from torch.testing import assert_close

from svckit_train import make_model, train
from svckit_train._optim.layerwise import Layerwise, orthogonalize, orthogonalize_stacks
from svckit_train._optim.optimization import Optimization


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_orthogonalize_keeps_singular_vectors_and_equalizes_singular_values(shape):
    torch.manual_seed(0)
    matrix = torch.randn(shape) * torch.linspace(0.1, 3, shape[1])
    u, _, vt = torch.linalg.svd(matrix, full_matrices=False)
    core = u.T @ orthogonalize(matrix) @ vt.T
    assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < core.diag().min() <= core.diag().max() < 1.25


def test_padding_does_not_change_the_result():
    torch.manual_seed(0)
    stacks = [torch.randn(shape) for shape in [(2, 4, 27), (1, 12, 3), (3, 8, 36)]]
    padded, expected = (orthogonalize_stacks(stacks, pad) for pad in (True, False))
    assert_close(padded, expected, atol=1e-4, rtol=0)


def test_kernel_updates_match_torch_muon():
    torch.manual_seed(0)
    kernels = [torch.randn(shape) for shape in [(6, 4, 3, 3)] * 4 + [(9, 2, 3), (5, 7, 1, 1)]]
    kernels[::3] = [kernel.to(memory_format=torch.channels_last) for kernel in kernels[::3]]
    matrices = [kernel.flatten(1).clone() for kernel in kernels]
    options = {"lr": 0.1, "weight_decay": 0.3}
    optimizer = Layerwise([{"params": kernels, "orthogonal": True}], **options)
    reference = torch.optim.Muon(matrices, momentum=0.9, adjust_lr_fn="match_rms_adamw", **options)
    for _ in range(4):
        for kernel, matrix in zip(kernels, matrices, strict=True):
            kernel.grad = torch.randn_like(kernel)
            matrix.grad = kernel.grad.flatten(1).clone()
        optimizer.step()
        reference.step()
    # The reference computes in bfloat16.
    assert_close([kernel.flatten(1) for kernel in kernels], matrices, atol=0.01, rtol=0)


def test_only_wide_dense_layers_get_a_lower_rate():
    layers = nn.Embedding(9, 640), nn.Conv1d(640, 8, 3), nn.Linear(640, 32), nn.Linear(32, 2)
    groups = Optimization("layerwise", lr=1.0).build(nn.ModuleList(layers)).param_groups
    actual = {p: (g["lr"], g.get("orthogonal")) for g in groups for p in g["params"]}
    expected = [(1.0, False), (1.0, True), (0.1, False), (1.0, False)]
    assert [actual[layer.weight] for layer in layers] == expected


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_convolutional_run_resumes_exactly(precision, tmp_path):
    def fit(**options):
        torch.manual_seed(0)
        data, model = (
            (torch.rand(40, 3, 8, 8), torch.arange(40) % 3),
            make_model("small_cnn", 3, width=4),
        )
        options |= {"epochs": 3, "batch_size": 20, "precision": precision, "device": "cpu"}
        return train(
            model, data, "cross_entropy", optimizer="layerwise", **options
        ).model.state_dict()

    def interrupt(record):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(out=tmp_path, callback=interrupt)
    assert_close(fit(out=tmp_path, resume=True), fit(), rtol=0, atol=0)
