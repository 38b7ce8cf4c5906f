"""Exports as people published them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from svckit.files import load_counts, load_logits


def test_classes_among_other_columns(data_dir):
    data = load_logits(data_dir / "files/hpc_cv.csv")
    assert data.class_names.tolist() == ["VF", "F", "M", "L"]
    assert_allclose(data.logits.sum(axis=1), np.ones(3467))
    assert (data.labels == "VF").sum() == 1769  # obs, not pred


@pytest.mark.parametrize(
    ("logits", "labels", "clean"),
    [
        ("pathmnist_resnet50_scores.npy", "pathmnist_resnet50_targets.npy", "pathmnist_resnet50"),
        (
            "demo_shifted_test_preds.txt.gz",
            "demo_shifted_test_labels.txt.gz",
            "labelshift_demo_shifted_test",
        ),
    ],
)
def test_two_files_equal_the_clean_one(data_dir, logits, labels, clean):
    data = load_logits(data_dir / "files" / logits, data_dir / "files" / labels)
    expected = load_logits(data_dir / f"logits/{clean}.npz")
    assert_allclose(data.logits, expected.logits)
    assert_array_equal(data.labels, expected.labels)


def test_three_dimensions_are_rejected(data_dir):
    with pytest.raises(ValueError, match=r"shape \(10, 150, 4\)"):
        load_logits(data_dir / "files/mmlu_anatomy_scores.npy")


def test_published_counts(data_dir):
    listed = load_counts(data_dir / "files/ImageNet_LT_train.counts.json")
    assert_array_equal(listed, np.load(data_dir / "counts/imagenet_lt.npz")["train_counts"])
    keyed = load_counts(data_dir / "files/plantnet-300k.train.csv")
    assert keyed["Abeliophyllum distichum Nakai"] == 4
    assert len(keyed) == (data_dir / "files/plantnet-300k.train.csv").read_bytes().count(b"\n") - 1

    lvis = data_dir / "files/lvis_v1_train_cat_info.head.json"
    with pytest.raises(ValueError, match="'instance_count', 'image_count' could be the counts"):
        load_counts(lvis)
    assert load_counts(lvis, column="image_count")["aerosol_can"] == 64


@pytest.mark.parametrize("name", ["ImageNet_LT_val", "Places_LT_train", "iNaturalist18_val"])
def test_split_files_give_counts_and_no_logits(data_dir, name):
    path = data_dir / f"files/{name}.head.txt"
    labels = [int(line.split()[1]) for line in path.read_text().splitlines()]
    assert_array_equal(load_counts(path), np.bincount(labels))
    with pytest.raises(ValueError, match="no columns of logits"):
        load_logits(path)
