"""Stored files of the estimators other than `SetPredictor` give the results that they gave then."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.stored.write_estimators import CASES, compute_outputs


@pytest.mark.parametrize("name", CASES)
def test_a_stored_estimator_gives_its_outputs(name, tmp_path):
    path, cls = Path(__file__).parent / f"stored/v2/estimators/{name}.npz", CASES[name][0]
    expected = np.load(path.with_suffix(".expected.npz"))
    cls.load(path).save(tmp_path / "again.npz")
    for source in (path, tmp_path / "again.npz"):
        outputs = compute_outputs(name, cls.load(source), expected["rows"], expected["labels"])
        for key, actual in outputs.items():
            assert_allclose(actual.astype(float), expected[key].astype(float), atol=1e-3)
