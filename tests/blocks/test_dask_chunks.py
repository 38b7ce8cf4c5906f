"""Dask arrays give the sets of an array in memory."""

import numpy as np
import pytest

from svckit import SetPredictor
from tests.simulated import draw

Z, Y = draw(3000, 120)
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dask_array():
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        distributed.Client(cluster),
    ):
        yield pytest.importorskip("dask.array")


@pytest.mark.parametrize(
    "options",
    [
        {"method": "raps"},
        {"coverage": "macro"},
        {"method": "aps", "coverage": "class_wise", "alpha": 0.2},
        {"method": "lac", "size": 3, "adjust": "temperature"},
    ],
)
def test_dask_arrays_on_two_workers(dask_array, options):
    z = dask_array.from_array(Z, chunks=(700, 50))
    distributed, local = (SetPredictor(**options).fit(logits, Y) for logits in (z, Z))
    sets = distributed.predict(z)
    assert isinstance(sets, dask_array.Array)
    assert np.array_equal(sets.compute(), local.predict(Z))
    assert distributed.evaluate(z, Y).to_dict() == local.evaluate(Z, Y).to_dict()
    assert (distributed.predict_sparse(z) != local.predict_sparse(Z)).nnz == 0
    assert np.array_equal(distributed.conformity(z).compute(), local.conformity(Z))


def test_lazy_sets_are_unchanged_by_a_refit(dask_array):
    predictor = SetPredictor("lac").fit(Z, Y)
    lazy_sets, expected = (
        predictor.predict(dask_array.from_array(Z, chunks=(700, -1))),
        predictor.predict(Z),
    )
    predictor.set_params(method="aps").fit(Z, Y)
    assert np.array_equal(lazy_sets.compute(), expected)


def test_dask_errors_give_the_global_row_index(dask_array):
    z = Z.copy()
    z[2222, 3] = np.nan
    with pytest.raises(ValueError, match="Row 2222 "):
        SetPredictor("lac").fit(dask_array.from_array(z, chunks=(700, -1)), Y)
