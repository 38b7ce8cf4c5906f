import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset

from svckit import load_logits
from svckit_train import export, make_model, split_dataset, train
from svckit_train._inference import predict
from svckit_train.data import ImagePreprocessing, prepare_dataset, read_image_folder, take
from svckit_train.data.batches import load_batches
from svckit_train.data.preprocessing import find_preprocessing, load_image_preprocessing
from tests.train.tiny_models import make_texts, save_image_encoder, save_text_encoder, write_images

transformers, datasets = pytest.importorskip("transformers"), pytest.importorskip("datasets")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_text_encoder(tmp_path_factory.mktemp("encoder"))


def load_inputs(data, model, is_training=False, workers=0):
    data, rows = prepare_dataset(data, model), [torch.arange(2)]
    return next(load_batches(data, rows, torch.device("cpu"), workers, is_training=is_training)).x


@pytest.mark.parametrize(
    "form", ["texts", "table", "tokenized", "torch_format", "collator", "encodings", "dicts"]
)
def test_every_text_input_gives_the_logits_of_transformers(encoder, form, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(encoder, num_labels=3)
    tokenizer, (texts, names) = transformers.AutoTokenizer.from_pretrained(encoder), make_texts(40)
    table = datasets.Dataset.from_dict({"text": texts, "label": names}).class_encode_column("label")
    tokenized = table.map(lambda rows: tokenizer(rows["text"]), batched=True)
    encodings = tokenizer(texts, padding=True, return_tensors="pt")
    data = {
        "texts": (texts, names),
        "table": table,
        "torch_format": tokenized.with_format("torch"),
        "encodings": (encodings, names),
        "dicts": [{"input_ids": row["input_ids"], "labels": row["label"]} for row in tokenized],
    }.get(form, tokenized)
    collate_fn = transformers.DataCollatorWithPadding(tokenizer) if form == "collator" else None
    run = train(model, data, epochs=1, collate_fn=collate_fn, validation=data, device="cpu")
    with torch.no_grad():
        expected = model(**encodings).logits
    exported = load_logits(run.export(data, tmp_path / "logits.npz"))
    for logits, labels in (run.predict(data), (exported.logits, exported.labels)):
        np.testing.assert_allclose(logits, expected, atol=1e-3)
        assert labels.tolist() == list(table["label"])
    assert run.class_names == (None if form == "dicts" else ["bird", "fish", "insect"])


def test_split_hugging_face_dataset_trains(encoder):
    table = datasets.Dataset.from_dict(dict(zip(("sentence", "label"), make_texts(), strict=True)))
    parts = split_dataset(table)
    logits, labels = train(make_model(encoder, 3), parts.train, "frozen").predict(parts.test)
    assert (logits.argmax(1) == labels).mean() > 0.8


def test_collate_function_of_pairs(tmp_path):
    def average_rows(rows):
        return torch.stack([x.mean(0) for x, _ in rows]), torch.tensor([y for _, y in rows])

    data = [(torch.full((1 + row % 4, 2), row % 2 - 0.5), row % 2) for row in range(32)]
    run = train(nn.Linear(2, 2), data, collate_fn=average_rows, lr=0.2)
    saved = load_logits(export(run.model, data, tmp_path / "z.npz", collate_fn=average_rows))
    assert (saved.logits.argmax(1) == saved.labels).all()


def test_logits_do_not_depend_on_the_padding_of_the_batch(encoder):
    model, data = make_model(encoder, 3), make_texts()
    alone, together = (predict(model, data, batch_size=size)[0] for size in (1, 90))
    np.testing.assert_allclose(alone, together, atol=1e-5)


def test_long_text_is_truncated_and_a_model_without_a_tokenizer_is_rejected(encoder):
    data = ["owl " * 100, "cod"], [0, 1]
    assert load_inputs(data, make_model(encoder, 2))["input_ids"].shape == (2, 16)
    with pytest.raises(ValueError, match="no tokenizer"):
        train(nn.Linear(2, 2), data)


def make_gradient_image():
    y, x = np.mgrid[:300, :400]
    return Image.fromarray(np.dstack([x * 0.6, y * 0.8, (x + y) / 3]).astype(np.uint8))


@pytest.mark.parametrize("name", ["Bit", "ViT", "ConvNext", "CLIP"])
def test_image_preprocessing_matches_transformers(name, tmp_path):
    options = {
        "Bit": {"size": {"shortest_edge": 256}},
        "ConvNext": {"size": {"shortest_edge": 224}},
    }
    processor = getattr(transformers, f"{name}ImageProcessor")(**options.get(name, {}))
    processor.save_pretrained(tmp_path)
    expected = processor(make_gradient_image(), return_tensors="pt")["pixel_values"]
    actual = load_image_preprocessing(tmp_path)([make_gradient_image()])
    torch.testing.assert_close(actual, expected, atol=0.04, rtol=0)


def test_image_preprocessing_matches_timm_and_torchvision():
    timm, models = pytest.importorskip("timm"), pytest.importorskip("torchvision.models")
    timm_model, image = timm.create_model("test_resnet"), make_gradient_image()
    for model, transform in (
        (timm_model, timm.data.create_transform(**timm.data.resolve_model_data_config(timm_model))),
        (models.squeezenet1_1(), models.SqueezeNet1_1_Weights.DEFAULT.transforms()),
    ):
        actual = find_preprocessing(model)([image])[0]
        torch.testing.assert_close(actual, transform(image), atol=0.04, rtol=0)


def test_a_nested_backbone_is_normalized_exactly_once():
    timm, transforms = pytest.importorskip("timm"), pytest.importorskip("torchvision.transforms")
    backbone = timm.create_model("test_resnet", num_classes=0)
    published, head = find_preprocessing(backbone), nn.Linear(backbone.num_features, 2)
    assert (
        find_preprocessing(nn.Sequential(backbone, head))
        == published
        != published.drop_normalization()
    )
    for inplace in (False, True):
        normalize = transforms.Normalize(published.mean, published.std, inplace)
        model = nn.Sequential(normalize, backbone, head)
        assert find_preprocessing(model) == published.drop_normalization()
        assert model.training


def test_image_crops_are_random_in_training_only(tmp_path):
    files = read_image_folder(write_images(tmp_path, 4), size=8)
    model = make_model("small_cnn", 2)
    for data in (files, take(ConcatDataset([files, files]), [4, 5])):
        torch.testing.assert_close(load_inputs(data, model)[0], files[0][0])
        assert not torch.equal(*(load_inputs(data, model, is_training=True) for _ in range(2)))


def test_random_crops_stay_inside_any_image():
    for size in ((1, 1), (3, 200), (200, 3)):
        crops = ImagePreprocessing((4, 6))([Image.new("RGB", size, "white")] * 20, is_training=True)
        assert torch.equal(crops, torch.ones(20, 3, 4, 6))


def test_hugging_face_image_column_gets_the_published_preprocessing(tmp_path):
    files = read_image_folder(write_images(tmp_path / "photos", 4))
    model = make_model(save_image_encoder(tmp_path / "encoder"), 2)
    table = datasets.Dataset.from_dict({"image": files.paths, "label": files.labels})
    inputs = load_inputs(table.cast_column("image", datasets.Image()), model)
    assert inputs.shape == (2, 3, 16, 16)
    torch.testing.assert_close(inputs, load_inputs(files, model))


def test_remote_code_does_not_run(tmp_path):
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    (tmp_path / "custom.py").write_text("raise SystemExit('executed')")
    with pytest.raises(ValueError, match="needs code from its repository"):
        make_model(tmp_path, 2)


@pytest.mark.parametrize("row", [0, 2])
def test_a_missing_text_in_a_hugging_face_dataset_names_its_row(encoder, row, tmp_path):
    texts, names = make_texts(6)
    texts[row] = None
    table = datasets.Dataset.from_dict({"text": texts, "label": names})
    with pytest.raises(ValueError, match=f"Row {row} has no text"):
        train(make_model(str(encoder), 3), table, out=tmp_path, device="cpu")
