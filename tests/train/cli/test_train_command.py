import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import svckit_train
from svckit import SetPredictor
from svckit.files import load_logits
from svckit_train.cli import main
from svckit_train.models.backbones import TextClassifier
from tests.train.tiny_models import make_texts, save_image_encoder, save_text_encoder, write_images


@pytest.fixture(autouse=True)
def write_arrays(make_blobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, (x, y) in {"train": make_blobs(), "held": make_blobs((40,) * 5, seed=1)}.items():
        np.savez(f"{name}.npz", x=x, labels=y, class_names=list("abcde"))


def test_from_two_files_to_a_report(capsys):
    command = ["train.npz", "--held-out", "held.npz", "--recipe", "ib_oko_mb(k=2)", "--epochs", "3"]
    command += ["--validation", "0.2", "--features"]
    assert main(command) == 0
    first = capsys.readouterr()
    assert "coverage" in first.out.lower()
    assert "96 train, 40 validation, 80 calibration, 80 test" in first.err
    cal, test = (load_logits(f"runs/ib_oko_mb-k-2/{name}.npz") for name in ("cal", "test"))
    assert len(np.unique(np.vstack([cal.logits, test.logits]), axis=0)) == 160
    assert cal.train_counts.tolist() == [12, 60, 0, 23, 1]
    assert cal.features.shape == (80, 256)

    assert main(command) == 1
    assert "--resume" in capsys.readouterr().err
    assert main([*command, "--resume"]) == 0
    assert capsys.readouterr().out == first.out


def test_one_file_is_split_and_subsampled():
    assert main(["held.npz", "--epochs", "1", "--imbalance", "10", "--out", "run", "--quiet"]) == 0
    cal = load_logits("run/cal.npz")
    assert len(cal.labels) == 40
    assert cal.train_counts[0] >= 8 * cal.train_counts[-1]


@pytest.mark.filterwarnings("default")
def test_warnings_are_one_line(capsys):
    assert main(["train.npz", "--epochs", "1", "--coverage", "class_wise", "--quiet"]) == 0
    lines = capsys.readouterr().err.splitlines()
    assert lines
    assert all(line.startswith("svckit-train: warning: ") for line in lines)


def read_sets(path):
    return [json.loads(cell) for cell in pd.read_csv(path)["labels"]]


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_from_image_directories_to_sets_of_new_images(capsys, is_pretrained):
    photos = write_images(Path("photos"))
    options = ["--image-size", "8"]
    if is_pretrained:
        options = ["--model", str(save_image_encoder(Path("encoder")))]
    assert main(["photos", *options, "--epochs", "1", "--out", "run"]) == 0
    assert load_logits("run/test.npz").class_names.tolist() == ["blue", "red"]
    settings = json.loads(Path("run/svckit-run.json").read_text())["settings"]
    assert not is_pretrained or (settings["recipe"], settings["augment"]) == ("lora", "crop_flip")
    assert main(["predict", "run", "photos/red", "-o", "sets.csv"]) == 0
    assert sum("red" in labels for labels in read_sets("sets.csv")) >= 20
    assert pd.read_csv("sets.csv")["path"][0] == str(photos / "red/0.png")
    (photos / "red/0.png").write_text("not an image")
    before = Path("sets.csv").read_bytes()
    assert main(["predict", "run", "photos/red", "-o", "sets.csv"]) == 1
    assert "0.png" in capsys.readouterr().err
    assert Path("sets.csv").read_bytes() == before


def test_from_a_text_table_to_sets_of_new_texts(capsys, monkeypatch):
    texts, labels = make_texts(200)
    splits = ["train"] * 100 + ["calibration"] * 50 + ["test"] * 45 + ["unknown_class"] * 5
    table = pd.DataFrame({"text": texts, "label": labels[:-5] + ["elk"] * 5, "split": splits})
    table.to_csv("data.csv", index=False)
    encoded_counts, forward = [], TextClassifier.forward

    def count_rows(self, input_ids, **tokens):
        encoded_counts.append(len(input_ids))
        return forward(self, input_ids, **tokens)

    monkeypatch.setattr(TextClassifier, "forward", count_rows)
    model = str(save_text_encoder(Path("encoder")))
    command = ["data.csv", "--model", model, "--recipe", "frozen", "--out", "run"]
    assert main(command) == 0
    assert "Ignoring 5 rows whose split is 'unknown_class'" in capsys.readouterr().err
    assert [count for count in encoded_counts if count > 3] == [100, 50, 45]
    encoded_counts.clear()
    assert main([*command, "--resume", "--alpha", "0.2"]) == 0
    assert max(encoded_counts) == 3  # the class names

    table[150:195].drop(columns="label").to_csv("new.csv", index_label="id")
    assert main(["predict", "run", "new.csv", "-o", "sets.csv", "--batch-size", "16"]) == 0
    expected = SetPredictor.load("run/predictor.npz").predict_labels(
        load_logits("run/test.npz").logits
    )
    assert np.mean([a == b for a, b in zip(read_sets("sets.csv"), expected, strict=True)]) > 0.9
    assert pd.read_csv("sets.csv")["id"].tolist() == list(range(150, 195))
    assert main(["data.csv"]) == 1
    assert "--model" in capsys.readouterr().err


@pytest.mark.parametrize(("shape", "expected"), [((8, 8), "crop"), ((8, 8, 3), "crop_flip")])
def test_images_are_augmented_if_the_recipe_has_no_policy(shape, expected):
    images = np.random.default_rng(0).integers(256, size=(60, *shape), dtype=np.uint8)
    np.savez("images.npz", images=images, labels=np.arange(60) % 2)
    assert main(["images.npz", "--recipe", "focal", "--epochs", "1", "--out", "run"]) == 0
    assert json.loads(Path("run/svckit-run.json").read_text())["settings"]["augment"] == expected


def test_predict_reads_arrays_without_labels(make_blobs):
    assert main(["held.npz", "--epochs", "1", "--out", "run", "--quiet"]) == 0
    np.savez("new.npz", x=make_blobs()[0])
    assert main(["predict", "run", "new.npz", "-o", "sets.csv"]) == 0
    assert len(read_sets("sets.csv")) == 96


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.npz", "does not exist"),
        ("train.npz --recipe okko_hard", "Did you mean 'oko_hard'"),
        ("train.npz --held-out train.npz", "is the training data"),
        ("train.npz --model resnet32", "takes images"),
        ("train.npz --model ./missing", "Cannot find the model"),
        ("train.npz --recipe frozen", "no pretrained weights"),
        ("train.npz --augment flop", "Unknown augmentation"),
        ("predict runs new.csv", "has no predictor.npz"),
        ("predict runs new.csv -o new.csv", "is the input"),
        ("train.npz --seed -1", "--seed must be"),
        ("train.npz --epochs 0", "epochs must be"),
        ("train.npz --optimizer sgd --lr 1e30", "NaN or infinite"),
    ],
)
def test_errors_are_one_line(capsys, arguments, message):
    assert main([*arguments.split(), "--quiet"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(("step", "message"), [(0, "have one class"), (10**6, "classes from 0")])
def test_degenerate_labels_are_rejected(make_blobs, capsys, step, message):
    np.savez("ids.npz", x=make_blobs()[0], y=step * make_blobs()[1])
    assert main(["ids.npz"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(("recipe", "has_features"), [("wcdas", True), ("ride(routing=1)", False)])
def test_features_are_written_if_the_head_supports_them(capsys, recipe, has_features):
    assert main(["held.npz", "--recipe", recipe, "--epochs", "1", "--features", "--out", "r"]) == 0
    assert "warning: This model" in capsys.readouterr().err
    saved = load_logits("r/cal.npz")
    assert (saved.features is not None, saved.weight) == (has_features, None)


def test_recipes_are_listed(capsys):
    assert main(["--list-recipes"]) == 0
    assert {"ib_oko_mb", "oko_aux", "crt", "ldam"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("argument", "status", "text"), [("--help", 0, "--recipe"), ("x.npz", 1, '".[train]"')]
)
def test_without_torch(argument, status, text):
    code = "import sys; sys.modules['torch'] = None; import svckit_train.cli as c; exit(c.main())"
    result = subprocess.run(
        [sys.executable, "-c", code, argument],
        capture_output=True,
        text=True,
        cwd=Path(svckit_train.__file__).parents[1],
    )
    assert (result.returncode, "Traceback" in result.stderr) == (status, False)
    assert text in result.stdout + result.stderr
