"""Batches concatenated on disk."""

import numpy as np
import pytest

from svckit._utils.spool import RowSpool


def test_array_is_valid_after_close_and_leaves_no_file(tmp_path):
    values = np.arange(12.0).reshape(6, 2)
    with RowSpool("values", tmp_path) as spool:
        for batch in (values[:0], np.asfortranarray(values[:4]), values[4:].astype(np.float32)):
            spool.append(batch)
        array = spool.to_array()
    assert np.array_equal(array, values)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("batch", [np.zeros((1, 3), np.float32), np.zeros((1, 2), np.float64)])
def test_batch_must_match_the_first(batch):
    with RowSpool("values") as spool:
        spool.append(np.zeros((4, 2), np.float32))
        with pytest.raises(ValueError, match="Batch 1 of values"):
            spool.append(batch)
        assert spool.to_array().shape == (4, 2)
