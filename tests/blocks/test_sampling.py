"""Random subsets of a dataset."""

import numpy as np

from svckit._blocks.dataset import RowDataset
from svckit._blocks.sampling import subsample_rows
from svckit.validation._logits import make_logit_matrix
from tests.simulated import draw


def test_subset_depends_on_the_seed_and_not_on_the_row_order():
    logits, labels = draw(300, 5)

    def select_values(order, seed):
        dataset = RowDataset(make_logit_matrix(logits[order]), labels[order])
        return sorted(subsample_rows(dataset, 40, seed).read_logits()[:, 0])

    expected = select_values(slice(None), 0)
    assert len(expected) == 40
    assert select_values(np.argsort(labels), 0) == expected != select_values(slice(None), 1)
