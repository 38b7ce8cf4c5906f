import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from svckit import load_logits
from svckit_train import load_run, make_model, recipe_names, train
from svckit_train.data import read_image_folder
from tests.train.tiny_models import (
    UserModel,
    make_texts,
    save_image_encoder,
    save_text_encoder,
    write_images,
)


def assert_same_logits(run, loaded, data):
    np.testing.assert_allclose(loaded.predict(data)[0], run.predict(data)[0], atol=1e-4)


def check_round_trip(recipe, directory):
    data = torch.rand(24, 3, 8, 8), torch.arange(24) % 5 % 3
    model = make_model("resnet32" if recipe == "sade" else "small_cnn", 3, (3, 8, 8), width=4)
    run = train(model, data, recipe, epochs=1, out=directory, augment="crop")
    loaded = load_run(directory)
    assert_same_logits(run, loaded, data)
    np.testing.assert_array_equal(loaded.logit_prior, run.logit_prior)
    np.testing.assert_array_equal(loaded.train_counts, run.train_counts)


@pytest.mark.parametrize(
    "recipe", ["default", "ldam + ncm", "lws", "sade", "ride(routing=1)", "gml(ensemble=(1, 2))"]
)
def test_model_is_rebuilt_with_the_modules_of_its_recipe(recipe, tmp_path):
    check_round_trip(recipe, tmp_path)


@pytest.mark.slow
def test_every_recipe_is_rebuilt(tmp_path):
    for recipe in set(recipe_names()) - {"from_run"}:
        check_round_trip(recipe, tmp_path / recipe)


@pytest.mark.parametrize(
    ("make_module", "recipe"),
    [(UserModel, "default"), (UserModel, "ride"), (lambda: nn.Linear(6, 5, False), "default")],
)
def test_own_module_is_an_argument(make_blobs, tmp_path, make_module, recipe):
    run = train(make_module(), make_blobs(), recipe, epochs=1, out=tmp_path)
    with pytest.raises(ValueError, match="model=MyModule"):
        load_run(tmp_path)
    with pytest.raises(ValueError, match="do not match"):
        load_run(tmp_path, nn.Sequential(nn.Linear(6, 7)))
    assert_same_logits(run, load_run(tmp_path, make_module()), make_blobs())


@pytest.mark.parametrize("source", ["make_model", "transformers"])
def test_text_run_needs_neither_the_source_model_nor_labels(tmp_path, source):
    encoder, (texts, labels) = save_text_encoder(tmp_path / "encoder"), make_texts()
    model = make_model(encoder, 3, pooling="first", max_length=6)
    if source == "transformers":
        loader = pytest.importorskip("transformers").AutoModelForSequenceClassification
        model = loader.from_pretrained(encoder, num_labels=3)
    run = train(model, (texts, labels), epochs=1, out=tmp_path / "run")
    expected, indices = run.predict((texts, labels))
    shutil.rmtree(encoder)
    loaded = load_run(shutil.move(tmp_path / "run", tmp_path / "moved"))
    table = pd.DataFrame({"text": texts, "label": labels})
    table.to_csv(tmp_path / "new.csv")
    for data in (texts, table.text, table[["text"]], (texts, labels), table, tmp_path / "new.csv"):
        logits, found = loaded.predict(data)
        np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert (found.tolist(), loaded.predict(texts)[1]) == (indices.tolist(), None)
    exported = load_logits(loaded.export((texts, labels), tmp_path / "logits.npz"))
    assert exported.class_names.tolist() == ["bird", "fish", "insect"]
    with pytest.raises(ValueError, match=r"Data row 2 .* 'elk'"):
        loaded.predict(pd.DataFrame({"text": ["owl", "cod"], "label": ["bird", "elk"]}))
    with pytest.raises(ValueError, match="Row 1 has no text"):
        loaded.predict(["owl", " "])


@pytest.mark.parametrize("name", ["hugging_face", "test_resnet", "small_cnn"])
def test_image_run_stores_its_preprocessing(tmp_path, name):
    pytest.importorskip("timm")
    data = read_image_folder(write_images(tmp_path / "photos", 12), size=12)
    name = save_image_encoder(tmp_path / "encoder") if name == "hugging_face" else name
    run = train(make_model(name, 2), data, epochs=1, out=tmp_path / "run")
    loaded = load_run(tmp_path / "run")
    images = [Image.open(path).convert("RGB") for path in data.paths]
    for rows in (data.paths, images, tmp_path / "photos"):
        np.testing.assert_allclose(loaded.predict(rows)[0], run.predict(data)[0], atol=1e-4)


def test_missing_and_corrupt_files_are_reported(make_blobs, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no model\.json"):
        load_run(tmp_path)
    train(make_model("mlp", 5, (6,)), make_blobs(), epochs=1, out=tmp_path)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.seek(8192)
        file.write(bytes(4096))
    with pytest.raises(ValueError, match="corrupt"):
        load_run(tmp_path)
