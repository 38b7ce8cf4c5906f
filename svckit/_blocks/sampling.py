"""Random subsets of a dataset."""

import numpy as np

from svckit._blocks.dataset import RowDataset
from svckit._blocks.identity import identify_rows


def subsample_rows(dataset: RowDataset, row_count: int, seed: int) -> RowDataset:
    """Select at most `row_count` random rows. The choice does not depend on the row order."""
    if len(dataset) <= row_count:
        return dataset
    identity = identify_rows(dataset)
    ranks = identity.make_generator(seed).choice(len(dataset), row_count, replace=False)
    return dataset.take(np.sort(identity.order[ranks]))
