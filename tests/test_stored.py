"""Files from earlier releases open, and give the results that they gave then."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from svckit import SetPredictor, load_logits
from svckit._storage import registry, version_1
from tests.stored.write import NAMES, compute_outputs

STORED = Path(__file__).parent / "stored"
PREDICTORS = sorted(
    path for path in STORED.glob("v*/predictors/*.npz") if path.suffixes == [".npz"]
)


@pytest.mark.parametrize("path", PREDICTORS, ids=lambda path: f"{path.parts[-3]}-{path.stem}")
def test_a_stored_predictor_gives_its_sets(path, tmp_path):
    expected = np.load(path.with_suffix(".expected.npz"))
    predictor = SetPredictor.load(path)
    predictor.save(tmp_path / "again.npz")
    for loaded in (predictor, SetPredictor.load(tmp_path / "again.npz")):
        actual = compute_outputs(loaded, expected["logits"])
        assert_array_equal(actual["sets"], expected["sets"])
        # A row's random number amplifies the rounding error of its logits.
        assert_allclose(actual["conformity"], expected["conformity"], rtol=1e-3, atol=1e-3)
        assert loaded.classes_.tolist() == NAMES
        assert loaded.guarantee_.kind == expected["guarantee"]


def find_stored_names(key):
    headers = b"".join(np.load(path)["header"].tobytes() for path in PREDICTORS).decode()
    return set(re.findall(rf'"{key}": "([\w.]+)"', headers))


def test_every_version_1_class_is_in_a_stored_predictor():
    assert version_1._TAGS.keys() - find_stored_names("class") == {"PlainRank"}


def test_every_part_of_a_predictor_is_in_a_stored_file():
    packages = ("scores", "rules", "calibration", "adjust", "predictor", "_inputs")
    tags = {
        tag
        for tag, cls in registry.get_classes_by_tag().items()
        if registry.has_tag(cls) and cls.__module__.split(".")[1] in packages
    }
    assert tags <= find_stored_names("type") | set(version_1._TAGS.values())


def test_an_exported_logits_file_opens():
    data, expected = load_logits(STORED / "v1/logits.npz"), np.load(STORED / "v1/run.expected.npz")
    assert_allclose(data.logits, expected["logits"], atol=1e-6)
    assert_array_equal(data.labels, expected["labels"])
    assert_array_equal(data.train_counts, np.bincount(expected["labels"]))
    assert_allclose(data.logit_prior, expected["logit_prior"])
    assert data.class_names.tolist() == NAMES
