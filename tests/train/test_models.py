import pytest
import torch

from svckit_train import make_model, train
from svckit_train.heads import find_classifier


@pytest.mark.parametrize("name", ["mlp", "small_cnn", "resnet32"])
@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 21)])
def test_built_in_models_end_in_a_linear_layer(name, shape):
    assert find_classifier(make_model(name, 7, shape), torch.rand(2, *shape)).out_features == 7


def test_resnet32_has_the_published_size():
    assert sum(p.numel() for p in make_model("resnet32", 10).parameters()) == 464_154


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_channels_last_changes_no_result(optimizer):
    data = torch.rand(8, 3, 8, 8), torch.arange(8) % 2
    logits = []
    for layout in (torch.channels_last, torch.contiguous_format):
        torch.manual_seed(0)
        model = make_model("small_cnn", 2, width=4).to(memory_format=layout)
        run = train(model, data, epochs=2, optimizer=optimizer, device="cpu")
        logits.append(run.predict(data)[0])
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)


def test_resnet32_trains_channels_last_in_bfloat16():
    model, outputs = make_model("resnet32", 2, width=4), []
    model[-4].register_forward_hook(lambda layer, inputs, output: outputs.append(output))
    data = torch.randint(256, (8, 16, 16, 3), dtype=torch.uint8), torch.arange(8) % 2
    options = {"augment": "strong", "precision": "bfloat16", "device": "cpu"}
    train(model, data, "cross_entropy", epochs=1, **options)
    assert outputs[-1].dtype == torch.bfloat16
    assert outputs[-1].is_contiguous(memory_format=torch.channels_last)


def test_resnet32_takes_one_width_per_group():
    assert make_model("resnet32", 3, width=(4, 7, 7))(torch.rand(2, 3, 8, 8)).shape == (2, 3)


@pytest.mark.parametrize("options", [{}, {"image_size": 32}, {"img_size": 48}])
def test_fixed_size_model_accepts_small_images(options):
    pytest.importorskip("timm")
    assert make_model("test_vit", 3, **options)(torch.rand(2, 3, 32, 32)).shape == (2, 3)


def test_timm_models_work_by_name():
    pytest.importorskip("timm", exc_type=ImportError)
    data = torch.rand(4, 1, 32, 32), [0, 1, 2, 2]
    run = train(make_model("test_resnet", 3, (1, 32, 32)), data, "crt", epochs=1)
    assert run.predict(data)[0].shape == (4, 3)


def test_misspelled_model_name_gets_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'small_cnn'"):
        make_model("smallcnn", 3)


@pytest.mark.parametrize(
    ("shape", "message"), [((8, 8, 3), r"looks like \(H, W, C\)"), ((3, 2, 2), "4 x 4 pixels")]
)
def test_invalid_image_shapes_are_rejected(shape, message):
    with pytest.raises(ValueError, match=message):
        make_model("small_cnn", 3, shape)
